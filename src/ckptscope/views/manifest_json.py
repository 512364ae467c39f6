"""Writes the result of `manifest` as a stream of JSON: what `Listing.to_json` gives, but faster."""

from collections.abc import Iterator
from itertools import islice
from json import dumps
from json.encoder import encode_basestring_ascii as quoted
from operator import attrgetter

from ckptscope.commands.manifest import Listing
from ckptscope.core.documents import Json, tensor_json
from ckptscope.core.dtypes import FLOAT32
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Encoding, Tensor

_ROWS_AT_ONCE = 1000
_HOLE = "\0"  # no dtype's name, and no path

_optional_fields = attrgetter(
    "offset", "strides", "role", "alias_of", "assembly", "conj", "neg", "graph"
)
_DEFAULTS = _optional_fields(Tensor("", FLOAT32, ()))


def json_pieces(listing: Listing) -> Iterator[str]:
    """Yield pieces of text that together are the listing's JSON."""
    yield _with_open_list(listing.summary_json(), "checkpoints")
    for position, listed in enumerate(listing.checkpoints):
        if position > 0:
            yield ", "
        yield _with_open_list(listed.summary_json(), "tensors")
        rows = _rows(listed.manifest)
        separator = ""
        while batch := ", ".join(islice(rows, _ROWS_AT_ONCE)):
            yield separator + batch
            separator = ", "
        yield "]}"
    yield "]}"


def _with_open_list(fields: Json, key: str) -> str:
    """Return the JSON of these fields and of a last one, up to the `[` that opens its list."""
    return dumps(fields | {key: []}, allow_nan=False).removesuffix("]}")


def _rows(manifest: Manifest) -> Iterator[str]:
    """Yield each tensor's JSON.

    An ordinary tensor is a plain weight of a known dtype, stored raw and whole. Those of one dtype,
    shape and file differ only in their name and place, so they share a template.
    """
    templates: dict[object, list[str]] = {}
    recounts = manifest.recounts
    for tensor in manifest.tensors:
        storage = tensor.storage
        is_ordinary = (
            storage is not None
            and not storage.missing
            and storage.encoding is Encoding.RAW
            and storage.address.embedded is None
            and tensor.dtype.block_bytes
            and tensor.name not in recounts
            and _optional_fields(tensor) == _DEFAULTS
        )
        if storage is None or not is_ordinary:
            yield dumps(tensor_json(tensor, manifest))
            continue
        file, member, _ = storage.address
        kind = tensor.dtype, tensor.shape, file
        template = templates.get(kind)
        if template is None:
            template = templates[kind] = _template(tensor, manifest)
        start, after_name, after_member, end = template
        name = quoted(tensor.name)
        member_json = "null" if member is None else quoted(member)
        yield f"{start}{name}{after_name}{member_json}{after_member}{storage.offset}{end}"


def _template(tensor: Tensor, manifest: Manifest) -> list[str]:
    """Return a tensor's JSON, cut where its name, its member and its offset go."""
    row = tensor_json(tensor, manifest)
    row["name"] = _HOLE
    row["location"] |= {"member": _HOLE, "offset": _HOLE}
    return dumps(row).split(quoted(_HOLE))
