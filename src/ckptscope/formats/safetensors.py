"""safetensors: a length, a JSON header, then the tensors back to back."""

from collections import Counter
from typing import Any

from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.model.dtypes import DTYPES, DType
from ckptscope.model.errors import DamageError, malformed, over_limit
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
    ranges: list[tuple[int, int, int, Tensor]] = []
    for name, entry in header.items():
        try:
            tensor, begin, end = _tensor(name, entry, data_start, source, contents)
        except DamageError as error:
            contents.flag(error.finding.code, "an impossible header entry", name)
            contents.partial = True
        else:
            ranges.append((begin, end, len(ranges), tensor))
    ranges.sort()

    reached = 0
    for begin, end, _, tensor in ranges:
        contents.add(tensor)
        if begin != reached and not (header_is_cut or contents.partial):
            problem = "a gap before the data" if begin > reached else "overlapping data"
            contents.flag("malformed", problem, tensor.name)
        reached = max(reached, end)

    expected = data_start + reached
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

    return json_object(text, source, without_repeats)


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


def _tensor(
    name: str, entry: Any, data_start: int, source: Source, contents: Contents
) -> tuple[Tensor, int, int]:
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise malformed(source, "an entry lacks a field") from None
    if not (type(code) is str and type(begin) is int is type(end) and 0 <= begin <= end < 1 << 64):
        raise malformed(source, "an entry has a field of the wrong type")
    dtype = DTYPE_BY_CODE.get(code) or DType(clip(code, 40))
    storage = contents.raw(source, data_start + begin, end - begin)
    tensor = Tensor(name, dtype, checked_shape(shape, source), storage)
    if not dtype.block_bytes:
        contents.flag("unknown-dtype", f"unknown dtype {dtype}, sized by its offsets,", name)
    elif tensor.elements * dtype.block_bytes != storage.size * dtype.block_elements:
        contents.flag("malformed", "a shape that disagrees with the data's size", name)
    if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
        contents.flag("malformed", "a name that is not valid Unicode", name)
    return tensor, begin, end
