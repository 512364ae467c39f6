"""Completes and checks a config's RoPE settings, as every config class of transformers does.

The settings are one table, or a table for each kind of layer under that kind's label.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.setting_types import has_type
from ckptscope.architectures.tables import common
from ckptscope.core.formatting import clip

Table = Mapping[str, Any]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_OPTIONAL_NUMBERS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def tables_in(rope: Table, labels: Collection[str] | None) -> dict[str | None, Table]:
    """Return each kind of layer's table by its label, or the only table under None."""
    by_label: dict[str | None, Any] = {k: v for k, v in rope.items() if k in (labels or ())}
    if not by_label:
        return {None: rope}
    return {label: table for label, table in by_label.items() if table is not None}


def _with_tables(rope: Table, tables: Mapping[str | None, Table]) -> dict[Any, Any]:
    return dict(tables[None]) if None in tables else {**rope, **tables}


def filled_rope(
    rope: Table | None, theta: Any, share: Any, labels: Collection[str] | None
) -> Table:
    """Return the settings with the base and the rotated share, which older configs state apart."""
    apart = {"rope_theta": theta} | ({} if share is None else {_SHARE: share})
    tables = tables_in(rope or {}, labels)
    return _with_tables(rope or {}, {label: {**apart, **own} for label, own in tables.items()})


def standard_rope(rope: Table | None, labels: Collection[str] | None, config: Table) -> Any:
    """Return the settings with each table's type and lengths.

    Args:
        rope: The settings.
        labels: Those of the kinds of layer.
        config: The config's own values for these, and the class's `rope_type` if it has one.
    """
    if not (rope or config.get("rope_theta")):
        return rope
    rope = filled_rope(rope, config.get("rope_theta"), config.get(_SHARE), labels)
    tables: dict[str | None, Table] = {}
    for label, stated in tables_in(rope, labels).items():
        table = tables[label] = {"rope_type": stated.get("type", "default"), **stated}
        if table["rope_type"] == "default":
            table["rope_type"] = config.get("rope_type", "default")
        if _ORIGINAL_LENGTH not in _needed_keys(table):
            continue
        if "max_position_embeddings" not in config:
            raise RefusedError("its RoPE is scaled, and it has no max_position_embeddings")
        if label is None and config.get(_ORIGINAL_LENGTH) is not None:
            table[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]
        table.setdefault(_ORIGINAL_LENGTH, config["max_position_embeddings"])
    return _with_tables(rope, tables)


def with_types(rope: Table, labels: Collection[str] | None) -> Table:
    """Return the settings with each table's type under today's key."""
    tables = tables_in(rope, labels).items()
    return _with_tables(rope, {label: {**own, "rope_type": _type_of(own)} for label, own in tables})


def _needed_keys(table: Table) -> list[str]:
    keys: list[str] = common("transformers")["rope_keys"].get(_type_of(table), [])
    return keys


def _type_of(table: Table) -> str:
    return str(table.get("rope_type", table.get("type", "default")))


def refuse_bad_rope(rope: Any, labels: Collection[str] | None, head_size: Any) -> None:
    """Raise RefusedError if a table lacks what its type needs, or a head can't be rotated."""
    if not rope:
        return
    if not isinstance(rope, dict):
        raise RefusedError("its RoPE settings are not an object")
    for table in tables_in(rope, labels).values():
        if not isinstance(table, dict):
            raise RefusedError("the RoPE settings of a kind of layer are not an object")
        kind = clip(_type_of(table), 40)
        if absent := [key for key in _needed_keys(table) if key not in table]:
            raise RefusedError(f"its RoPE of the type {kind} lacks {' and '.join(absent)}")
        _refuse_other_values(table)
        is_odd = type(head_size) is int and head_size > 4 and head_size % 2 == 1
        if is_odd and table.get(_SHARE, 1) == 1:
            raise RefusedError(f"RoPE can't rotate a head of the odd size {head_size} (head_dim)")


def _refuse_other_values(table: Table) -> None:
    """Raise if the frequencies would be computed from something that is not a number."""
    if table.get("rope_theta", 1) is None:
        raise NotKnownError("its RoPE has no base, which only some classes do without")
    for key in ("rope_theta", *_needed_keys(table)):
        value = table.get(key, 1)
        if key in ("short_factor", "long_factor"):
            if not has_type(value, "list[int | float]"):
                raise RefusedError(f"the {key} of its RoPE is not a list of numbers")
        elif value == 0:
            raise NotKnownError(f"the {key} of its RoPE is 0")
        elif not (isinstance(value, int | float) or _may_be_unset(key, table)):
            raise RefusedError(f"the {key} of its RoPE is not a number")
    for key in _OPTIONAL_NUMBERS:
        if not has_type(table.get(key), "int | float | None"):
            raise NotKnownError(f"the {key} of its RoPE is not a number")


def _may_be_unset(key: str, table: Table) -> bool:
    return key == "factor" and _type_of(table) == "yarn" and not table.get(key)


def refuse_bad_width(table: Table, head_size: int) -> None:
    """Raise RefusedError if a scaled RoPE can't rotate its share of a head."""
    kind, width = _type_of(table), int(head_size * table.get(_SHARE, 1))
    is_too_narrow = kind == "dynamic" and width == 2
    is_odd = kind == "yarn" and width % 2 == 1 and width > 3
    if is_too_narrow or is_odd:
        raise RefusedError(f"its RoPE of the type {kind} can't rotate {width} dimensions")
    pairs = (width + 1) // 2
    if kind == "longrope" and len(table["short_factor"]) not in (1, pairs) and pairs > 1:
        count = len(table["short_factor"])
        raise RefusedError(f"its RoPE rotates {pairs} pairs, and its short_factor lists {count}")
