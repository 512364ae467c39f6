"""Reads a GGUF file: typed keys and values, a table of tensors, then their aligned data."""

from bisect import bisect_right
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import DamageError, malformed, over_limit
from ckptscope.core.formatting import clip
from ckptscope.core.limits import MAX_RANK, MAX_TENSORS
from ckptscope.core.manifest import LongArray
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.gguf import MAGIC
from ckptscope.formats.gguf.fields import Fields, array_length
from ckptscope.formats.gguf.types import ALIGNMENT, DEFAULT_ALIGNMENT, DTYPE_BY_ID, RECIPES
from ckptscope.sources.base import Source

COUNTS_START = 8  # after the magic and the version


class _Row(NamedTuple):
    """One entry in the table of tensors. Its offset counts from the start of the data."""

    name: str
    shape: Shape
    type_id: int
    offset: int


def read(source: Source, contents: Contents) -> None:
    """Add a file's metadata, tensors and faults to `contents`."""
    version, big_endian = read_version(source)
    contents.details |= {"version": version, "big_endian": big_endian}
    fields = Fields(source, COUNTS_START, big_endian, version)
    tensor_count, key_count = fields.count(), fields.count()
    if max(tensor_count, key_count) > MAX_TENSORS:
        raise over_limit(source, f"it declares {tensor_count:,} tensors and {key_count:,} keys")

    rows: list[_Row] = []
    try:
        for _ in range(key_count):
            _read_key(fields, contents)
        for _ in range(tensor_count):
            rows.append(_read_row(fields))
    except DamageError:
        # The data's place is unknown, so these tensors are listed as lying past the end.
        _add_tensors(rows, source.size, source, contents, big_endian)
        raise
    finally:
        contents.details |= _details(contents.metadata)

    alignment = contents.metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise malformed(source, f"{ALIGNMENT} is not a positive integer")
    end = fields.cursor.position
    if rows:
        end = _add_tensors(rows, aligned(end, alignment), source, contents, big_endian)
        _check_layout(rows, alignment, contents)
    if type(parts := contents.metadata.get("split.count")) is int:
        contents.parts = parts
    _check_end(source, end, alignment, contents)


def read_version(source: Source) -> tuple[int, bool]:
    """Return the version, and whether the file is big-endian, which only the version shows."""
    data = source.read_at(len(MAGIC), 4)
    big_endian = data.startswith(b"\0\0")
    version = int.from_bytes(data, "little")
    if big_endian:
        version = int.from_bytes(data, "big")
    if version not in (1, 2, 3):
        raise malformed(source, f"its GGUF version is {version}, and only 1 to 3 exist")
    return version, big_endian


def aligned(position: int, alignment: int) -> int:
    """Return a position, rounded up to a multiple of the alignment."""
    padding = -position % alignment
    return position + padding


def _read_key(fields: Fields, contents: Contents) -> None:
    key = fields.string()
    position = fields.cursor.position
    type_name = fields.next_type()
    value = fields.value()
    if key not in contents.metadata:
        contents.metadata[key] = value
        contents.metadata_types[key] = type_name
        if isinstance(value, list | LongArray):
            contents.long_arrays[key] = cache(partial(_whole_array, fields, position))
    elif key and contents.metadata[key] == value:
        contents.report("duplicate-key", f"{fields.cursor.source} has the key {clip(key)} twice")
    else:
        raise malformed(fields.cursor.source, f"it has the key {clip(key)!r} twice")


def _whole_array(fields: Fields, position: int) -> list[Any]:
    return list(fields.at(position).value(whole=True))


def _read_row(fields: Fields) -> _Row:
    source = fields.cursor.source
    name, rank = fields.string(), fields.uint32()
    if rank > MAX_RANK or not name:
        raise malformed(source, f"the tensor {clip(name)!r} of {rank:,} dimensions can't exist")
    innermost_first = [fields.count() for _ in range(rank)]
    shape = checked_shape(innermost_first[::-1], source)
    return _Row(name, shape, type_id=fields.uint32(), offset=fields.uint64())


def _add_tensors(
    rows: list[_Row], data_start: int, source: Source, contents: Contents, big_endian: bool
) -> int:
    """Add a tensor for each row, and return the position at which their data ends."""
    data_size = max(0, source.size - data_start)
    boundaries = sorted({row.offset for row in rows} | {data_size})
    end = 0
    for row in rows:
        dtype = DTYPE_BY_ID.get(row.type_id)
        if dtype is None:
            dtype = DType(f"unknown type {row.type_id}")
            size = _distance_to_next(row.offset, boundaries)
            contents.flag("unknown-dtype", f"{dtype}, its size estimated from offsets,", row.name)
        else:
            size = dtype.bytes_for(prod(row.shape))
        storage = raw_range(source, data_start + row.offset, size, big_endian)
        added = contents.add(Tensor(row.name, dtype, row.shape, storage))
        if added.name != row.name:
            contents.flag("malformed", "a name that is used twice", row.name)
        end = max(end, storage.offset + size)
    return end


def _distance_to_next(offset: int, boundaries: list[int]) -> int:
    following = bisect_right(boundaries, offset)
    if following == len(boundaries):
        return 1  # it starts past the file's end, so any size shows the cut
    return boundaries[following] - offset


def _check_layout(rows: list[_Row], alignment: int, contents: Contents) -> None:
    """Flag the tensors whose data is misshapen, misaligned or overlapping."""
    if rows[0].offset:
        contents.details["gap_before_data"] = rows[0].offset
    in_file_order = sorted(
        zip(rows, contents.tensors, strict=True), key=lambda pair: pair[0].offset
    )
    reached = 0
    for row, tensor in in_file_order:
        *_, width = row.shape or (1,)
        if width % tensor.dtype.block_elements:
            contents.flag("malformed", "rows that are not whole blocks", row.name)
        if row.offset % alignment:
            contents.flag("malformed", "data that is not aligned", row.name)
        if row.offset < reached and tensor.bytes:
            contents.flag("malformed", "overlapping data", row.name)
        reached = max(reached, row.offset + tensor.bytes)


def _check_end(source: Source, end: int, alignment: int, contents: Contents) -> None:
    """Report a file that stops before `end`, or that goes on beyond the padding after it."""
    padded_end = aligned(end, alignment)
    if source.size < end:
        contents.report_cut(source, end)
    elif source.size <= padded_end:
        return
    elif source.read_some(padded_end, len(MAGIC)) == MAGIC:
        message = f"{source} is several GGUF files that were joined end to end"
        hint = "keep shards apart under their own names, or use `llama-gguf-split --merge`"
        contents.report("malformed", message, hint)
        contents.partial = True
        contents.parts = 1
    else:
        contents.report_trailing(source, source.size - padded_end)


def _details(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the few facts that a listing shows, where they are stated in the right type."""

    def stated(key: str, kind: type) -> Any:
        value = metadata.get(key)
        if type(value) is not kind:
            return None
        return value

    architecture = stated("general.architecture", str)
    tokens = array_length(metadata.get("tokenizer.ggml.tokens"))
    details = {
        "architecture": architecture,
        "quantization": RECIPES.get(stated("general.file_type", int)),
        "context_length": stated(f"{architecture}.context_length", int),
        "vocabulary_size": tokens or stated(f"{architecture}.vocab_size", int),
    }
    return {key: value for key, value in details.items() if value is not None}
