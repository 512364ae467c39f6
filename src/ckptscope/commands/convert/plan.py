"""Each tensor of the output, settled before anything is written."""

from collections.abc import Container
from math import prod
from typing import NamedTuple

from ckptscope.commands.convert.outgoing import Change, Outgoing
from ckptscope.core.dtypes import DTYPES, DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.userfiles.convert_presets import ConvertPreset, float_dtype
from ckptscope.values.decode import open_values
from ckptscope.values.store import Store

# What holds each kind exactly, where the output's format lacks a dtype.
_WIDER = {Kind.FLOAT: "float32", Kind.INT: "int8", Kind.UINT: "uint8", Kind.COMPLEX: "complex64"}


class Entry(NamedTuple):
    name: str
    source: str  # the stored name
    dtype: DType
    shape: Shape
    changes: dict[Change, str]

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(prod(self.shape))


class Planned(NamedTuple):
    entry: Entry
    values: Tensor
    origin: str  # for messages


def plan(item: Outgoing, rules: ConvertPreset, storable: Container[str], store: Store) -> Planned:
    tensor, storages = item.values, item.stored.storages
    origin = f"{storages[0].address.file}: {item.stored.name}" if storages else item.stored.name
    try:
        before = open_values(tensor, store).dtype
    except UndecodableError as error:
        message = f"{origin} can't be converted: {error.message}"
        raise UndecodableError(message, error.hint or "leave it out with --exclude") from None
    if before == "complex128" and before not in storable:
        tensor, dtype = derive.real_pairs(tensor), DTYPES["float64"]
        item = item.changed(Change.CAST, "complex128 to float64 pairs")
    else:
        dtype = _output_dtype(before, item, rules, storable)
        before = item.dtype or before
        item = item if dtype == before else item.changed(Change.CAST, f"{before} to {dtype}")
    shape = tensor.value_shape or ((1,) if rules.scalars_as_vectors else ())
    source = f"{item.graph}: {item.stored.name}" if item.graph else item.stored.name
    changes = {change: item.changes[change] for change in Change if change in item.changes}
    return Planned(Entry(item.name, source, dtype, shape, changes), tensor, origin)


def wanted_dtype(computed: DType, item: Outgoing, rules: ConvertPreset) -> DType:
    """Return the dtype that values of the `computed` one should be written as."""
    dtype = item.dtype or computed
    dtype = DTYPES.get(rules.dtypes.get(dtype, ""), dtype)
    if rules.dtype and dtype.kind is Kind.FLOAT and not item.is_quantization:
        return float_dtype(rules.dtype)
    return dtype


def _output_dtype(
    stored: DType, item: Outgoing, rules: ConvertPreset, storable: Container[str]
) -> DType:
    dtype = wanted_dtype(stored, item, rules)
    is_storable = dtype in storable and not prod(item.values.value_shape) % dtype.block_elements
    return dtype if is_storable else DTYPES[_WIDER[dtype.kind]]
