"""JSON from a file that may be anything."""

import json
from collections.abc import Callable
from itertools import chain
from typing import Any

from ckptscope.core.errors import malformed, over_limit
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS

_MOST_CONTAINERS = 3 * MAX_TENSORS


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
        members = (item.values() if type(item) is dict else item for item in level)
        level = [item for item in chain.from_iterable(members) if type(item) in (dict, list)]
        if not level:
            return
    raise over_limit(where, f"its JSON is nested more than {MAX_DEPTH} deep")


def bounded(document: Any, where: object) -> Any:
    """A parsed JSON or YAML document as plain data, proven shallow and of modest size."""
    budget = 2_000_000

    def plain(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1 + (len(value) >> 5 if isinstance(value, str) else 0)
        if budget < 0 or depth > MAX_DEPTH:
            raise over_limit(where, "its entries nest too deeply or multiply")
        if isinstance(value, dict):
            return {str(plain(key, depth)): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > 256:
            return f"<integer of {value.bit_length():,} bits>"
        return value if value is None or isinstance(value, str | int | float) else str(value)

    return plain(document, 0)
