"""Lists the tensors of a safetensors header, and says what is wrong with it."""

from collections import Counter
from operator import attrgetter
from typing import Any

from ckptscope.core.errors import DamageError, malformed, over_limit, too_many_tensors
from ckptscope.core.formatting import clip, plural
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents, raw_range
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.safetensors.compact import read_compact
from ckptscope.formats.safetensors.types import Layout, layout_of
from ckptscope.sources.base import Source

MAX_HEADER = 100_000_000  # the format's own limit
_LEAST_ENTRY_BYTES = 5


def read(source: Source, contents: Contents) -> None:
    """Fill `contents` from a safetensors file's header."""
    length = int.from_bytes(source.read_at(0, 8), "little")
    if length > MAX_HEADER:
        raise over_limit(source, f"a header of {length:,} bytes; the format allows {MAX_HEADER:,}")
    text = source.read_some(8, length)
    if length > _LEAST_ENTRY_BYTES * MAX_TENSORS:  # counting beats parsing
        entries = text.count(b'":{') + text.count(b'": {')
        if entries > MAX_TENSORS + 1:  # one is the metadata
            raise too_many_tensors(source)
    compact = None
    if len(text) == length:
        compact = read_compact(text, source)
    if compact is None:
        _read_any_header(text, 8 + length, source, contents)
        return
    without_tensors, tensors = compact
    header = _parse(without_tensors, source, contents)
    _read_metadata(header.get("__metadata__"), source, contents)
    contents.set_tensors(tensors)


def _read_any_header(text: bytes, data_start: int, source: Source, contents: Contents) -> None:
    header_is_cut = data_start > source.size
    if header_is_cut:
        header = _salvage(text, source)
    else:
        text = _strip_nul_padding(text, source, contents)
        header = _parse(text, source, contents)
    _read_metadata(header.pop("__metadata__", None), source, contents)
    tensors = _make_tensors(header, data_start, source, contents)
    contents.set_tensors(tensors)

    contents.partial |= header_is_cut
    expected = _end_of_data(tensors, data_start, contents)
    if expected > source.size:
        contents.report_cut(source, expected, exact=not header_is_cut)
    elif expected < source.size and not contents.partial:
        refusal = ", but the safetensors library will refuse the file"
        contents.report_trailing(source, source.size - expected, refusal)


def _strip_nul_padding(text: bytes, source: Source, contents: Contents) -> bytes:
    """Return a header without the NUL bytes that some writers pad it with, and report them."""
    unpadded = text.rstrip(b"\0 ")
    nuls = text.count(b"\0", len(unpadded))
    if not nuls or not unpadded.endswith(b"}"):
        return text
    message = (
        f"{source} pads its header with {plural(nuls, 'NUL byte')} in place of spaces, "
        "so the safetensors library will refuse it"
    )
    contents.report("loader-refuses", message)
    return unpadded


def _parse(text: bytes, source: Source, contents: Contents) -> dict[str, Any]:
    """Return a header's JSON, and report any key that it has twice."""

    def make_checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            why = f"its header has the key {clip(repeated)!r} twice, and loaders keep only the last"
            contents.findings.append(malformed(source, why).finding)
        return made

    header = json_object(text, source)
    inner_keys = sum([len(entry) for entry in header.values() if type(entry) is dict])
    # Each key has a colon, so only with more colons than keys can one have been repeated.
    if text.count(b":") == len(header) + inner_keys:
        return header
    return json_object(text, source, make_checked_object)


def _salvage(text: bytes, source: Source) -> dict[str, Any]:
    """Return the entries that are whole in a header that was cut."""
    whole = text[: text.rfind(b"}") + 1]
    for candidate in (whole + b"}", whole):
        try:
            return json_object(candidate, source)
        except DamageError:
            continue
    return {}


def _read_metadata(metadata: object, source: Source, contents: Contents) -> None:
    if metadata is None:
        return
    if isinstance(metadata, dict):
        contents.metadata.update(bounded(metadata, source))
        if all(isinstance(value, str) for value in metadata.values()):
            return
    contents.findings.append(malformed(source, "its metadata is not all strings").finding)


def _make_tensors(
    header: dict[str, Any], data_start: int, source: Source, contents: Contents
) -> list[Tensor]:
    """Return a tensor for each entry that can be one, and flag what is wrong with each."""
    layouts: dict[str, Layout] = {}  # a model has only a few
    tensors = []
    for name, entry in header.items():
        try:
            code = entry["dtype"]
            dimensions = entry["shape"]
            begin, end = entry["data_offsets"]
            key = f"{code!r}{dimensions!r}"
            if key not in layouts:
                layouts[key] = layout_of(code, dimensions, source)
            if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
                raise ValueError
        except (KeyError, TypeError, ValueError, RecursionError, DamageError) as error:
            _flag_impossible_entry(name, error, contents)
            continue
        dtype, shape, size = layouts[key]
        if size is None:
            contents.flag("unknown-dtype", f"unknown dtype {dtype}, sized by its offsets,", name)
        elif size != end - begin:
            contents.flag("malformed", "a shape that disagrees with the data's size", name)
        if not name.isascii() and _has_surrogate(name):
            contents.flag("malformed", "a name that is not valid Unicode", name)
        storage = raw_range(source, data_start + begin, end - begin)
        tensors.append(Tensor(name, dtype, shape, storage))
    return tensors


def _flag_impossible_entry(name: str, error: Exception, contents: Contents) -> None:
    code = "malformed"
    if isinstance(error, DamageError):
        code = error.finding.code
    contents.flag(code, "an impossible header entry", name)
    contents.partial = True


def _has_surrogate(name: str) -> bool:
    return any("\ud800" <= letter <= "\udfff" for letter in name)


def _end_of_data(tensors: list[Tensor], data_start: int, contents: Contents) -> int:
    """Return where the last tensor ends, and flag those that don't lie back to back."""
    reached = data_start
    for tensor in sorted(tensors, key=attrgetter("storage")):
        storage = tensor.storage
        assert storage
        if storage.offset == reached:
            reached += storage.size
            continue
        if not contents.partial:  # entries that were lost would explain a gap
            problem = "a gap before the data" if storage.offset > reached else "overlapping data"
            contents.flag("malformed", problem, tensor.name)
        reached = max(reached, storage.offset + storage.size)
    return reached
