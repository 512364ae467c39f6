"""Refuses mistyped keywords and values in calls to the Python API."""

from collections.abc import Callable, Mapping
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, Unpack, get_args, get_origin

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean

P = ParamSpec("P")
Result = TypeVar("Result")

_TYPES_IN_WORDS = {
    NoneType: "None",
    bool: "True or False",
    int: "a number that is not negative",
    float: "a number that is not negative",
    str: "a string",
}


class UnknownKeywordError(UsageError, TypeError):
    """A TypeError, as Python itself would raise, that also names the nearest keyword."""


def checked_arguments(function: Callable[P, Result]) -> Callable[P, Result]:
    """Make a function check its keywords against its annotations, those of `**options` included.

    Without this `dryrun=True` would vanish into `**options`, and `force="no"` would be true.
    """
    annotations = _keyword_annotations(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        _check_keywords(function.__name__, kwargs, annotations)
        return function(*args, **kwargs)

    return checked


def _keyword_annotations(function: Callable[..., object]) -> dict[str, Any]:
    """Return each keyword's annotation, with `**options: Unpack[...]` spelled out."""
    annotations: dict[str, Any] = {}
    for name, annotation in function.__annotations__.items():
        origin: object = get_origin(annotation)
        if origin is Unpack:
            (options,) = get_args(annotation)
            annotations |= options.__annotations__
        elif name != "return":
            annotations[name] = annotation
    return annotations


def _check_keywords(
    function: str, given: Mapping[str, object], annotations: Mapping[str, Any]
) -> None:
    for name, value in given.items():
        if name not in annotations:
            hint = did_you_mean(name, annotations, "keywords")
            raise UnknownKeywordError(f"{function}() has no keyword {name!r}; {hint}", hint)
        if not _fits(value, annotations[name]):
            hint = f"give {_in_words(annotations[name])}"
            raise UsageError(f"{function}() can't take {name}={value!r}", hint)


def _fits(value: object, annotation: Any) -> bool:
    """Return whether a value has the annotated type. Only simple types are tested."""
    if get_origin(annotation) in (Union, UnionType):
        return any(_fits(value, member) for member in get_args(annotation))
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if annotation is NoneType:
        return value is None
    if annotation is bool:
        return value in (True, False, None)
    if annotation in (int, float):
        return hasattr(value, "__float__") and float(value) >= 0
    if annotation is str:
        return isinstance(value, str)
    return True


def _in_words(annotation: Any) -> str:
    """Return what a type that `_fits` tests asks of a value."""
    if get_origin(annotation) in (Union, UnionType):
        return " or ".join(map(_in_words, get_args(annotation)))
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    return _TYPES_IN_WORDS[annotation]
