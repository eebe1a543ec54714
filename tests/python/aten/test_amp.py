import pickle

import pytest
import torch
import torch.nn.functional as F

from foothill import HazardError, HazardWarning


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_each_policy(low):
    x = torch.rand(4, 4, device="npu")
    with torch.autocast("npu", dtype=low):
        assert (torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()) == (True, low)
        y = x @ x
        lowered = [y, F.conv1d(x[None], x[..., None]), torch.einsum("ij,jk", x, x), y.relu()]
        lowered += [y.softmax(0, dtype=low), y.addcmul(y, y), torch.nn.LSTM(4, 2).npu()(x)[0]]
        raised = [y.exp(), y.softmax(0), y.sum(), F.layer_norm(y, [4]), y.norm(), x[0].dot(y[0])]
        assert (x.to("npu", torch.float64) @ x.to("npu", torch.float64)).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert [t.dtype for t in lowered] == [low] * len(lowered)
    assert [t.dtype for t in raised] == [torch.float32] * len(raised)
    exact = x.to(low).cpu().double()
    torch.testing.assert_close(y.cpu(), (exact @ exact).to(low))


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


def two_optimisers(**options):
    weights = [torch.ones(1, device="npu", requires_grad=True) for _ in range(2)]
    scaler = torch.npu.amp.GradScaler(init_scale=2.0, growth_interval=1)
    scaler.scale(sum(weights).sum()).backward()
    return scaler, weights, [torch.optim.SGD([each], lr=1.0, **options) for each in weights]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("overflowing", "unscale_first", "expected"),
    [(0, False, [1, 1]), (1, False, [0, 1]), (1, True, [1, 1])],
)
def test_an_overflow_skips_every_later_step(overflowing, unscale_first, expected, fused):
    scaler, weights, optimisers = two_optimisers(fused=fused)
    weights[overflowing].grad.fill_(torch.inf)
    for optimiser in optimisers * unscale_first:
        scaler.unscale_(optimiser)
    for optimiser in optimisers:
        scaler.step(optimiser)
    scaler.update()
    assert ([each.item() for each in weights], scaler.get_scale()) == (expected, 1)


def test_update_clears_the_overflow_and_tells_of_each_change(capsys):
    scaler, weights, optimisers = two_optimisers()
    weights[0].grad.fill_(torch.nan)
    for optimiser in optimisers:
        scaler.step(optimiser)
        scaler.update()
    assert [each.item() for each in weights] == [1, -1]
    assert capsys.readouterr().out.splitlines() == [
        "Gradient overflow. Skipping step",
        "Loss scaler reducing loss scale to 1.0",
        "Loss scaler increasing loss scale to 2.0",
    ]


def test_the_scaler_needs_no_gradients():
    scaler, _, optimisers = two_optimisers()
    scaler.update()
    optimisers[0].zero_grad()
    scaler.step(optimisers[0])
    scaler.update()
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 8


def test_what_the_scaler_refuses(checks):
    scaler, _, optimisers = two_optimisers(fused=True)
    with pytest.raises(HazardError, match=r"passes grad_scaler to SGD\.step"):
        scaler.step(optimisers[0])
    with pytest.raises(HazardError, match="without 'dynamic'"):
        scaler.load_state_dict(torch.amp.GradScaler("npu").state_dict())
    with pytest.raises(ValueError, match="on an npu, but got cpu"):
        scaler.scale([torch.ones(1)])
    with pytest.raises(ValueError, match="growth_factor"):
        torch.npu.amp.GradScaler(growth_factor=1.0)
    half = torch.ones(1).half().npu().requires_grad_()
    half.sum().backward()
    with pytest.raises(TypeError, match="FP16 gradients"):
        scaler.unscale_(torch.optim.SGD([half]))


def test_fused_adamw_ignores_the_scaler(checks):
    weight, scaler = torch.ones(1, device="npu", requires_grad=True), torch.amp.GradScaler("npu")
    scaler.scale(weight * torch.inf).backward()
    checks("warn")
    with pytest.warns(HazardWarning, match="ignores grad_scale and found_inf"):
        scaler.step(torch.optim.AdamW([weight], fused=True))
    assert weight.isnan().item()
