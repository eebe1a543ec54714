"""Turns one test method into one for each dtype and format."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Test = Callable[..., Any]
Case = TypeVar("Case", bound=type)


def _mark(attribute: str, values: tuple[Any, ...]) -> Callable[[Test], Test]:
    if not values:
        raise RuntimeError(f"No {attribute} given")

    def decorate(test: Test) -> Test:
        setattr(test, attribute, values)
        return test

    return decorate


def Dtypes(*dtypes: torch.dtype) -> Callable[[Test], Test]:
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise RuntimeError(f"Unknown dtype in {dtypes}: expected torch.dtype objects")
    return _mark("dtypes", dtypes)


def Formats(*formats: int) -> Callable[[Test], Test]:
    return _mark("formats", formats)


def _parameter_for(test: Test, kind: str) -> str:
    matches = [name for name in inspect.signature(test).parameters if kind in name]
    if len(matches) != 1:
        raise RuntimeError(
            f"{test.__name__} must have one parameter with '{kind}' in its name, but has {matches}"
        )
    return matches[0]


def _variant(test: Test, name: str, arguments: dict[str, Any]) -> Test:
    def variant(self: Any) -> Any:
        return test(self, **arguments)

    functools.update_wrapper(variant, test).__name__ = name
    return variant


def instantiate_tests(case: Case) -> Case:
    """Replaces each method marked by Dtypes or Formats with its variants, as `test_x_int8_29`."""
    for name, test in list(vars(case).items()):
        kinds = [kind for kind in ("dtype", "format") if hasattr(test, f"{kind}s")]
        if not kinds:
            continue
        parameters = [_parameter_for(test, kind) for kind in kinds]
        device = {"device": "npu"} if "device" in inspect.signature(test).parameters else {}
        delattr(case, name)
        for values in itertools.product(*(getattr(test, f"{kind}s") for kind in kinds)):
            full_name = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            arguments = device | dict(zip(parameters, values, strict=True))
            setattr(case, full_name, _variant(test, full_name, arguments))
    return case
