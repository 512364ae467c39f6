"""GGUF: typed keys and values, a table of tensors, then their aligned data."""

from bisect import bisect_right
from functools import partial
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
from ckptscope.formats.gguf.fields import Fields
from ckptscope.formats.gguf.types import DEFAULT_ALIGNMENT, DTYPE_BY_ID, RECIPES
from ckptscope.sources.base import Source


class _Row(NamedTuple):
    name: str
    shape: Shape
    type_id: int
    offset: int


def read(source: Source, contents: Contents) -> None:
    version_bytes = source.read_at(4, 4)
    big_endian = version_bytes[:2] == b"\0\0"
    version = int.from_bytes(version_bytes, "big" if big_endian else "little")
    if version not in (1, 2, 3):
        raise malformed(source, f"its GGUF version is {version}, and only 1 to 3 exist")
    contents.details |= {"version": version, "big_endian": big_endian}
    fields = Fields(source, 8, ">" if big_endian else "<", version)
    tensor_count, key_count = fields.count(), fields.count()
    if max(tensor_count, key_count) > MAX_TENSORS:
        raise over_limit(source, f"it declares {tensor_count:,} tensors and {key_count:,} keys")

    rows: list[_Row] = []
    try:
        for _ in range(key_count):
            _read_key(fields, contents)
        rows.extend(_read_row(fields) for _ in range(tensor_count))
    except DamageError:
        # The data's place is unknown, so these tensors are listed as lying past the end.
        _add_tensors(rows, source.size, source, contents, big_endian)
        raise
    finally:
        contents.details |= _details(contents.metadata)

    alignment = contents.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise malformed(source, "general.alignment is not a positive integer")
    header_end = fields.cursor.position
    data_start = header_end + -header_end % alignment
    end = _add_tensors(rows, data_start, source, contents, big_endian) if rows else header_end
    _check_rows(rows, alignment, contents)
    if rows and rows[0].offset:
        contents.details["gap_before_data"] = rows[0].offset
    if type(parts := contents.metadata.get("split.count")) is int:
        contents.parts = parts
    if end > source.size:
        contents.report_cut(source, end)
    elif (extra := source.size - (end + -end % alignment)) > 0:
        if source.read_some(source.size - extra, 4) == b"GGUF":
            message = f"{source} is several GGUF files that were joined end to end"
            hint = "keep shards apart under their own names, or use `llama-gguf-split --merge`"
            contents.report("malformed", message, hint)
            contents.partial, contents.parts = True, 1
        else:
            contents.report_trailing(source, extra)


def _read_key(fields: Fields, contents: Contents) -> None:
    key = fields.string()
    position = fields.cursor.position
    value = fields.value()
    if key not in contents.metadata:
        contents.metadata[key] = value
        if isinstance(value, list | LongArray):
            contents.long_arrays[key] = partial(_whole_array, fields, position)
    elif key and contents.metadata[key] == value:
        contents.report("duplicate-key", f"{fields.cursor.source} has the key {clip(key)} twice")
    else:
        raise malformed(fields.cursor.source, f"it has the key {clip(key)!r} twice")


def _whole_array(fields: Fields, position: int) -> list[Any]:
    return list(fields.at(position).value(whole=True))


def _read_row(fields: Fields) -> _Row:
    source = fields.cursor.source
    name, rank = fields.string(), fields.number("I")
    if rank > MAX_RANK or not name:
        raise malformed(source, f"the tensor {clip(name)!r} of {rank:,} dimensions can't exist")
    shape = checked_shape([fields.count() for _ in range(rank)][::-1], source)
    return _Row(name, shape, fields.number("I"), fields.number("Q"))


def _add_tensors(
    rows: list[_Row], data_start: int, source: Source, contents: Contents, big_endian: bool
) -> int:
    """Gives the position where the data ends."""
    starts = sorted({row.offset for row in rows} | {max(0, source.size - data_start)})
    end = 0
    for row in rows:
        dtype = DTYPE_BY_ID.get(row.type_id)
        if dtype is None:
            dtype = DType(f"unknown type {row.type_id}")
            following = bisect_right(starts, row.offset)
            size = starts[following] - row.offset if following < len(starts) else 1
            contents.flag("unknown-dtype", f"{dtype}, its size estimated from offsets,", row.name)
        else:
            size = dtype.bytes_for(prod(row.shape))
        storage = raw_range(source, data_start + row.offset, size, big_endian)
        if contents.add(Tensor(row.name, dtype, row.shape, storage)).name != row.name:
            contents.flag("malformed", "a name that is used twice", row.name)
        end = max(end, storage.offset + size)
    return end


def _check_rows(rows: list[_Row], alignment: int, contents: Contents) -> None:
    reached = 0
    for row, tensor in sorted(zip(rows, contents.tensors, strict=True), key=lambda x: x[0].offset):
        if (row.shape or (1,))[-1] % tensor.dtype.block_elements:
            contents.flag("malformed", "rows that are not whole blocks", row.name)
        if row.offset % alignment:
            contents.flag("malformed", "data that is not aligned", row.name)
        if row.offset < reached and tensor.bytes:
            contents.flag("malformed", "overlapping data", row.name)
        reached = max(reached, row.offset + tensor.bytes)


def _details(metadata: dict[str, Any]) -> dict[str, Any]:
    def stated(key: str, kind: type) -> Any:
        return metadata[key] if type(metadata.get(key)) is kind else None

    architecture = stated("general.architecture", str)
    tokens = stated("tokenizer.ggml.tokens", LongArray)
    listed = tokens.length if tokens else len(stated("tokenizer.ggml.tokens", list) or ())
    details = {
        "architecture": architecture,
        "quantization": RECIPES.get(stated("general.file_type", int)),
        "context_length": stated(f"{architecture}.context_length", int),
        "vocabulary_size": listed or stated(f"{architecture}.vocab_size", int),
    }
    return {key: value for key, value in details.items() if value is not None}
