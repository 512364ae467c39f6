"""The JSON forms that all commands share."""

from math import isfinite, prod
from typing import Any

from ckptscope.core.manifest import LongArray, Manifest
from ckptscope.core.tensors import Encoding, Tensor

SCHEMA = 1
LONGEST_LIST = 32

Json = dict[str, Any]


def document(**fields: Any) -> Json:
    return {"schema": SCHEMA, **fields}


def checkpoint_json(manifest: Manifest) -> Json:
    totals = manifest.totals
    return {
        "path": manifest.path,
        "format": manifest.format,
        "files": [file._asdict() for file in manifest.files],
        "state_key": manifest.state_key,
        "details": plain(manifest.details, whole=True),
        "totals": totals._asdict()
        | {"adjustments": [step._asdict() for step in totals.adjustments]},
        "metadata": plain(manifest.metadata),
        "findings": [item.to_json() for item in manifest.findings],
    }


def tensor_json(tensor: Tensor, manifest: Manifest) -> Json:
    elements, recount = prod(tensor.shape), manifest.recounts.get(tensor.name)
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
    return [
        use._asdict()
        | {
            "attributes": plain(
                {
                    name: list(value) if isinstance(value, tuple) else value
                    for name, value in use.attributes
                },
                whole=True,
            )
        }
        for use in tensor.uses
    ]


def location_json(tensor: Tensor) -> Json | None:
    """The offset is null where the data is no raw range: text, varints, or several parts."""
    storage = tensor.storage or next(iter(tensor.storages), None)
    if storage is None or storage.encoding is Encoding.ABSENT:
        return None
    file, member, embedded = storage.address
    is_range = embedded is None and storage.encoding is Encoding.RAW and storage is tensor.storage
    offset = storage.offset + (tensor.offset and tensor.dtype.bytes_for(tensor.offset))
    return {"file": file, "member": member, "offset": offset if is_range else None}


def plain(value: Any, whole: bool = False) -> Any:
    """Metadata as strict JSON. Unless `whole`, a long list is its type, length and first items."""
    if isinstance(value, LongArray):
        return {"type": value.type, "length": value.length, "first": plain(value.first)}
    if isinstance(value, dict):
        return {key: plain(item, whole) for key, item in value.items()}
    if isinstance(value, list):
        if whole or len(value) <= LONGEST_LIST:
            return [plain(item, whole) for item in value]
        return plain(LongArray(type(value[0]).__name__, len(value), value[:8]))
    if isinstance(value, float) and not isfinite(value):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(str(value), "NaN")
    return value
