"""The inert values that a pickle's opcodes build in place of objects, and ways to read them."""

from typing import Any

from ckptscope.sources.base import Slice, Source

# What Python raises when a record doesn't have the form that its reader expects.
STRUCTURE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)

# Protocols 0 to 2 write Python 2's names, whichever Python runs.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Global:
    """The name of a class or function. It is never looked up."""

    __slots__ = ("module", "name", "qualified")

    def __init__(self, module: str, name: str) -> None:
        self.module = _RENAMED_MODULES.get(module, module)
        self.name = name
        self.qualified = f"{self.module}.{name}"


class Record:
    """A call that was not made, with all that was then done to its result.

    Keys are never hashed: a hostile key can crash or hang the hashing itself.

    Attributes:
        callee: What would have been called, usually a `Global`.
        args: The call's arguments.
        state: What `__setstate__` would have been given.
        items: What was appended to the result, or added to it.
        pairs: What was set in it: key, value, key, value, and so on.
    """

    __slots__ = ("args", "callee", "items", "pairs", "state")

    def __init__(self, callee: object, args: tuple[Any, ...] = ()) -> None:
        self.callee = callee
        self.args = args
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[Any] | None = None

    @property
    def name(self) -> str:
        """The callee's qualified name, or an empty string where it has none."""
        callee = self.callee
        if type(callee) is Global:
            return callee.qualified
        return class_name(callee)


class Repeat:
    """A tensor that was saved exactly as `original` was, but for its storage's key."""

    __slots__ = ("key", "original")

    def __init__(self, original: Record, key: str) -> None:
        self.original = original
        self.key = key


class Persistent:
    """A reference to data outside the pickle: for torch, a storage."""

    __slots__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key


class Blob:
    """Long bytes or text, left where they lie."""

    __slots__ = ("is_text", "offset", "size", "source")

    def __init__(self, source: Source, offset: int, size: int, is_text: bool) -> None:
        self.source = source
        self.offset = offset
        self.size = size
        self.is_text = is_text

    def open(self) -> Source:
        """Return a source of just these bytes."""
        return Slice(self.source, self.offset, self.size)


DICT = Global("builtins", "dict")
SET = Global("builtins", "set")


def class_name(value: object) -> str:
    """Return the qualified name of the class that a value names, or an empty string."""
    if type(value) is Global:
        return value.qualified
    # The legacy formats refer to a module's class by a tuple that also holds its source.
    if type(value) is Persistent and type(value.key) is tuple:
        for item in value.key[:2]:
            if type(item) is Global:
                return item.qualified
    return ""


def text_of(value: object) -> str | None:
    """Return a string, or a Python 2 string as text; None for anything else."""
    if type(value) is str:
        return value
    if type(value) is bytes:
        return value.decode(errors="backslashreplace")
    return None


def bytes_of(value: Any) -> bytes | Blob | None:
    """Return the bytes that a value spells, or None. A text blob has a byte in each character."""
    if type(value) is Record and value.name == "builtins.bytearray" and value.args:
        value = value.args[0]
    if type(value) is Record and value.name in ("builtins.bytes", "builtins.bytearray"):
        return None if value.args else b""
    if type(value) is Record and value.name == "_codecs.encode" and value.args:
        value = value.args[0]
    if type(value) is str:
        return value.encode("latin-1", "replace")
    if isinstance(value, bytes | Blob):
        return value
    return None


def size_of(data: bytes | Blob) -> int:
    """Return how many bytes of the pickle some data takes."""
    if isinstance(data, Blob):
        return data.size
    return len(data)


def pairs_of(record: Record) -> list[tuple[Any, Any]]:
    """Return a dictionary's keys and values, whether they were set or passed to its class."""
    flat = record.pairs or []
    pairs = list(zip(flat[::2], flat[1::2], strict=False))
    if record.args and record.name.endswith(("Dict", "dict", ".Counter")):
        return _passed_pairs(record.args[0]) + pairs
    return pairs


def _passed_pairs(argument: object) -> list[tuple[Any, Any]]:
    if type(argument) is list:  # Python 2 passes OrderedDict its items
        return [tuple(item) for item in argument if type(item) in (list, tuple) and len(item) == 2]
    if type(argument) is Record and argument.callee is DICT:
        return pairs_of(argument)
    return []


def fields_of(value: object) -> dict[str, Any]:
    """Return a dictionary's entries that have text keys; nothing for any other value."""
    if type(value) is not Record:
        return {}
    fields = {}
    for key, item in pairs_of(value):
        name = text_of(key)
        if name is not None:
            fields[name] = item
    return fields


def attributes_of(value: object) -> dict[str, Any]:
    """Return an instance's attributes; nothing for any other value."""
    if type(value) is not Record:
        return {}
    return state_fields(value.state)


def state_fields(state: object) -> dict[str, Any]:
    """Return the attributes in an instance's state: its `__dict__`, or that and its slots."""
    if type(state) is tuple and len(state) == 2 and all(map(_is_dictionary_or_none, state)):
        return fields_of(state[0]) | fields_of(state[1])
    return fields_of(state)


def _is_dictionary_or_none(value: object) -> bool:
    if type(value) is Record:
        return value.name.lower().endswith("dict")
    return value is None
