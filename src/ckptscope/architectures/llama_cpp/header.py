"""What a verdict on a GGUF rests on, and what it consists of."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptscope.core.shapes import Shape

ARCHITECTURE = "general.architecture"
SHARED_PREFIXES = ("general.", "split.", "tokenizer.")  # other keys start with the architecture


class Stored(NamedTuple):
    """A tensor's shape, with the outermost dimension first, and the name of its type."""

    shape: Shape
    dtype: str = "float32"


class Header(NamedTuple):
    """A GGUF's keys and tensors, over all of its shards.

    Attributes:
        values: By key. The tokenizer's arrays may be `LongArray`s; all others are lists.
        types: By key, such as `uint32`, or `string[]` for an array.
        tensors: By name.
    """

    values: Mapping[str, Any]
    types: Mapping[str, str]
    tensors: Mapping[str, Stored]

    def full_key(self, name: str) -> str:
        """Return a key as the file has it, such as `llama.block_count` for `block_count`."""
        if name.startswith(SHARED_PREFIXES):
            return name
        return f"{self.values[ARCHITECTURE]}.{name}"

    def with_key(self, name: str, value: Any, type_name: str) -> "Header":
        """Return a copy in which a key is set."""
        key = self.full_key(name)
        values = {**self.values, key: value}
        return self._replace(values=values, types={**self.types, key: type_name})

    def without_key(self, name: str) -> "Header":
        """Return a copy that lacks a key."""
        values = dict(self.values)
        values.pop(self.full_key(name), None)
        return self._replace(values=values)


class Kind(Enum):
    """What a fault is in."""

    KEY = auto()
    MISSING = auto()
    SHAPE = auto()
    VOCABULARY_SIZE = auto()
    UNUSED = auto()


class Fault(NamedTuple):
    """One reason for which llama.cpp refuses a file."""

    kind: Kind
    message: str
    tensors: tuple[str, ...] = ()
    remedy: str = ""


class Verdict(NamedTuple):
    """A file loads if it has no faults, and no doubts.

    Attributes:
        faults: Each is certain, whatever the doubts.
        doubts: What the tables don't cover, as clauses.
    """

    faults: list[Fault]
    doubts: list[str]

    @property
    def loads(self) -> bool | None:
        """Whether the file loads, or None if that is not known."""
        if self.faults:
            return False
        return None if self.doubts else True
