"""Builds the parts of `--json` output that all commands share."""

from math import isfinite, prod
from typing import Any

from ckptscope.core.manifest import LongArray, Manifest
from ckptscope.core.tensors import Encoding, NodeUse, Tensor

SCHEMA = 1
LONGEST_LIST = 32
ITEMS_SHOWN = 8  # of a longer list

Json = dict[str, Any]


def document(**fields: Any) -> Json:
    """Return a command's JSON document: the schema's version, and then these fields."""
    return {"schema": SCHEMA, **fields}


def checkpoint_json(manifest: Manifest) -> Json:
    """Return what a manifest says of the checkpoint as a whole, without its tensors."""
    totals = manifest.totals._asdict()
    totals["adjustments"] = [adjustment._asdict() for adjustment in manifest.totals.adjustments]
    return {
        "path": manifest.path,
        "format": manifest.format,
        "files": [file._asdict() for file in manifest.files],
        "state_key": manifest.state_key,
        "details": plain(manifest.details, whole=True),
        "totals": totals,
        "metadata": plain(manifest.metadata),
        "findings": [item.to_json() for item in manifest.findings],
    }


def tensor_json(tensor: Tensor, manifest: Manifest) -> Json:
    """Return what a manifest says of one of its tensors."""
    elements = prod(tensor.shape)
    recount = manifest.recounts.get(tensor.name)
    return {
        "name": tensor.name,
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "elements": elements,
        "parameters": recount.parameters if recount else elements,
        "bytes": tensor.bytes,
        "alias_of": tensor.alias_of,
        "location": location_json(tensor),
        "strides": list(tensor.strides) if tensor.strides else None,
        "role": tensor.role,
        "complete": tensor.complete,
        "recovered_name": tensor.recovered_name,
        "name_doubt": tensor.name_doubt,
    }


def ops_json(tensor: Tensor) -> list[Json]:
    """Return the nodes of a graph that take a tensor, each with its attributes."""
    return [_use_json(use) for use in tensor.uses]


def _use_json(use: NodeUse) -> Json:
    attributes: Json = dict(use.attributes)
    for name, value in use.attributes:
        if isinstance(value, tuple):
            attributes[name] = list(value)
    return use._asdict() | {"attributes": plain(attributes, whole=True)}


def location_json(tensor: Tensor) -> Json | None:
    """Return where a tensor's data lies, or None if nothing holds it.

    The offset is null where the data is not a raw range: text, varints, or several parts.
    """
    storage = tensor.storage or next(iter(tensor.storages), None)
    if storage is None or storage.encoding is Encoding.ABSENT:
        return None
    file, member, embedded = storage.address
    is_range = embedded is None and storage.encoding is Encoding.RAW and storage is tensor.storage
    if not is_range:
        return {"file": file, "member": member, "offset": None}
    offset = storage.offset
    if tensor.offset:
        offset += tensor.dtype.bytes_for(tensor.offset)
    return {"file": file, "member": member, "offset": offset}


def plain(value: Any, whole: bool = False) -> Any:
    """Return metadata as strict JSON, which has no NaN or infinity.

    Unless `whole`, a long list becomes its type, its length and its first items.
    """
    if isinstance(value, LongArray):
        return {"type": value.type, "length": value.length, "first": plain(value.first)}
    if isinstance(value, dict):
        return {key: plain(item, whole) for key, item in value.items()}
    if isinstance(value, list):
        if whole or len(value) <= LONGEST_LIST:
            return [plain(item, whole) for item in value]
        return plain(LongArray(type(value[0]).__name__, len(value), value[:ITEMS_SHOWN]))
    if isinstance(value, float) and not isfinite(value):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")
    return value
