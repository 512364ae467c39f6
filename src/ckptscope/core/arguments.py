"""Catches mistyped keywords and values at the door of the Python API."""

from collections.abc import Callable, Mapping
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, Unpack, get_args, get_origin

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean

P = ParamSpec("P")
Result = TypeVar("Result")


class UnknownKeywordError(UsageError, TypeError):
    """A TypeError, as Python itself would raise, that also names the nearest keyword."""


def checked_arguments(function: Callable[P, Result]) -> Callable[P, Result]:
    """Holds a function's keywords to its annotations, those of `**options` included.

    Without this `dryrun=True` would vanish into `**options`, and `force="no"` would be true.
    """
    hints = dict(function.__annotations__)
    del hints["return"]
    for name, hint in list(hints.items()):
        if get_origin(hint) is Unpack:
            hints |= get_args(hints.pop(name))[0].__annotations__

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        _check_keywords(function.__name__, kwargs, hints)
        return function(*args, **kwargs)

    return checked


def _check_keywords(function: str, given: Mapping[str, object], hints: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in hints:
            hint = did_you_mean(name, hints, "keywords")
            raise UnknownKeywordError(f"{function}() has no keyword {name!r}; {hint}", hint)
        if expected := _unmet(value, hints[name]):
            raise UsageError(f"{function}() can't take {name}={value!r}", f"give {expected}")


def _unmet(value: object, hint: Any) -> str | None:
    """What a value should have been, in words. None where it fits, or where we can't tell."""
    if get_origin(hint) in (Union, UnionType):
        unmet = [_unmet(value, member) for member in get_args(hint)]
        return " or ".join(filter(None, unmet)) if all(unmet) else None
    if get_origin(hint) is Literal:
        return None if value in get_args(hint) else " or ".join(map(repr, get_args(hint)))
    if hint is NoneType:
        return None if value is None else "None"
    if hint is bool:
        return None if value in (True, False, None) else "True or False"
    if hint in (int, float):
        is_amount = hasattr(value, "__float__") and float(value) >= 0
        return None if is_amount else "a number that is not negative"
    return "a string" if hint is str and not isinstance(value, str) else None
