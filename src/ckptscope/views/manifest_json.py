"""`manifest` as JSON text that streams. It says what `Listing.to_json` does, in less time."""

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
_ORDINARY = _optional_fields(Tensor("", FLOAT32, ()))


def json_pieces(listing: Listing) -> Iterator[str]:
    yield _with_open_list(listing.summary_json(), "checkpoints")
    for position, listed in enumerate(listing.checkpoints):
        yield ", " * bool(position) + _with_open_list(listed.summary_json(), "tensors")
        rows, separator = _rows(listed.manifest), ""
        while text := ", ".join(islice(rows, _ROWS_AT_ONCE)):
            yield separator + text
            separator = ", "
        yield "]}"
    yield "]}"


def _with_open_list(fields: Json, key: str) -> str:
    return dumps(fields | {key: []}, allow_nan=False).removesuffix("]}")


def _rows(manifest: Manifest) -> Iterator[str]:
    """Ordinary tensors of one dtype and shape differ only in name and place, so share the rest."""
    templates: dict[object, list[str]] = {}
    recounts = manifest.recounts
    for tensor in manifest.tensors:
        name, dtype, shape, storage = tensor.name, tensor.dtype, tensor.shape, tensor.storage
        is_whole_range = storage and not storage.missing and storage.encoding is Encoding.RAW
        if storage and is_whole_range and _optional_fields(tensor) == _ORDINARY:
            file, member, embedded = storage.address
            if dtype.block_bytes and embedded is None and name not in recounts:
                kind = dtype, shape, file
                a, b, c, d = templates.get(kind) or templates.setdefault(
                    kind, _template(tensor, manifest)
                )
                within = "null" if member is None else quoted(member)
                yield f"{a}{quoted(name)}{b}{within}{c}{storage.offset}{d}"
                continue
        yield dumps(tensor_json(tensor, manifest))


def _template(tensor: Tensor, manifest: Manifest) -> list[str]:
    """A tensor's JSON, cut where its name, its member and its offset go."""
    row = tensor_json(tensor, manifest)
    row["name"] = _HOLE
    row["location"] |= {"member": _HOLE, "offset": _HOLE}
    return dumps(row).split(quoted(_HOLE))
