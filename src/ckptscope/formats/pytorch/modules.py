"""Which of a module's attributes its state dict would hold, and as what."""

from collections.abc import Iterator
from typing import Any

from ckptscope.core.tensors import Role
from ckptscope.formats.pytorch.records import Record, fields_of, text_of

Member = tuple[str, Any, Role | None]  # with no role, it is no part of the state dict

_TABLES = {"_parameters": Role.WEIGHT, "_buffers": Role.BUFFER, "_modules": Role.WEIGHT}
_PACKED_WEIGHTS = "_packed_params"  # a quantized module keeps its weights outside the tables
_SCRIPT_BOOKKEEPING = ("_is_full_backward_hook", "_flat_weights")


def eager_members(attributes: dict[str, Any]) -> Iterator[Member]:
    for key, value in attributes.items():
        if key == _PACKED_WEIGHTS:
            yield key, value, Role.WEIGHT
        elif not key.startswith("_") and key != "training":
            yield key, value, None
    transient = _texts_of_set(attributes.get("_non_persistent_buffers_set"))
    for table, role in _TABLES.items():
        for key, value in fields_of(attributes.get(table)).items():
            if value is not None and not (role is Role.BUFFER and key in transient):
                yield key, value, role


def script_members(attributes: dict[str, Any], parameters: set[str] | None) -> Iterator[Member]:
    """`parameters` are those that the module's code declares; None where the code is missing."""
    for key, value in attributes.items():
        is_child = type(value) is Record and value.name.startswith("__torch__.")
        if is_child or parameters is None or key in parameters or key == _PACKED_WEIGHTS:
            yield key, value, Role.WEIGHT
        elif key not in _SCRIPT_BOOKKEEPING:
            yield key, value, Role.BUFFER


def _texts_of_set(value: object) -> set[str | None]:
    if type(value) is not Record:
        return set()
    items = value.items or (value.args[0] if value.args else None)  # an argument before protocol 4
    return set(map(text_of, items)) if type(items) is list else set()
