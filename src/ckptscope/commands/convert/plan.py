"""Each tensor of the output, settled before anything is written."""

from collections.abc import Callable, Container
from math import prod
from typing import NamedTuple

from ckptscope.commands.convert.casting import fitted
from ckptscope.commands.convert.naming import Named
from ckptscope.model.dtypes import DType, Kind
from ckptscope.model.errors import UndecodableError
from ckptscope.model.layout import Shape
from ckptscope.model.tensors import Sparse
from ckptscope.userfiles.convert_presets import Rules
from ckptscope.values.decode import open_values
from ckptscope.values.lazy import Values


class Entry(NamedTuple):
    name: str
    source: str  # the stored name
    dtype: DType
    shape: Shape
    changes: dict[
        str, str
    ]  # by kind: renamed, transposed, rearranged, dequantized, densified, cast

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(prod(self.shape))


class Planned(NamedTuple):
    entry: Entry
    open: Callable[[], Values]


def plan(named: Named, rules: Rules, storable: Container[str]) -> Planned:
    tensor, checkpoint = named.tensor, named.input.checkpoint

    def decoded() -> Values:
        return open_values(tensor, checkpoint.store).rearranged(named.rearrangement)

    def output() -> Values:
        return fitted(decoded(), f"{checkpoint.manifest.path}: {tensor.name}", rules, storable)

    try:
        before = decoded()
    except UndecodableError as error:
        message = f"{checkpoint.manifest.path}: {tensor.name} can't be converted: {error.message}"
        raise UndecodableError(message, error.hint or "leave it out with --exclude") from None
    after = fitted(before, tensor.name, rules, storable)

    changes = {"renamed": named.evidence} if named.evidence else {}
    if named.rearrangement:
        label = named.rearrangement.label
        changes |= (
            {"transposed": "to torch's layout"} if label == "transpose" else {"rearranged": label}
        )
    if tensor.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
        changes["dequantized"] = f"from {tensor.dtype}"
    if isinstance(tensor.assembly, Sparse):
        changes["densified"] = "from a sparse layout"
    if after.dtype != before.dtype:
        changes["cast"] = f"{before.dtype} to {after.dtype}" + " pairs" * (
            after.size != before.size
        )
    graph = named.input.graph
    source = f"{graph}: {tensor.name}" if graph else tensor.name
    return Planned(Entry(named.name, source, after.dtype, after.shape, changes), output)
