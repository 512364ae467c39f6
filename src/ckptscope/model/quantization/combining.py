"""Combines all that is stated about some weights into one statement, or names the conflict.

Loaders differ in which file they read, so no statement outranks another.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.core.formatting import clip
from ckptscope.model.quantization import methods
from ckptscope.model.quantization.statement import (
    METHOD_KEYS,
    NOTHING_STATED,
    UNNAMED,
    Statement,
    method_called,
)

# Older configs name no method, but have an option or a file that only one library writes.
_METHOD_BY_OPTION = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "w_bit": "awq",
    "zero_point": "awq",
    "desc_act": "gptq",
    "checkpoint_format": "gptq",
    "damp_percent": "gptq",
    "config_groups": "compressed-tensors",
}
_METHOD_BY_FILE = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# MLX's converter may leave its source's statement beside its own table.
_CONVERTED_BY_MLX = (
    "awq", "gptq", "auto-round", "fp8", "mxfp4", "mxfp8", "modelopt", "compressed-tensors",
)  # fmt: skip


class _ConflictError(Exception):
    """Two values are stated for one option. The message gives both."""


def combine(statements: Sequence[Statement]) -> Statement:
    """Return one statement that has the options of all.

    Its `unknown` describes any method or option that one of them has and the allow-list lacks,
    and otherwise any conflict between them.
    """
    if not statements:
        return NOTHING_STATED
    statements = _without_mlx_sources(statements)
    method = _method_of(statements)

    unknown = _first_unknown(statements, method)
    if unknown is None:
        try:
            _expect_one_method(statements)
            return Statement(method, _joined_options(statements, method))
        except _ConflictError as conflict:
            sources = " and ".join(clip(statement.source, 60) for statement in statements)
            unknown = f"settings that conflict in {sources} ({conflict})"

    # The first options still serve to name and count the weights, and `diff` compares them all.
    first, *others = statements
    options = {**first.options, **{other.source: other.options for other in others}}
    return Statement(method, options, unknown=unknown)


def _without_mlx_sources(statements: Sequence[Statement]) -> Sequence[Statement]:
    """Name the method of MLX's own table, and leave out what MLX converted the model from."""
    tables = [
        statement._replace(method="mlx")
        for statement in statements
        if statement.is_mlx_table and statement.method in (UNNAMED, "mlx")
    ]
    if not tables:
        return statements
    sources = {table.source for table in tables}
    others = [
        statement
        for statement in statements
        if statement.source not in sources and _method_of([statement]) not in _CONVERTED_BY_MLX
    ]
    return [*others, *tables]


def _method_of(statements: Sequence[Statement]) -> str:
    """Return the first method that is named, or else one that an option or a file implies."""
    for statement in statements:
        if statement.method != UNNAMED:
            return statement.method
    for option, method in _METHOD_BY_OPTION.items():
        if any(option in statement.options for statement in statements):
            return method
    for statement in statements:
        if statement.source in _METHOD_BY_FILE:
            return _METHOD_BY_FILE[statement.source]
    return UNNAMED


def _first_unknown(statements: Sequence[Statement], method: str) -> str | None:
    for statement in statements:
        if statement.method == UNNAMED:
            statement = statement._replace(method=method)
        if unknown := methods.unknown_in(statement):
            return unknown
    return None


def _expect_one_method(statements: Sequence[Statement]) -> None:
    named = [statement.method for statement in statements if statement.method != UNNAMED]
    for statement in statements:
        names = [statement.options.get(key) for key in METHOD_KEYS]
        named += [method_called(name) for name in names if name]
    for method in named:
        if method != named[0]:
            raise _ConflictError(f"the methods {clip(named[0], 40)} and {clip(method, 40)}")


def _joined_options(statements: Sequence[Statement], method: str) -> dict[str, Any]:
    """Return every option under its usual name. Raise _ConflictError if one has two values."""
    synonyms = methods.synonyms_of(method)
    joined: dict[str, Any] = {}
    for statement in statements:
        for key, value in statement.options.items():
            _add_option(joined, synonyms.get(key, key), value)
    return joined


def _add_option(options: dict[str, Any], key: str, value: object) -> None:
    earlier = options.get(key)
    if methods.is_unset(earlier):
        options[key] = value
    elif methods.is_unset(value) or methods.is_ignored(key):
        return
    elif isinstance(earlier, dict) and isinstance(value, dict):
        options[key] = _joined_tables(earlier, value)
    elif methods.in_lower_case(earlier) != methods.in_lower_case(value):
        both = f"{methods.option_text(key, earlier)} and {methods.option_text(key, value)}"
        raise _ConflictError(both)


def _joined_tables(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    joined = dict(first)
    for key, value in second.items():
        _add_option(joined, key, value)
    return joined
