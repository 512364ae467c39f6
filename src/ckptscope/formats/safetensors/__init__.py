"""safetensors: a length, a JSON header, then the tensors back to back."""

from collections import Counter
from math import nan, prod
from operator import attrgetter
from typing import Any

from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.model.dtypes import DTYPES, DType
from ckptscope.model.errors import DamageError, malformed, over_limit
from ckptscope.model.layout import Shape
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import clip
from ckptscope.sources.base import Source

MAX_HEADER = 100_000_000  # the format's own limit

DTYPE_BY_CODE = {
    code: DTYPES[name]
    for code, name in {
        "BOOL": "bool",
        "F4": "float4_e2m1fn",
        "F6_E2M3": "float6_e2m3fn",
        "F6_E3M2": "float6_e3m2fn",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "BF16": "bfloat16",
        "C64": "complex64",
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}


def read(source: Source, contents: Contents) -> None:
    length = int.from_bytes(source.read_at(0, 8), "little")
    if length > MAX_HEADER:
        raise over_limit(source, f"a header of {length:,} bytes; the format allows {MAX_HEADER:,}")
    data_start = 8 + length
    text = source.read_some(8, length)
    header_is_cut = len(text) < length
    header = _salvaged(text, source) if header_is_cut else _parsed(text, source, contents)

    _read_metadata(header.pop("__metadata__", None), source, contents)
    tensors = _tensors(header, data_start, source, contents)
    contents.set_tensors(tensors)
    expected = _end_of_data(
        tensors, data_start, contents, check=not (header_is_cut or contents.partial)
    )
    if expected > source.size:
        contents.partial |= header_is_cut
        contents.report_cut(source, expected, exact=not header_is_cut)
    elif expected < source.size and not contents.partial:
        refusal = ", but the safetensors library will refuse the file"
        contents.report_trailing(source, source.size - expected, refusal)


def _parsed(text: bytes, source: Source, contents: Contents) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            why = f"its header has the key {clip(repeated)!r} twice, and loaders keep only the last"
            contents.findings.append(malformed(source, why).finding)
        return made

    header = json_object(text, source)
    keys = len(header) + sum([len(entry) for entry in header.values() if type(entry) is dict])
    # Each key has a colon, so only with more colons than keys can one have been repeated.
    return header if text.count(b":") == keys else json_object(text, source, without_repeats)


def _salvaged(text: bytes, source: Source) -> dict[str, Any]:
    """The entries that are whole in a header that was cut."""
    whole = text.rstrip()[: text.rfind(b"}") + 1]
    for candidate in (whole + b"}", whole):
        try:
            return json_object(candidate, source)
        except DamageError:
            continue
    return {}


def _read_metadata(metadata: object, source: Source, contents: Contents) -> None:
    if isinstance(metadata, dict):
        contents.metadata.update(bounded(metadata, source))
        if all(isinstance(value, str) for value in metadata.values()):
            return
    if metadata is not None:
        contents.findings.append(malformed(source, "its metadata is not all strings").finding)


def _tensors(
    header: dict[str, Any], data_start: int, source: Source, contents: Contents
) -> list[Tensor]:
    layouts: dict[str, tuple[DType, Shape, float | None]] = {}  # a model has only a few
    tensors = []
    for name, entry in header.items():
        try:
            code, dimensions, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            key = f"{code!r}{dimensions!r}"
            dtype, shape, size = layouts.get(key) or layouts.setdefault(
                key, _layout(code, dimensions, source)
            )
            if not (type(begin) is int is type(end) and 0 <= begin <= end < 1 << 64):
                raise ValueError
        except (KeyError, TypeError, ValueError, RecursionError, DamageError) as error:
            code = error.finding.code if isinstance(error, DamageError) else "malformed"
            contents.flag(code, "an impossible header entry", name)
            contents.partial = True
            continue
        if size is None:
            contents.flag("unknown-dtype", f"unknown dtype {dtype}, sized by its offsets,", name)
        elif size != end - begin:
            contents.flag("malformed", "a shape that disagrees with the data's size", name)
        if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
            contents.flag("malformed", "a name that is not valid Unicode", name)
        tensors.append(
            Tensor(name, dtype, shape, raw_range(source, data_start + begin, end - begin))
        )
    return tensors


def _layout(code: object, dimensions: object, source: Source) -> tuple[DType, Shape, float | None]:
    """The dtype, the shape and, if the dtype is known, the bytes that they take."""
    if not isinstance(code, str):
        raise TypeError
    dtype, shape = DTYPE_BY_CODE.get(code), checked_shape(dimensions, source)
    if dtype is None:
        return DType(clip(code, 40)), shape, None
    size, spare = divmod(prod(shape) * dtype.block_bytes, dtype.block_elements)
    return dtype, shape, nan if spare else size


def _end_of_data(tensors: list[Tensor], reached: int, contents: Contents, check: bool) -> int:
    """`check` reports tensors that don't lie back to back."""
    for tensor in sorted(tensors, key=attrgetter("storage")):
        storage = tensor.storage
        assert storage
        if storage.offset == reached:
            reached += storage.size
            continue
        if check:
            problem = "a gap before the data" if storage.offset > reached else "overlapping data"
            contents.flag("malformed", problem, tensor.name)
        reached = max(reached, storage.offset + storage.size)
    return reached
