"""The inert things that a pickle's opcodes build here, in place of objects."""

from typing import Any

from ckptscope.sources.base import Slice, Source

# What Python raises when a record doesn't have the form that its reader expects.
NONSENSE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)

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
    """

    __slots__ = ("args", "callee", "items", "pairs", "state")

    def __init__(self, callee: object, args: tuple[Any, ...] = ()) -> None:
        self.callee = callee
        self.args = args
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[Any] | None = None  # key, value, key, value, ...

    @property
    def name(self) -> str:
        callee = self.callee
        return callee.qualified if type(callee) is Global else class_name(callee)


class Repeat:
    """A tensor that was saved exactly as `model` was, but for its storage's key."""

    __slots__ = ("key", "model")

    def __init__(self, model: Record, key: str) -> None:
        self.model, self.key = model, key


class Persistent:
    """A reference to data outside the pickle: for torch, a storage."""

    __slots__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key


class Blob:
    """Long bytes or text, left where they lie."""

    __slots__ = ("is_text", "offset", "size", "source")

    def __init__(self, source: Source, offset: int, size: int, is_text: bool) -> None:
        self.source, self.offset, self.size, self.is_text = source, offset, size, is_text

    def open(self) -> Source:
        return Slice(self.source, self.offset, self.size)


DICT = Global("builtins", "dict")
SET = Global("builtins", "set")


def class_name(value: object) -> str:
    """The legacy formats refer to a module's class by a tuple that also holds its source."""
    named = value.key[:2] if type(value) is Persistent and type(value.key) is tuple else (value,)
    return next((item.qualified for item in named if type(item) is Global), "")


def text_of(value: object) -> str | None:
    """A string, or a Python 2 string as text; None for anything else."""
    if type(value) is bytes:
        return value.decode(errors="backslashreplace")
    return value if type(value) is str else None


def pairs_of(record: Record) -> list[tuple[Any, Any]]:
    flat = record.pairs or []
    pairs = list(zip(flat[::2], flat[1::2], strict=False))
    if record.name.endswith(("Dict", "dict", ".Counter")) and record.args:
        given = record.args[0]  # Python 2 passes OrderedDict its items
        if type(given) is list:
            given = [pair for pair in given if type(pair) in (list, tuple) and len(pair) == 2]
            return [(key, value) for key, value in given] + pairs
        if type(given) is Record and given.callee is DICT:
            return pairs_of(given) + pairs
    return pairs


def fields_of(value: object) -> dict[str, Any]:
    """A dictionary's entries that have text keys; nothing for any other value."""
    if type(value) is not Record:
        return {}
    return {name: item for key, item in pairs_of(value) if (name := text_of(key)) is not None}


def attributes_of(value: object) -> dict[str, Any]:
    """An instance's attributes, from its `__dict__` and its slots."""
    return state_fields(value.state) if type(value) is Record else {}


def state_fields(state: object) -> dict[str, Any]:
    if type(state) is tuple and len(state) == 2 and all(map(_is_dictionary_or_none, state)):
        return fields_of(state[0]) | fields_of(state[1])
    return fields_of(state)


def _is_dictionary_or_none(value: object) -> bool:
    return value is None or (type(value) is Record and value.name.lower().endswith("dict"))
