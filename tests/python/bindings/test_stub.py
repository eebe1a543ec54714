"""_C.pyi agrees with the extension, whose signatures pybind11 writes into the docstrings."""

import ast
import inspect
import re
from pathlib import Path

from foothill import _C

STUB = ast.parse((Path(__file__).parents[3] / "python/foothill/_C.pyi").read_text())
PLAIN_TYPES = {"None", "bool", "float", "int", "str", "torch.Tensor", "torch.Stream", "torch.dtype"}


def declared(scope, prefix=""):
    """Each name of the stub by its path, without those that only help to spell its types."""
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield prefix + node.name, node
            yield from declared(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield prefix + node.target.id, node


def bound(owner, prefix=""):
    for name in vars(owner):
        value = getattr(owner, name)
        is_constructor = name == "__init__" and value.__doc__.startswith("__init__(")
        if is_constructor or not name.startswith(("__", "_pybind11")):
            yield prefix + name, value
            if inspect.ismodule(value) or type(value) is type(_C.Chip):
                yield from bound(value, f"{prefix}{name}.")


DECLARED, BOUND = dict(declared(STUB)), dict(bound(_C))
DECLARED.pop("DirectCall.__call__")  # A slot of the type, for speed, so it has no docstring.


def types_of(function):
    """Those of the parameters but `self`, and then that of the result."""
    parameters = [*function.args.posonlyargs, *function.args.args]
    annotations = [each.annotation for each in parameters if each.arg != "self"]
    return [ast.unparse(annotation) for annotation in (*annotations, function.returns)]


def bound_types(value):
    signature = getattr(value, "fget", value).__doc__.splitlines()[0]
    signature = re.sub(
        r"typing.Supports(\w+)( \| typing.SupportsIndex)?", lambda m: m[1].lower(), signature
    )
    types = types_of(ast.parse(f"def f{signature[signature.index('(') :]}: ...").body[0])
    return types[-1:] if isinstance(value, property) else types


def test_the_names_are_the_same():
    assert DECLARED.keys() == BOUND.keys()


def test_the_signatures_agree():
    """The stub says more where the extension takes or gives a container, or any object."""
    functions = {path: node for path, node in DECLARED.items() if isinstance(node, ast.FunctionDef)}
    assert len(functions) > 100
    for path, node in functions.items():
        ours, theirs = types_of(node), bound_types(BOUND[path])
        assert len(ours) == len(theirs), path
        assert all(a == b for a, b in zip(ours, theirs, strict=True) if b in PLAIN_TYPES), path
