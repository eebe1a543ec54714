import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_each_policy(low):
    x = torch.rand(4, 4, device="npu")
    with torch.autocast("npu", dtype=low):
        assert (torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()) == (True, low)
        y = x @ x
        lowered = [y, F.conv1d(x[None], x[..., None]), torch.einsum("ij,jk", x, x), y.relu()]
        lowered += [y.softmax(0, dtype=low), y.addcmul(y, y), torch.nn.LSTM(4, 2).npu()(x)[0]]
        raised = [y.exp(), y.softmax(0), y.sum(), F.layer_norm(y, [4]), y.norm(), x[0].dot(y[0])]
        assert (x.double() @ x.double()).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert [t.dtype for t in lowered] == [low] * len(lowered)
    assert [t.dtype for t in raised] == [torch.float32] * len(raised)
    torch.testing.assert_close(y, (x.to(low).double() @ x.to(low).double()).to(low))


def test_cpu_autocast_leaves_the_device_alone():
    x = torch.rand(1, 4, 4, device="npu")
    with torch.autocast("cpu"):
        assert F.conv1d(x, x).dtype == (x @ x).dtype == torch.float32


def scaled_step(scaler, weight, factor, **options):
    optimiser = torch.optim.SGD([weight], lr=0.5, **options)
    optimiser.zero_grad()
    with torch.npu.amp.autocast():
        loss = F.linear(torch.full((1, 1), factor, device="npu"), weight).sum()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_an_overflow_and_backs_off(fused):
    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    scaler = torch.npu.amp.GradScaler(init_scale=1024.0)
    scaled_step(scaler, weight, 100.0, fused=fused)
    assert (weight.item(), scaler.get_scale()) == (1, 512)
    scaled_step(scaler, weight, 100.0, fused=fused)
    assert (weight.item(), scaler.get_scale()) == (-49, 512)


def test_a_static_scaler_neither_skips_nor_changes():
    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    scaler = torch.npu.amp.GradScaler()
    scaler.load_state_dict(torch.npu.amp.GradScaler(1024.0, dynamic=False).state_dict())
    scaled_step(scaler, weight, 100.0)
    assert (weight.item(), scaler.get_scale()) == (-torch.inf, 1024)
