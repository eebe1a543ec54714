"""No operator drops a gradient: each derivative is given, or backward raises and names it."""

import re

import pytest
import torch
from functorch.compile import aot_function, nop
from samples import find, table_of_families
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves

from foothill import _C, allow_hazards

SAMPLES = table_of_families("SAMPLES")
DIFFERENTIABLE = {
    op.name.split(".")[0].replace("::", ".") for op in _C.catalogue() if op.differentiable
}
WITH = [name for name in sorted(SAMPLES) if ".".join(name.split(".")[:2]) in DIFFERENTIABLE]
WITH = [name for name in WITH if not name.endswith(".out")]
WITHOUT = [name for name in sorted(SAMPLES) if name not in WITH]

STATISTICS = table_of_families("STATISTICS")
CONSTANTS = table_of_families("CONSTANTS")
OPTIONS = table_of_families("GRADIENT_OPTIONS")


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.device.type == "npu"


class Sample:
    """An operator's sample, as a function of its float tensors."""

    def __init__(self, name, request):
        if hasattr(SAMPLES[name], "on_950"):
            request.getfixturevalue("ascend950")
        self.operator, self.name = find(name), name.split(".")[1]
        self.key = name
        args, kwargs = SAMPLES[name]()
        declared = {argument.name: argument for argument in self.operator._schema.arguments}
        given = dict(zip(declared, args, strict=False)) | kwargs | OPTIONS.get(self.key, {})
        self.leaves, self.tree = tree_flatten(given)
        owners = [declared[key] for key, value in given.items() for _ in tree_leaves(value)]
        floats = [i for i, leaf in enumerate(self.leaves) if is_float(leaf)]
        self.written = [i for i in floats if owners[i].is_write]
        self.constants = [i for i in floats if owners[i].name == CONSTANTS.get(self.key)]
        self.variables = [i for i in floats if i not in self.constants and owners[i].name != "out"]
        for i in floats:
            self.leaves[i] = self.leaves[i].detach()

    def variable(self, position):
        return self.leaves[position].detach().requires_grad_()

    def __call__(self, changes):
        """The float results and written arguments, by position, but for the statistics."""
        torch.manual_seed(0)
        leaves = [changes.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        for i in self.written:
            leaves[i] = leaves[i].clone()
        results = tree_leaves(self.operator(**self.tree.unflatten(leaves)))
        outputs = dict(enumerate(results + [leaves[i] for i in self.written]))
        statistics = [outputs.pop(i) for i in STATISTICS.get(self.key, ())]
        assert not any(is_float(tensor) and tensor.requires_grad for tensor in statistics)
        return {i: output for i, output in outputs.items() if is_float(output) and output.numel()}

    def names_it(self, error):
        return re.search(rf"{self.name}\b", str(error))


def weights(output):
    return torch.linspace(0.5, 1.5, output.numel()).view(output.shape).to(output.dtype).npu()


def gradient(output, x, **options):
    if not output.requires_grad:
        return None
    options |= {"retain_graph": True, "allow_unused": True}
    return torch.autograd.grad(output, x, weights(output), **options)[0]


def moved(x):
    return (x.detach() * 0.75 + 0.125).requires_grad_()


@pytest.mark.parametrize("name", WITHOUT)
def test_without_a_derivative_forward_runs_and_backward_raises(name, request):
    sample = Sample(name, request)
    inputs = {position: sample.variable(position) for position in sample.variables}
    for output in sample(inputs).values() if inputs else ():
        for x in inputs.values():
            with pytest.raises(NotImplementedError, match=f"^{sample.name} has no derivative"):
                gradient(output, x)


@pytest.mark.parametrize("name", WITH)
def test_each_result_gives_a_gradient_to_each_input_that_it_depends_on(name, request):
    sample = Sample(name, request)
    given = 0
    for position in sample.variables:
        x = sample.variable(position)
        others = sample({position: moved(x)})
        for i, output in sample({position: x}).items():
            try:
                found = gradient(output, x)
            except NotImplementedError as error:
                assert sample.names_it(error)
                continue
            if found is not None and found.any():
                given += 1
            else:
                assert_close(output, others[i], rtol=0, atol=0, equal_nan=True)
    assert given > 0


@pytest.mark.parametrize("name", WITH)
def test_a_second_derivative_has_every_term_or_raises(name, request):
    sample = Sample(name, request)

    def first_derivatives(inputs):
        output = next(iter(sample(inputs).values()))
        found = (gradient(output, x, create_graph=True) for x in inputs.values())
        return [first for first in found if first is not None]

    inputs = {position: sample.variable(position) for position in sample.variables}
    firsts = first_derivatives(inputs)
    for position, x in inputs.items():
        others = first_derivatives(inputs | {position: moved(x)})
        for first, other in zip(firsts, others, strict=True):
            try:
                second = gradient(first, x)
            except NotImplementedError as error:
                assert sample.names_it(error)
                continue
            if second is None:
                assert_close(first, other, rtol=0, atol=0)


@pytest.mark.parametrize("name", WITH + WITHOUT)
def test_forward_mode_gives_a_tangent_or_raises(name, request):
    sample = Sample(name, request)
    for position in sample.variables:
        x = sample.leaves[position]
        with forward_ad.dual_level():
            try:
                outputs = sample({position: forward_ad.make_dual(x, torch.ones_like(x))})
            except NotImplementedError as error:
                assert "forward-mode" in str(error)
                continue
            lost = [i for i, y in outputs.items() if forward_ad.unpack_dual(y).tangent is None]
        for i in lost:
            assert_close(sample({})[i], sample({position: moved(x)})[i], rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in WITH if "format_cast_" not in name])
def test_a_traced_operator_gives_the_values_and_gradients_of_eager_mode(name, request, checks):
    sample = Sample(name, request)
    tensors = [i for i, leaf in enumerate(sample.leaves) if torch.is_tensor(leaf)]

    def function(*inputs):
        return next(iter(sample(dict(zip(tensors, inputs, strict=True))).values())) * 1

    def observe(run):
        variables = {position: sample.variable(position) for position in sample.variables}
        torch.manual_seed(0)
        output = run(*(variables.get(i, sample.leaves[i]) for i in tensors))
        inputs = list(variables.values())
        return output, torch.autograd.grad(output, inputs, weights(output), materialize_grads=True)

    with allow_hazards("argument"):  # Any other would be one of a part.
        assert_close(observe(aot_function(function, nop)), observe(function), rtol=0, atol=0)
