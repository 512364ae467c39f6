"""Checks a statement against the allow-list of methods and options in `methods.toml`."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.model.quantization.statement import Statement


class _Rules(NamedTuple):
    """One table of `methods.toml` with all that it inherits. That file describes the fields."""

    values: dict[str, list[Any] | None]  # None allows any value
    nested: dict[str, str]
    each: dict[str, str]
    synonyms: dict[str, str]
    layers: str | None


def families_of(statement: Statement) -> list[str]:
    """Return the decoders that a statement's weights may use: none, for an unknown method."""
    return list(_tables().get(_table_name(statement), {}).get("families", ()))


def synonyms_of(method: str) -> Mapping[str, str]:
    """Return the usual name of each option that a known method also has under another."""
    return _rules(method).synonyms


def unknown_in(statement: Statement) -> str | None:
    """Describe the method or the first option that is not known, if there is one."""
    if not statement.method:
        return None
    if not families_of(statement):
        return f"the method {statement.name}"
    for option in _unknown_options(statement.options, _rules(_table_name(statement))):
        return f"{statement.name} with {option}"
    return None


def is_ignored(key: str) -> bool:
    """Return whether an option has no bearing on any method's decoded values."""
    return key in _ignored_options()


def is_unset(value: object) -> bool:
    """Return whether a value is what libraries write for an option that is not in use."""
    return value in (None, {}, [])


def in_lower_case(value: object) -> object:
    """Return text in lower case, and any other value as it is."""
    if isinstance(value, str):
        return value.lower()
    return value


def option_text(key: str, value: object) -> str:
    """Return an option with its value, for a message."""
    return f"{clip(str(key), 40)} = {clip(json.dumps(value, default=str), 40)}"


def _table_name(statement: Statement) -> str:
    """Return the table for a statement: its method's, or that for its `data_type`."""
    variants = _tables().get(statement.method, {}).get("by_data_type", {})
    return str(variants.get(str(statement.options.get("data_type")), statement.method))


def _unknown_options(options: Mapping[str, Any], rules: _Rules) -> Iterator[str]:
    for key, value in options.items():
        if is_unset(value):
            continue
        if key in rules.nested and isinstance(value, dict):
            yield from _unknown_options(value, _rules(rules.nested[key]))
        elif key in rules.each and isinstance(value, dict):
            for table in value.values():
                if isinstance(table, dict):
                    yield from _unknown_options(table, _rules(rules.each[key]))
        elif key in rules.values:
            allowed = rules.values[key]
            if allowed is not None and in_lower_case(value) not in allowed:
                yield option_text(key, value)
        elif rules.layers and isinstance(value, dict):
            yield from _unknown_options(value, _rules(rules.layers))
        elif not (rules.layers and _switches_a_layer(key, value)):
            yield option_text(key, value)


def _switches_a_layer(key: str, value: object) -> bool:
    """Return whether this is one of MLX's entries that only say if a layer is quantized."""
    is_module = "." in str(key) or key == "lm_head"
    return value is False or (value is True and is_module)


@cache
def _rules(name: str) -> _Rules:
    table = _tables()[name]
    rules = _Rules({}, {}, {}, {}, table.get("layers"))
    for inherited in map(_rules, table.get("like", ())):
        rules.values.update(inherited.values)
        rules.nested.update(inherited.nested)
        rules.each.update(inherited.each)
        rules.synonyms.update(inherited.synonyms)
    rules.values.update(dict.fromkeys(table.get("ignored", ())))
    rules.values.update(dict.fromkeys(table.get("read", ())))
    rules.values.update(table.get("values", {}))
    rules.nested.update(table.get("nested", {}))
    rules.each.update(table.get("each", {}))
    rules.synonyms.update(table.get("synonyms", {}))
    return rules


@cache
def _ignored_options() -> set[str]:
    tables = _tables().values()
    ignored = {key for table in tables for key in table.get("ignored", ())}
    read = {key for table in tables for key in table.get("read", ())}
    return ignored - read


@cache
def _tables() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
