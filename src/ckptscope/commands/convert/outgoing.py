"""A tensor on its way to the output, and what has been done to it."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Sparse, Tensor, Wrapped
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.model.conventions.onnx import name_in_graph
from ckptscope.model.quantization.floats import always_decoded, dequantized


class Change(StrEnum):
    RENAMED = "renamed"
    TRANSPOSED = "transposed"
    REARRANGED = "rearranged"
    DEQUANTIZED = "dequantized"
    DENSIFIED = "densified"
    CAST = "cast"
    MERGED = "merged"
    FOLDED = "folded"


class Outgoing(NamedTuple):
    name: str
    values: Tensor
    stored: Tensor  # what it comes from; the first, where there are several
    graph: str = ""  # the prefix, where several graphs merge
    changes: Mapping[Change, str] = {}  # each with its detail or evidence
    is_quantization: bool = False  # a quantized weight or its state, which no cast may touch
    dtype: DType | None = None  # that computed values go back to
    is_mapped: bool = False  # a map's rule with steps has named it already

    def changed(self, change: Change, detail: str, values: Tensor | None = None) -> "Outgoing":
        return self._replace(values=values or self.values, changes={**self.changes, change: detail})

    def renamed(self, name: str, evidence: str) -> "Outgoing":
        return (
            self.changed(Change.RENAMED, evidence)._replace(name=name)
            if evidence
            else self._replace(name=name)
        )


class LeftOut(NamedTuple):
    name: str
    reason: str
    is_weight: bool  # and left out unasked


def outgoing_of(checkpoint: Checkpoint, graph: str, dequantize: bool) -> Iterator[Outgoing]:
    """The selected tensors. With `dequantize`, the checkpoint must have been opened so."""
    prefix, quantization = checkpoint.prefix, checkpoint.model.quantization
    if dequantize and quantization.unknown:
        raise UndecodableError(
            f"{checkpoint.manifest.path} can't be dequantized: ckptscope can't decode "
            f"{quantization.unknown}",
            "dequantize it with its own library, or convert it without --dequantize",
        )
    tensors: Sequence[Tensor] = checkpoint.manifest.tensors
    if not dequantize and always_decoded(quantization):
        tensors, dequantize = dequantized(tensors, prefix, quantization), True
    weights = {
        weight.name if dequantize else weight.packed.name: weight for weight in quantization.weights
    }
    for whole in tensors:
        weight = weights.get(prefix + whole.name)
        is_subclass = isinstance(whole.assembly, Wrapped)
        if is_subclass and dequantize:
            whole = derive.unknowable(
                whole, "it is a tensor subclass, which only its own library can decode"
            )
        is_kept = (
            is_subclass
            or prefix + whole.name in quantization.state
            or bool(weight and not dequantize)
        )
        for tensor in whole.unwrapped():
            item = Outgoing(name_in_graph(tensor), tensor, tensor, graph, is_quantization=is_kept)
            if weight and dequantize:
                item = item.changed(Change.DEQUANTIZED, f"from {weight.label}")
            elif tensor.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
                item = item.changed(Change.DEQUANTIZED, f"from {tensor.dtype}")
            elif isinstance(tensor.assembly, Sparse):
                item = item.changed(Change.DENSIFIED, "from a sparse layout")
            yield item


def stored_float(tensor: Tensor) -> DType | None:
    """A merged or folded weight is computed in float32, and goes back to the type that it had."""
    return tensor.dtype if tensor.dtype.kind is Kind.FLOAT else None
