"""Reads the `.pt2` archive of `torch.export`."""

from collections import defaultdict
from functools import cache, partial
from typing import Any

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import malformed
from ckptscope.core.shapes import Shape, span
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
_PROGRAMS = ("models/model.json", "serialized_exported_program.json")  # the second is the older


def read_exported(archive: Archive) -> None:
    """List an exported program's weights and constants."""
    archive.contents.details["container"] = "pt2"
    tables = [member for member in archive.members if member.endswith(_TABLES)]
    for member in tables:
        _read_table(archive, member)
    if not tables:  # before torch 2.9, the weights were a whole `torch.save` file
        for member in archive.members:
            if member == "serialized_state_dict.pt" or member.startswith("data/weights/"):
                _read_inner(archive, member, "")
    archive.contents.read_epsilons = cache(partial(_read_epsilons, archive))
    message = f"{archive.source} holds a program and sample inputs, which were not examined"
    archive.contents.report("not-checked", message)


def _read_table(archive: Archive, member: str) -> None:
    """List the tensors of a JSON table, whose data lies in the members beside it."""
    source = archive.open(member)
    table = json_object(source.read_all(), source).get("config")
    if not isinstance(table, dict):
        raise malformed(source, "it has no table of tensors")
    folder = member.rpartition("/")[0]
    for name, entry in table.items():
        try:
            _read_entry(archive, folder, name, entry)
        except STRUCTURE_ERRORS:
            archive.contents.flag("malformed", "an impossible table entry", name)


def _read_entry(archive: Archive, folder: str, name: str, entry: Any) -> None:
    member = f"{folder}/{entry['path_name']}"
    meta = entry["tensor_meta"]
    if not entry["use_pickle"]:
        role = Role.WEIGHT if entry["is_param"] else Role.BUFFER
        tensor = _make_tensor(archive, member, name, meta)
        archive.contents.add(tensor._replace(role=role))
    elif meta:
        _read_inner(archive, member, name)


def _make_tensor(archive: Archive, member: str, name: str, meta: Any) -> Tensor:
    dtype = DTYPES[_DTYPE_NAMES[meta["dtype"]]]
    shape = _integers(meta["sizes"])
    strides = _integers(meta["strides"])
    offset = _integer(meta["storage_offset"])
    if meta.get("device", {}).get("type") == "meta":
        return Tensor(name, dtype, checked_shape(shape, archive.source))
    size = dtype.bytes_for(offset + span(shape, strides))
    if member in archive.members:  # which holds more where the tensor is a slice
        size = max(size, archive.members[member].size)
    base = TypedStorage(archive.storage(member, size), dtype)
    return checked_view(name, base, offset, shape, strides)


def _integers(symbols: Any) -> Shape:
    return tuple(map(_integer, symbols))


def _integer(symbol: Any) -> int:
    """Return the value of a symbolic integer, which must be a plain one."""
    number = symbol["as_int"]
    if type(number) is not int:
        raise ValueError
    return number


def _read_inner(archive: Archive, member: str, prefix: str) -> None:
    """List a member that is itself a `torch.save` archive."""
    inner = Archive(archive.open(member), archive.unpickling)
    if "data.pkl" not in inner.members:
        raise malformed(inner.source, "it holds no pickle")
    read_saved(inner, prefix)
    inner.report_damage()


def _read_epsilons(archive: Archive) -> dict[str, float]:
    """Return the epsilon that the program adds to each running variance, where it has just one."""
    for member in _PROGRAMS:
        if member not in archive.members:
            continue
        source = archive.open(member)
        program = json_object(source.read_all(), source)
        try:
            return _epsilons_in(program["graph_module"])
        except STRUCTURE_ERRORS:
            raise malformed(source, "its graph is not one that torch.export writes") from None
    return {}


def _epsilons_in(module: Any) -> dict[str, float]:
    buffers = [spec["buffer"] for spec in module["signature"]["input_specs"] if "buffer" in spec]
    names = {buffer["arg"]["name"]: buffer["buffer_name"] for buffer in buffers}

    stated: dict[str, set[float]] = defaultdict(set)
    for node in module["graph"]["nodes"]:
        arguments = {argument["name"]: argument["arg"] for argument in node["inputs"]}
        variance = arguments.get("running_var", {}).get("as_tensor", {}).get("name")
        epsilon = arguments.get("eps", {}).get("as_float")
        if variance in names and epsilon is not None:
            stated[names[variance]].add(float(epsilon))
    return {name: epsilons.pop() for name, epsilons in stated.items() if len(epsilons) == 1}
