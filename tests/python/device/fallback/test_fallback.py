"""What the fallback must preserve when CPU kernels work on npu memory."""

import pytest
import torch


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_results_and_gradients_stay_on_their_device(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = x * x
    y.sum().backward()
    assert y.device == x.grad.device == torch.device(device)
    assert (y.tolist(), x.grad.tolist()) == ([1, 4], [2, 4])


def test_moves_copy_and_keep_strides():
    host = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
    device = host.npu()
    back = device.to("npu:1").cpu()
    device.zero_()
    assert device.stride() == back.stride() == host.stride()
    assert torch.equal(back, host)
    assert host.sum() == 276


def test_a_grown_out_tensor_takes_its_views_along():
    out = torch.zeros(2, device="npu:1")
    view = out[:2]
    out.resize_(0)
    assert torch.add(torch.ones(1000, device="npu:1"), 2, out=out) is out
    assert (out.shape, out.untyped_storage().device) == ((1000,), torch.device("npu:1"))
    assert view.tolist() == [3, 3]


def test_overlap_is_still_refused():
    x = torch.ones(8, device="npu")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.cat([*torch.ones(20, 0, device="npu").unbind(), x[:4]], out=x[2:6])


def test_lazy_bits_are_carried():
    host = torch.tensor([[1 + 2j, 3 - 1j]])
    z = host.npu()
    assert torch.equal((z.mH @ z).cpu(), host.mH @ host)
    assert z.conj().imag.cpu().tolist() == [[-2, 1]]
    zeros = torch._efficientzerotensor((2,), device="npu")
    assert zeros._is_zerotensor()
    assert (zeros + torch.ones(2, device="npu")).tolist() == [1, 1]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to("npu:1"),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.tensor(1.0).add_(x.sum()),
        lambda x: torch.ones(2).index_select(0, x.long()),
    ],
)
def test_mixing_devices_is_refused(mix):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix(torch.ones(2, device="npu"))


def test_scalars_and_indices_may_stay_on_the_cpu():
    x = torch.tensor([1.0, 2.0], device="npu")
    assert (torch.tensor(2.0) * x).tolist() == [2, 4]
    assert x[torch.tensor([1, 0])].tolist() == [2, 1]


def test_device_indices_may_write_to_the_cpu_but_not_read_from_it():
    host, index = torch.zeros(3), torch.tensor([2], device="npu")
    assert host.index_put_((index,), torch.ones(1)).tolist() == [0, 0, 1]
    with pytest.raises(RuntimeError, match="same device"):
        host[index]


def test_an_operator_from_another_library_needs_only_its_cpu_kernel():
    with torch.library._scoped_library("device_test", "DEF") as library:
        library.define("firsts_times(Tensor[][] lists, Tensor factor) -> Tensor[]")
        library.define("no_kernel(Tensor x) -> Tensor")
        library.impl("firsts_times", lambda lists, by: [row[0] * by for row in lists], "CPU")
        x = torch.ones(2, device="npu:1")
        results = torch.ops.device_test.firsts_times([[x], [x + 1, x]], x * 2)
        assert [(r.device, r.tolist()) for r in results] == [(x.device, [2, 2]), (x.device, [4, 4])]
        with pytest.raises(NotImplementedError, match="no_kernel is not implemented for npu"):
            torch.ops.device_test.no_kernel(x)
