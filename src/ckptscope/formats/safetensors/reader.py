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


def read(source: Source, contents: Contents) -> None:
    length = int.from_bytes(source.read_at(0, 8), "little")
    if length > MAX_HEADER:
        raise over_limit(source, f"a header of {length:,} bytes; the format allows {MAX_HEADER:,}")
    text = source.read_some(8, length)
    if length > 5 * MAX_TENSORS and text.count(b'":{') + text.count(b'": {') > MAX_TENSORS + 1:
        raise too_many_tensors(source)
    if len(text) == length and (compact := read_compact(text, source)):
        rest, tensors = compact
        _read_metadata(_parsed(rest, source, contents).get("__metadata__"), source, contents)
        contents.set_tensors(tensors)
    else:
        _read_any_header(text, 8 + length, source, contents)


def _read_any_header(text: bytes, data_start: int, source: Source, contents: Contents) -> None:
    header_is_cut = data_start > source.size
    unpadded = text.rstrip(b"\0 ")
    if not header_is_cut and unpadded.endswith(b"}") and (nuls := text.count(0, len(unpadded))):
        message = (
            f"{source} pads its header with {plural(nuls, 'NUL byte')} in place of spaces, "
            "so the safetensors library will refuse it"
        )
        contents.report("loader-refuses", message)
        text = unpadded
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
    layouts: dict[str, Layout] = {}  # a model has only a few
    tensors = []
    for name, entry in header.items():
        try:
            code, dimensions, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            key = f"{code!r}{dimensions!r}"
            dtype, shape, size = layouts.get(key) or layouts.setdefault(
                key, layout_of(code, dimensions, source)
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
