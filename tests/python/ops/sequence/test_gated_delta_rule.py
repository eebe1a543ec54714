import pytest
import torch
import torch_npu
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, int32
from serving_reference import BF16, assert_near, ints, normal, npu


def tokens(count):
    q, k = torch.nn.functional.normalize(torch.randn(2, count, 2, 10), dim=-1).to(BF16)
    return (
        q,
        k,
        normal(count, 4, 7, dtype=BF16),
        torch.rand(count, 4).to(BF16),
        -torch.rand(count, 4),
    )


def step(state, q, k, v, beta, decay):
    """One token, as the paper has it. Returns the new state and the unscaled output."""
    q, k = (x.double().repeat_interleave(2, 0)[..., None] for x in (q, k))
    beta = beta.double()[:, None, None]
    kept = (state * decay.double().exp()) @ (torch.eye(10) - beta * k @ k.mT)
    state = kept + beta * v.double()[..., None] @ k.mT
    return state, (state @ q)[..., 0]


@pytest.mark.parametrize("decays", [False, True])
def test_chunks(decays):
    lengths = [131, 0, 5]
    (*inputs, g), initial = tokens(136), normal(3, 4, 7, 10, dtype=BF16)
    out, states = torch_npu.npu_chunk_gated_delta_rule(
        *npu(inputs[:3]),
        beta=inputs[3].npu(),
        initial_state=initial.npu(),
        actual_seq_lengths=int32(*lengths),
        scale=0.3,
        g=g.npu() if decays else None,
    )
    exact, outs = initial.double(), []
    for t, i in enumerate([0] * 131 + [2] * 5):
        exact[i], y = step(exact[i], *(x[t] for x in inputs), g[t, :, None, None] * decays)
        outs.append(y * 0.3)
    assert_near(out, torch.stack(outs), 1)
    assert_near(states, exact, 1)


def test_steps_start_from_the_last_accepted_token():
    (*inputs, g), gk, initial = tokens(4), -torch.rand(4, 4, 10), normal(6, 4, 7, 10, dtype=BF16)
    places, states = [5, 0, 2, 3], initial.npu()
    options = npu({"beta": inputs[3], "g": g, "gk": gk, "actual_seq_lengths": ints(3, 1)})
    options |= {"ssm_state_indices": int32(*places), "num_accepted_tokens": int32(2, 1)}
    options["scale"] = 10**-0.5
    copies = torch_npu.npu_recurrent_gated_delta_rule_functional(
        *npu(inputs[:3]), states, **options
    )
    out = torch_npu.npu_recurrent_gated_delta_rule(*npu(inputs[:3]), states, **options)
    exact, outs = initial.double(), []
    for t, source in enumerate([0, 5, 0, 3]):
        exact[places[t]], y = step(
            exact[source], *(x[t] for x in inputs), (g[t, :, None] + gk[t])[:, None]
        )
        outs.append(y / 10**0.5)
    assert_near(out, torch.stack(outs), 1)
    assert_near(states, exact, 1)
    assert torch.equal(copies[0], out) and torch.equal(copies[1], states)


def sample(*more, **options):
    q, k, v, beta, g = npu(tokens(3))
    return call(
        q, k, v, *more, beta=beta, g=g, scale=0.3, actual_seq_lengths=int32(2, 1), **options
    )


def recurrent():
    return sample(normal(3, 4, 7, 10, dtype=BF16).npu(), ssm_state_indices=int32(2, 0, 1))


SAMPLES = {
    "npu.npu_chunk_gated_delta_rule": lambda: sample(
        initial_state=normal(2, 4, 7, 10, dtype=BF16).npu()
    ),
    "npu.npu_recurrent_gated_delta_rule": recurrent,
    "npu.npu_recurrent_gated_delta_rule_functional": recurrent,
}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "npu.npu_chunk_gated_delta_rule",
            {"actual_seq_lengths": ints(2, 2)},
            OfValues("at most 3 tokens"),
        ),
        (
            "npu.npu_chunk_gated_delta_rule",
            {"initial_state": torch.ones(2, 4, 7, 10)},
            "Ascend 950",
        ),
        ("npu.npu_chunk_gated_delta_rule", {"beta": None}, "beta must be a tensor"),
        (
            "npu.npu_recurrent_gated_delta_rule",
            {"ssm_state_indices": ints(0, 1, 3)},
            OfValues("but got 3"),
        ),
        (
            "npu.npu_recurrent_gated_delta_rule",
            {"num_accepted_tokens": ints(2, 2)},
            OfValues("length, 1, but"),
        ),
    ],
)
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
