"""Parses JSON from an untrusted file, within limits on its size and depth."""

import json
from collections.abc import Callable
from typing import Any

from ckptscope.core.errors import malformed, nested_too_deep, over_limit
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS

_MOST_CONTAINERS = 3 * MAX_TENSORS
_MOST_VALUES = 2_000_000
_CHARACTERS_PER_VALUE = 32  # a long string counts as several values
_WIDEST_INTEGER = 256  # bits

MakeObject = Callable[[list[tuple[str, Any]]], dict[str, Any]]


def json_value(data: bytes, where: object, make_object: MakeObject | None = None) -> Any:
    """Parse JSON, and raise DamageError where it is not valid."""
    if len(data) > _MOST_CONTAINERS and data.count(b"[") + data.count(b"{") > _MOST_CONTAINERS:
        raise over_limit(where, f"its JSON has over {_MOST_CONTAINERS:,} lists and objects")
    try:
        return json.loads(data, object_pairs_hook=make_object)
    except RecursionError:
        raise over_limit(where, "its JSON nests too deeply") from None
    except ValueError as error:
        raise malformed(where, f"its JSON is not valid ({error})") from None


def json_object(
    data: bytes, where: object, make_object: MakeObject | None = None
) -> dict[str, Any]:
    """Parse JSON, and raise DamageError where it is not a valid object."""
    document = json_value(data, where, make_object)
    if not isinstance(document, dict):
        raise malformed(where, "its JSON is not an object")
    return document


def refuse_deep_nesting(document: dict[str, Any], where: object) -> None:
    """Raise DamageError for a JSON document that is too deep for code that recurses into it."""
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        level = _containers_in(level)
        if not level:
            return
    raise nested_too_deep(where, "JSON")


def _containers_in(containers: list[Any]) -> list[Any]:
    """Return the objects and lists that lie one level inside these."""
    members: list[Any] = []
    for container in containers:
        if type(container) is dict:
            members += container.values()
        else:
            members += container
    kinds = {dict, list}  # made once, since a vocabulary has many members
    return [member for member in members if type(member) in kinds]


def bounded(document: Any, where: object) -> Any:
    """Return a parsed JSON or YAML document as plain data, with other objects as their text.

    Raises:
        DamageError: It is too deep or too large, as YAML's references can make a short text.
    """
    budget = _MOST_VALUES

    def plain(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if isinstance(value, str):
            budget -= len(value) // _CHARACTERS_PER_VALUE
        if budget < 0 or depth > MAX_DEPTH:
            raise over_limit(where, "its entries are too many, or nest too deeply")
        if isinstance(value, dict):
            return {str(plain(key, depth)): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > _WIDEST_INTEGER:
            return f"<integer of {value.bit_length():,} bits>"
        if value is None or isinstance(value, str | int | float):
            return value
        return str(value)

    return plain(document, 0)
