"""No argument is silently ignored: its operator reads it, lacks it, or says that it ignores it."""

import pytest
import torch
from samples import arguments_of, find
from test_every_operator import OPERATORS, SAMPLES

from foothill import _C, allow_hazards

CATALOGUE = {op.name.replace("::", "."): op for op in _C.catalogue()}


def test_every_operator_is_defined_in_the_one_way():
    assert [name for name in OPERATORS if name not in CATALOGUE] == []
    defined = {name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}
    assert set(CATALOGUE) <= defined


@pytest.mark.parametrize("name", [name for name in OPERATORS if "_get_max_workspace" not in name])
def test_each_argument_is_read_lacked_or_knowingly_ignored(name, request):
    operator, sample = CATALOGUE[name], SAMPLES[name]
    if hasattr(sample, "on_950"):
        request.getfixturevalue("ascend950")
    operator.forget_reads()
    for changes in (dict, *getattr(sample, "variants", ())):
        with allow_hazards():
            find(name)(**arguments_of(name, sample) | changes())
    unread = set(operator.unread()) - ({"workspace"} if name.endswith(".out") else set())
    assert unread - set(operator.lacks) == set(operator.ignores)
