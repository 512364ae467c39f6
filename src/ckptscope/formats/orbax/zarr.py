"""Reads the description of a Zarr array, of version 2 or 3."""

import json
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, DType, numpy_dtype
from ckptscope.core.errors import malformed
from ckptscope.core.shapes import Shape
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.jsontext import json_object
from ckptscope.sources.base import Source

DESCRIPTIONS = {2: ".zarray", 3: "zarr.json"}  # by Zarr's version


class Chunk(NamedTuple):
    """A box of an array, and the key under which it is stored."""

    key: str
    origin: Shape
    shape: Shape


class Array(NamedTuple):
    """What a description says of its array.

    Attributes:
        version: The Zarr version.
        description: The JSON text itself.
        type_name: Its elements' type, as Zarr spells it.
        shape: The whole array's shape.
        chunk_shape: Each chunk's shape, before the array's edges cut it.
        key_start: What comes before the indexes in a chunk's key.
        separator: What comes between those indexes.
        has_fill_value: Whether a chunk that holds only that value may be left out.
    """

    version: int
    description: str
    type_name: str
    shape: Shape
    chunk_shape: Shape
    key_start: tuple[str, ...]
    separator: str
    has_fill_value: bool

    @property
    def dtype(self) -> DType | None:
        """The dtype, unless it is one that we don't decode."""
        dtype = DTYPES.get(self.type_name) or numpy_dtype(self.type_name.lstrip("<>|"))
        if dtype and dtype.block_elements == 1 and dtype.block_bytes:
            return dtype
        return None

    @property
    def chunk_counts(self) -> list[int]:
        """How many chunks it has along each axis."""
        return [-(-size // side) for size, side in zip(self.shape, self.chunk_shape, strict=True)]

    def chunks(self) -> Iterator[Chunk]:
        """Yield them in row-major order."""
        for index in product(*map(range, self.chunk_counts)):
            key = self.separator.join([*self.key_start, *map(str, index)]) or "0"
            origin = tuple(at * side for at, side in zip(index, self.chunk_shape, strict=True))
            sides = zip(self.chunk_shape, self.shape, origin, strict=True)
            yield Chunk(key, origin, tuple(min(side, size - at) for side, size, at in sides))


def read_array(source: Source, version: int, where: str) -> Array:
    """Parse a description. Messages call it `where`."""
    fields = json_object(source.read_all(), where)
    try:
        type_name, chunk_shape, key_start, separator = _particulars(fields, version)
    except (KeyError, TypeError, AttributeError):
        raise malformed(where, "it lacks its dtype or its chunks") from None
    shape = checked_shape(fields.get("shape"), where)
    chunk_shape = checked_shape(chunk_shape, where)
    if len(chunk_shape) != len(shape) or 0 in chunk_shape or separator not in (".", "/"):
        raise malformed(where, "its chunks don't fit its shape")
    has_fill_value = fields.get("fill_value") is not None
    return Array(
        version,
        json.dumps(fields),
        str(type_name),
        shape,
        chunk_shape,
        key_start,
        separator,
        has_fill_value,
    )


def _particulars(fields: dict[str, Any], version: int) -> tuple[Any, Any, tuple[str, ...], Any]:
    if version == 2:
        return fields["dtype"], fields["chunks"], (), fields.get("dimension_separator", ".")
    encoding = fields["chunk_key_encoding"]
    key_start, separator = ((), ".") if encoding["name"] == "v2" else (("c",), "/")
    separator = encoding.get("configuration", {}).get("separator", separator)
    chunk_shape = fields["chunk_grid"]["configuration"]["chunk_shape"]
    return fields["data_type"], chunk_shape, key_start, separator
