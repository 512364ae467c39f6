"""Lists all that a formula can do. Sizes come from a checkpoint, so nothing here is unbounded."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ckptscope.architectures.errors import NotKnownError

LONGEST = 100_000  # items of a list that a formula makes
_MOST_BITS = 256  # of a whole number
_TOO_LARGE = "its config states a size beyond any real model's"


def _multiply(a: Any, b: Any) -> Any:
    for items, times in ((a, b), (b, a)):
        if isinstance(items, Sequence) and isinstance(times, int) and len(items) * times > LONGEST:
            raise NotKnownError(_TOO_LARGE)
    return _bounded(a * b)


def _add(a: Any, b: Any) -> Any:
    return _bounded(a + b)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > _MOST_BITS:
        raise NotKnownError(_TOO_LARGE)
    return _bounded(base**exponent)


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise NotKnownError(_TOO_LARGE)
    if isinstance(value, Sequence) and len(value) > LONGEST:
        raise NotKnownError(_TOO_LARGE)
    return value


def _remainder(a: Any, b: Any) -> Any:
    if isinstance(a, str):  # `%` would take it for a format
        raise TypeError("a string has no remainder")
    return a % b


def bounded_range(*limits: int) -> range:
    """Return a range, unless it is longer than any real model needs."""
    numbers = range(*limits)
    if numbers[LONGEST:]:
        raise NotKnownError(_TOO_LARGE)
    return numbers


def _unknown() -> NoReturn:
    raise NotKnownError("the tables don't cover how its class works out one of its settings")


def _with_item(items: Any, key: Any, value: Any) -> Any:
    changed = items.copy()
    changed[key] = value
    return changed


def _without(table: Mapping[Any, Any], *keys: Any) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _joined(lists: Iterable[Iterable[Any]]) -> list[Any]:
    joined: list[Any] = []
    for items in lists:
        joined += items
        _bounded(joined)
    return joined


def _shape_of(nested: Any) -> list[int]:
    """Return the shape of the tensor that nested lists make."""
    if not isinstance(nested, list | tuple | range):
        return []
    if not nested:
        return [0]
    return [len(nested), *_shape_of(nested[0])]


def _repeated(size: Any, times: int) -> tuple[Any, ...]:
    """Return a kernel's size along each axis, given those or one for all."""
    return tuple(size) if isinstance(size, Iterable) else (size,) * times


def _norm_shape(shape: Sequence[Any], axis: int | None) -> list[int]:
    """Return the shape of a weight's norm, which is taken over every axis but one."""
    if axis is None or axis == -1:
        return []
    sizes = list(flattened(shape))
    return [size if own == axis % len(sizes) else 1 for own, size in enumerate(sizes)]


def flattened(sizes: Any) -> Iterator[Any]:
    """Yield each size in a shape, in which one item may stand for several."""
    if isinstance(sizes, list | tuple):
        for size in sizes:
            yield from flattened(size)
    else:
        yield sizes


def _probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("a probability must lie between 0 and 1")
    return value


def _kind(value: object) -> str:
    """Return the name of a value's type, by which formulas test it."""
    return type(value).__name__


BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: _add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _remainder,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
UNARY: dict[type, Callable[[Any], Any]] = {ast.Not: operator.not_, ast.USub: operator.neg}

# These mean what they do in Python.
PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(abs, all, any, bool, dict, float, int, len, list, max, min, round, set, sorted, str),
        *(sum, tuple, divmod),
        *(math.ceil, math.floor, math.gcd, math.isqrt, math.lcm, math.log, math.log2, math.prod),
        *(math.exp, math.log10, math.sqrt),
    )
}
FUNCTIONS: dict[str, Callable[..., Any]] = PYTHON_FUNCTIONS | {
    "range": bounded_range,
    "joined": _joined,
    "kind": _kind,
    "norm_shape": _norm_shape,
    "probability": _probability,
    "repeated": _repeated,
    "shape_of": _shape_of,
    "unknown": _unknown,
    "with_item": _with_item,
    "without": _without,
}
# None of them changes its object, or runs anything that a value could name.
METHODS = frozenset({
    "count", "difference", "endswith", "get", "index", "intersection", "is_integer", "isdigit",
    "isdisjoint", "issubset", "items", "keys", "lower", "removeprefix", "removesuffix", "split",
    "startswith", "strip", "union", "upper", "values",
})  # fmt: skip
