"""The `.pt2` archive of `torch.export`."""

from typing import Any

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import malformed
from ckptscope.core.shapes import span
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.jsontext import json_object
from ckptscope.formats.pytorch.archive import Archive, read_saved
from ckptscope.formats.pytorch.records import STRUCTURE_ERRORS
from ckptscope.formats.pytorch.storages import TypedStorage, checked_view

_DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16",
    28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_TABLES = ("_weights_config.json", "_constants_config.json")


def read_exported(archive: Archive) -> None:
    archive.contents.details["container"] = "pt2"
    tables = [name for name in archive.members if name.endswith(_TABLES)]
    for name in tables:
        source = archive.open(name)
        table = json_object(source.read_all(), source).get("config")
        if not isinstance(table, dict):
            raise malformed(source, "it has no table of tensors")
        for tensor_name, entry in table.items():
            try:
                _read_entry(archive, name.rpartition("/")[0], tensor_name, entry)
            except STRUCTURE_ERRORS:
                archive.contents.flag("malformed", "an impossible table entry", tensor_name)
    if not tables:  # before torch 2.9, the weights were a whole `torch.save` file
        for name in archive.members:
            if name == "serialized_state_dict.pt" or name.startswith("data/weights/"):
                _read_inner(archive, name, "")
    archive.contents.report(
        "not-checked",
        f"{archive.source} holds a program and sample inputs, which were not examined",
    )


def _read_entry(archive: Archive, folder: str, name: str, entry: Any) -> None:
    member = f"{folder}/{entry['path_name']}"
    if entry["use_pickle"]:
        if entry["tensor_meta"]:
            _read_inner(archive, member, name)
        return
    meta = entry["tensor_meta"]
    dtype = DTYPES[_DTYPE_NAMES[meta["dtype"]]]
    shape, strides = (tuple(item["as_int"] for item in meta[key]) for key in ("sizes", "strides"))
    offset = meta["storage_offset"]["as_int"]
    if not all(type(number) is int for number in (*shape, *strides, offset)):
        raise ValueError
    role = Role.WEIGHT if entry["is_param"] else Role.BUFFER
    if meta.get("device", {}).get("type") == "meta":
        archive.contents.add(Tensor(name, dtype, checked_shape(shape, archive.source), role=role))
        return
    stored = archive.members[member].size if member in archive.members else 0
    size = max(stored, dtype.bytes_for(offset + span(shape, strides)))
    tensor = checked_view(
        name, TypedStorage(archive.storage(member, size), dtype), offset, shape, strides
    )
    archive.contents.add(tensor._replace(role=role))


def _read_inner(archive: Archive, member: str, prefix: str) -> None:
    inner = Archive(archive.open(member), archive.unpickling)
    if "data.pkl" not in inner.members:
        raise malformed(inner.source, "it holds no pickle")
    read_saved(inner, prefix)
    inner.report_damage()
