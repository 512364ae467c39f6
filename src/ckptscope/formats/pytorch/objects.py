"""Knows where pickled objects of common classes keep their values, and how to show the others."""

from collections.abc import Iterator
from typing import Any

from ckptscope.core.tensors import Role
from ckptscope.formats.pytorch.records import (
    Blob,
    Global,
    Record,
    attributes_of,
    class_name,
    fields_of,
    text_of,
)
from ckptscope.formats.pytorch.script_code import ScriptClass

# A module's attribute: its name, its value, and its role. With no role, it isn't in the state dict.
Member = tuple[str, Any, Role | None]

# Calls whose result is, for our purpose, their first argument.
TRANSPARENT_CALLS = (
    "torch.jit._pickle.", "torch.Size", "builtins.set", "builtins.frozenset", "builtins.list",
    "builtins.tuple", "flax.core.frozen_dict.FrozenDict", "haiku._src.data_structures.FlatMap",
)  # fmt: skip
SCRIPT_PREFIX = "__torch__."  # of TorchScript's classes

# These packages' classes keep their value under one of these attributes, amid bookkeeping.
_VALUE_ATTRIBUTES = {
    "omegaconf": ("_content", "_val"),
    "flax": ("_dict", "_mapping", "_raw_value", "raw_value"),
}
_CODE_MAKERS = ("._create_code", "._builtin_type", ".CodeType")

_MODULE_TABLES = {"_parameters": Role.WEIGHT, "_buffers": Role.BUFFER, "_modules": Role.WEIGHT}
_PACKED_WEIGHTS = "_packed_params"  # a quantized module keeps its weights outside the tables
_SCRIPT_BOOKKEEPING = ("_is_full_backward_hook", "_flat_weights")

_LONGEST_TEXT = 64 << 20
_LONGEST_BYTES = 4096  # shorter ones may be Python 2's text
_WIDEST_INTEGER = 256  # bits
_MOST_SHOWN_AS_CALL = 4  # values


def class_and_arguments(record: Record) -> tuple[str, tuple[Any, ...]]:
    """Return the name of an object's class, and the arguments that it is made from."""
    name = record.name
    if name != "copyreg._reconstructor" or len(record.args) != 3:
        return name, record.args
    # Protocols 0 and 1 pass the class, its built-in base, and the value of that base.
    made_class, _, value = record.args
    if value is None:
        return class_name(made_class), ()
    return class_name(made_class), (value,)


def value_attribute(name: str, attributes: dict[str, Any]) -> str | None:
    """Return which attribute holds the value, for a class that only wraps one."""
    package = name.partition(".")[0]
    for key in _VALUE_ATTRIBUTES.get(package, ()):
        if key in attributes:
            return key
    return None


def extra_attributes(dictionary: Record) -> list[tuple[str, Any]]:
    """Return the public attributes of a dictionary's subclass, but for mirrors of its items."""
    attributes = attributes_of(dictionary)
    if not attributes:
        return []
    items = fields_of(dictionary)
    public = [key for key in attributes if not key.startswith("_")]
    return [(key, attributes[key]) for key in public if key not in items]


def makes_code(record: Record) -> bool:
    """Return whether a call makes a function's code."""
    maker = record
    if type(record.callee) is Record:  # cloudpickle first looks the class up
        maker = record.callee
    return maker.name.endswith(_CODE_MAKERS)


def is_eager_module(attributes: dict[str, Any]) -> bool:
    """Return whether these are the attributes of a `torch.nn.Module`."""
    return "_modules" in attributes and "_parameters" in attributes


def eager_members(attributes: dict[str, Any]) -> Iterator[Member]:
    """Yield a `torch.nn.Module`'s public attributes, and then what its state dict would hold."""
    for key, value in attributes.items():
        if key == _PACKED_WEIGHTS:
            yield key, value, Role.WEIGHT
        elif not key.startswith("_") and key != "training":
            yield key, value, None
    non_persistent = _texts_of_set(attributes.get("_non_persistent_buffers_set"))
    for table, role in _MODULE_TABLES.items():
        for key, value in fields_of(attributes.get(table)).items():
            is_left_out = role is Role.BUFFER and key in non_persistent
            if value is not None and not is_left_out:
                yield key, value, role


def script_members(attributes: dict[str, Any], code: ScriptClass | None) -> Iterator[Member]:
    """Yield a TorchScript module's attributes. `code` is None where its class is missing."""
    if code and code.epsilon is not None and "eps" not in attributes:
        yield "eps", code.epsilon, Role.BUFFER
    for key, value in attributes.items():
        is_child = type(value) is Record and value.name.startswith(SCRIPT_PREFIX)
        is_parameter = code is None or key in code.parameters
        if is_child or is_parameter or key == _PACKED_WEIGHTS:
            yield key, value, Role.WEIGHT
        elif key not in _SCRIPT_BOOKKEEPING:
            yield key, value, Role.BUFFER


def _texts_of_set(value: object) -> set[str | None]:
    if type(value) is not Record:
        return set()
    items = value.items
    if not items and value.args:  # before protocol 4, they are an argument
        items = value.args[0]
    if type(items) is not list:
        return set()
    return set(map(text_of, items))


def plain_value(value: Any) -> Any:
    """Return a non-container value as metadata. Huge or binary values are only described."""
    kind = type(value)
    if kind is int and value.bit_length() > _WIDEST_INTEGER:
        return f"<integer of {value.bit_length():,} bits>"
    if kind is bytes:
        return _decoded(value)
    if kind is Global:
        return value.qualified
    if kind is Blob:
        longest = _LONGEST_TEXT if value.is_text else _LONGEST_BYTES
        if value.size > longest:
            return describe_bytes(value.size)
        return _decoded(value.open().read_all())
    return value


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        return describe_bytes(len(data))


def describe_bytes(size: int) -> str:
    """Return the metadata that stands for a byte string."""
    return f"<{size:,} bytes>"


def describe_object(name: str, held: Any) -> Any:
    """Return an object's metadata, given that of its attributes, its state or its arguments."""
    if isinstance(held, dict):
        return {"__class__": name, **held}
    values = held if isinstance(held, list) else [held]
    is_flat = not any(isinstance(value, list | dict) for value in values)
    if is_flat and len(values) <= _MOST_SHOWN_AS_CALL:
        return f"{name}({', '.join(map(repr, values))})"
    return {"__class__": name, "values": values}
