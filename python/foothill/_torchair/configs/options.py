"""Options that check what they are given, in groups that refuse unknown names."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import Self

Check = Callable[[str, Any], None]


class Option:
    """Reading an option gives this object, as upstream's does. `raw` is what was assigned."""

    def __init__(self, default: Any = None, check: Check | None = None) -> None:
        self.default = self.raw = default
        self.name = "option"
        self._check = check

    @property
    def value(self) -> Any:
        """Scalars read as strings, and booleans as "1" and "0"."""
        if isinstance(self.raw, bool):
            return str(int(self.raw))
        return str(self.raw) if isinstance(self.raw, int | float | os.PathLike) else self.raw

    @value.setter
    def value(self, value: Any) -> None:
        if self._check:
            self._check(self.name, value)
        self.raw = value

    def restore(self, value: Any) -> None:
        """Takes a saved value, which may name a file of another machine."""
        if value != self.default:
            with contextlib.suppress(FileNotFoundError):
                self.value = value
        self.raw = value

    def __bool__(self) -> bool:
        return bool(self.raw)

    def __repr__(self) -> str:
        return f"Option({self.raw!r})"


class SavedOption:
    """An option in a pickle of upstream's, whichever of its classes it had."""

    _value: Any
    _OptionValue__default: Any


class Group:
    """A subclass gives the members, and is built without arguments."""

    def __init__(self, **members: "Option | Group") -> None:
        vars(self).update(members)
        self._name_options()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self._unknown(name))

    def __setattr__(self, name: str, value: Any) -> None:
        member = vars(self).get(name)
        if member is None:
            raise ValueError(self._unknown(name))
        if isinstance(member, Option):
            member.value = value.raw if isinstance(value, Option) else value
        elif isinstance(value, Group) and vars(value).keys() == vars(member).keys():
            vars(self)[name] = value
        else:
            raise ValueError(f"{name} is a group of options, but got {value!r}")

    def __copy__(self) -> Self:
        """Has options of its own, and shares their values."""
        copied = object.__new__(type(self))
        vars(copied).update({name: copy.copy(member) for name, member in vars(self).items()})
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        """Upstream's classes take this too: pickle stores the groups, and assigns the values."""
        members = vars(self).items()
        groups = {name: group for name, group in members if isinstance(group, Group)}
        changed = {n: o.raw for n, o in members if n not in groups and o.raw != o.default}
        return type(self), (), (groups, changed)

    def __setstate__(self, state: dict[str, Any] | tuple[dict[str, Any], ...]) -> None:
        """Also takes the attributes of upstream's class, and values by their dotted paths."""
        type(self).__init__(self)  # Upstream's pickles make the object without it.
        options = dict(self._options())
        for name, value in (state[0] | state[1] if isinstance(state, tuple) else state).items():
            if isinstance(value, SavedOption):
                if not vars(value) or value._value == value._OptionValue__default:
                    continue  # So an option of another release matters only if it was set.
                name, value = "path" if name == "_path" else name, value._value
            if name in options:
                options[name].restore(value)
            elif name != "_fixed_attrs":
                setattr(self, name, value)
        self._name_options()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._values() == other._values()

    def __repr__(self) -> str:
        changed = (f"{path}={o.raw!r}" for path, o in self._options() if o.raw != o.default)
        return f"{type(self).__name__}({', '.join(changed)})"

    def _options(self) -> Iterator[tuple[str, Option]]:
        """Every option below this group, with its dotted path."""
        for name, member in vars(self).items():
            if isinstance(member, Option):
                yield name, member
            else:
                yield from ((f"{name}.{path}", option) for path, option in member._options())

    def _name_options(self) -> None:
        for path, option in self._options():
            option.name = path

    def _values(self) -> dict[str, Any]:
        return {path: option.raw for path, option in self._options()}

    def _unknown(self, name: str) -> str:
        return f"{type(self).__name__} has no option {name}, all options {sorted(vars(self))}"


def _checked(
    default: Any, accepts: Callable[[Any], object], expected: str, error: type[Exception]
) -> Option:
    def check(name: str, value: Any) -> None:
        if not accepts(value):
            raise error(f"{name} must be {expected}, but got {value!r}")

    return Option(default, check)


def choice(default: Any, *others: Any, unimplemented: tuple[Any, ...] = ()) -> Option:
    allowed = [default, *others, *unimplemented]

    def check(name: str, value: Any) -> None:
        if value not in allowed:
            raise ValueError(f"{name}: Value {value!r} not in optional list {allowed}")
        if value in unimplemented:
            raise NotImplementedError(f"{name}={value!r} is not implemented")

    return Option(default, check)


def switch(default: bool = False) -> Option:
    return choice(default, not default)


def integer(default: int | None, least: int) -> Option:
    return _checked(
        default,
        lambda value: isinstance(value, int) and least <= value < 2**63,
        f"an integer of at least {least}",
        ValueError,
    )


def integers() -> Option:
    def accepts(value: Any) -> bool:
        is_list = isinstance(value, list | tuple)
        return value is None or (is_list and all(isinstance(item, int) for item in value))

    return _checked(None, accepts, "a list of integers or None", TypeError)


def instance(kind: Any) -> Option:
    return _checked(
        None, lambda v: v is None or isinstance(v, kind), f"a {kind.__name__} or None", TypeError
    )


def text(pattern: str, example: str) -> Option:
    return _checked(
        "",
        lambda value: isinstance(value, str) and re.fullmatch(pattern, value),
        f"a string like {example!r}",
        ValueError,
    )


def folder() -> Option:
    return _checked(
        "./", lambda v: v is not None and os.path.isdir(v), "an existing folder", FileNotFoundError
    )


def file() -> Option:
    return _checked(
        None, lambda v: v is None or os.path.isfile(v), "an existing file", FileNotFoundError
    )
