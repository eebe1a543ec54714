import sys
import unittest
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch_npu
from torch_npu.testing import common_utils, testcase
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests

case = testcase.TestCase()
tensor = torch.tensor
NAN, INF = float("nan"), float("inf")


def with_outliers(count, dtype=torch.float32):
    values = torch.ones(10_000, dtype=dtype)
    values[:count] = 7
    return values.npu(), torch.ones_like(values)


@pytest.mark.parametrize(
    "arguments",
    [
        with_outliers(1),
        with_outliers(10, torch.float16),
        (*with_outliers(100), 1e-2),
        (tensor([1e6]), tensor([1e6 + 50])),
        (tensor([1e-5]), tensor([-1e-5])),
        (tensor([NAN, 1]), tensor([NAN, 1])),
        (tensor(1.0, requires_grad=True), tensor(1.0)),
        ([tensor(1), tensor(2)], (tensor(1),)),
        (tensor([1, 2]).npu(), [1, 2]),
        (np.float32(2), np.float32(2)),
        (tensor([1.0]), tensor([1.0]).half(), 1e-4, 1e-3, True),
    ],
)
def test_rtol_accepts(arguments):
    case.assertRtolEqual(*arguments)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (with_outliers(2), "result error: 2 of 10000"),
        (with_outliers(11, torch.float16), "result error"),
        ((*with_outliers(11, torch.float16), 0.5), "result error"),
        (with_outliers(1, torch.bfloat16), "result error"),
        (with_outliers(2, torch.int8), "result error"),
        ((tensor([NAN, 1]), tensor([1, NAN])), "NaNs"),
        ((tensor([INF]), tensor([INF])), "result error"),
        ((tensor([True]), tensor([False])), "result error"),
        ((torch.ones(2), torch.ones(1, 2)), "shape error"),
        ((torch.ones(2), torch.ones(2).half()), "dtype error"),
        ((torch.ones(2), torch.ones(2).bfloat16()), "dtype error"),
        ((tensor([1j]), tensor([1j])), "required dtype"),
        (([1.0, 2.0], [1.0, 3.0]), "result error"),
    ],
)
def test_rtol_refuses(arguments, phrase):
    with pytest.raises(AssertionError, match=phrase):
        case.assertRtolEqual(*arguments)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (1, 1 + 1e-6),
        (tensor(3).npu(), 3),
        (np.bool_(True), tensor(True)),
        (tensor([1.0, NAN]).npu(), tensor([1 + 1e-6, NAN]).double()),
        ({"a": [tensor(1), "s"]}, {"a": (1, "s")}),
        (np.arange(4).reshape(2, 2), torch.arange(4).reshape(2, 2)),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse()),
        (torch.empty(0), torch.empty(0)),
        (torch.Size([2]), (2,)),
        (torch.int8, torch.int8),
    ],
)
def test_equal_values(x, y):
    case.assertEqual(x, y)
    with pytest.raises(AssertionError):
        case.assertNotEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (1, 1.001),
        (NAN, 1),
        (None, 0),
        ("ab", "ac"),
        ([1], [1, 1]),
        ({"a": 1}, {"b": 1}),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
        (tensor([1.0]), tensor([NAN])),
        (tensor([1j]), tensor([-1j])),
        (tensor([True]), tensor([False])),
        (tensor([2**60]), tensor([2**60 + 1])),
        (tensor([1], dtype=torch.int8), tensor([2], dtype=torch.int8)),
        (torch.ones(2), torch.ones(2, 1)),
    ],
)
def test_unequal_values(x, y):
    case.assertNotEqual(x, y)
    with pytest.raises(AssertionError, match="my message"):
        case.assertEqual(x, y, "my message")


def test_options_of_assert_equal():
    case.assertEqual(1, 1.4, 0.5)
    case.assertAlmostEqual(1, 1.004, places=2)
    for value in (INF, tensor([INF])):
        case.assertEqual(value, value, allow_inf=True)
        with pytest.raises(AssertionError):
            case.assertEqual(value, value)
    with pytest.raises(AssertionError, match="dtype error"):
        case.assertEqual(tensor(1), tensor(1.0), exact_dtype=True)


def test_assertions_on_warnings(monkeypatch):
    # unittest reads an attribute of every module, which makes transformers' lazy ones import.
    for name in [name for name in sys.modules if name.startswith("transformers")]:
        monkeypatch.delitem(sys.modules, name)

    def warn():
        warnings.warn("old", DeprecationWarning, stacklevel=1)

    case.assertWarns(warn)
    case.assertWarns(DeprecationWarning, warn)
    with case.maybeWarnsRegex(DeprecationWarning, "old"):
        warn()
    with pytest.raises(AssertionError):
        case.assertWarns(lambda: None)
    with pytest.raises(AssertionError, match="old"):
        case.assertNotWarn(warn)
    with pytest.raises(AssertionError, match="old"), case.maybeWarnsRegex(UserWarning):
        warn()


def runs(decorator):
    try:
        return decorator(lambda self: True)(None)
    except unittest.SkipTest:
        return False


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("Ascend910B4", "Ascend910B"),
        ("Ascend910_9391", "Ascend910_93"),
        ("Ascend950PR", "Ascend950"),
    ],
)
def test_supported_devices_goes_by_family(monkeypatch, chip, family):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: chip)
    assert runs(common_utils.SupportedDevices(["Ascend310P", family]))
    assert not runs(common_utils.SupportedDevices(["Ascend310P", chip]))


def test_other_skips():
    assert runs(skipIfUnsupportMultiNPU(torch.npu.device_count()))
    assert not runs(skipIfUnsupportMultiNPU(torch.npu.device_count() + 1))
    assert runs(common_utils.SkipIfNotGteCANNVersion("9.0.0"))
    assert not runs(common_utils.SkipIfNotGteCANNVersion("99.0.0"))


def test_common_tensors_follow_numpys_seed(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    np.random.seed(3)
    host, device = common_utils.create_common_tensor([np.float16, 29, (3, 5)], -2, 2)
    expected = np.random.RandomState(3).uniform(-2, 2, (3, 5)).astype(np.float16)
    assert np.array_equal(host.numpy(), expected) and torch.equal(device.cpu(), host)
    assert (str(device.device), torch_npu.get_npu_format(device)) == ("npu:1", 29)


def test_dtype_tensors_and_broadcast_cases():
    host, device = common_utils.create_dtype_tensor((200,), torch.int8, no_zero=True)
    assert set(host.tolist()) == set(range(-5, 6)) - {0} and device.dtype == torch.int32
    results = common_utils.test_2args_broadcast(torch.add)
    assert [np.array_equal(*pair) for pair in results] == [True, True]


def test_variants_are_named_and_fed():
    @instantiate_tests
    class Case:
        @Dtypes(torch.int8, torch.half)
        @Formats(29)
        def test_it(self, device, dtype, npu_format):
            return device, dtype, npu_format

    assert [n for n in vars(Case) if "test" in n] == ["test_it_int8_29", "test_it_float16_29"]
    assert Case().test_it_float16_29() == ("npu", torch.half, 29)


def test_run_tests_seeds_each_test_and_reports_failure(run_python):
    code = """
        import torch
        from torch_npu.testing.testcase import TestCase, run_tests

        class Case(TestCase):
            def test_seed(self):
                self.assertEqual([torch.initial_seed(), torch.npu.current_device()], [666, 1])

            def test_wrong(self):
                self.assertRtolEqual(torch.ones(2).npu(), torch.zeros(2))

        run_tests()
    """
    report = run_python(code, status=1, SET_NPU_DEVICE=1).stderr
    assert "FAIL: test_wrong" in report and "FAILED (failures=1)" in report
