"""Holds what a config states against the methods and options in `methods.toml`."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.model.quantization.statement import Statement


class _Rules(NamedTuple):
    """One table of `methods.toml`, which describes the fields."""

    values: dict[str, list[Any] | None]  # None allows any value
    nested: dict[str, str]
    each: dict[str, str]
    layers: str | None


def families_of(method: str) -> list[str]:
    """Return the decoders that a method's weights may use: none, for an unknown method."""
    return list(_tables().get(method, {}).get("families", ()))


def unknown_in(statement: Statement) -> str | None:
    """Describe the method or the first option that is not known, if there is one."""
    if not statement.method:
        return None
    if not families_of(statement.method):
        return f"the method {statement.name}"
    option = next(_unknown_options(statement.options, _rules(statement.method)), None)
    return option and f"{statement.name} with {option}"


def _unknown_options(options: Mapping[str, Any], rules: _Rules) -> Iterator[str]:
    for key, value in options.items():
        if value in (None, {}, []):
            continue  # the option is not set
        if key in rules.nested and isinstance(value, dict):
            yield from _unknown_options(value, _rules(rules.nested[key]))
        elif key in rules.each and isinstance(value, dict):
            for table in value.values():
                if isinstance(table, dict):
                    yield from _unknown_options(table, _rules(rules.each[key]))
        elif key in rules.values:
            if not _is_among(value, rules.values[key]):
                yield _described(key, value)
        elif rules.layers and isinstance(value, dict):
            yield from _unknown_options(value, _rules(rules.layers))
        elif not (rules.layers and _switches_a_layer(key, value)):
            yield _described(key, value)


def _is_among(value: object, known: list[Any] | None) -> bool:
    if isinstance(value, str):
        value = value.lower()
    return known is None or value in known


def _switches_a_layer(key: str, value: object) -> bool:
    """Tell whether this is one of MLX's entries that only say if a layer is quantized."""
    is_module = "." in key or key == "lm_head"
    return value is False or (value is True and is_module)


def _described(key: str, value: object) -> str:
    return f"{clip(str(key), 40)} = {clip(json.dumps(value, default=str), 40)}"


@cache
def _rules(name: str) -> _Rules:
    table = _tables()[name]
    rules = _Rules({}, {}, {}, table.get("layers"))
    for inherited in map(_rules, table.get("like", ())):
        rules.values.update(inherited.values)
        rules.nested.update(inherited.nested)
        rules.each.update(inherited.each)
    rules.values.update(dict.fromkeys(table.get("any_value", ())))
    rules.values.update(table.get("values", {}))
    rules.nested.update(table.get("nested", {}))
    rules.each.update(table.get("each", {}))
    return rules


@cache
def _tables() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
