"""The convention of torch's ONNX exporters, which rename, transpose and stack parameters.

The reader works out from the graph what each tensor was. This module acts on that.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptscope.core.steps import StepKind
from ckptscope.core.tensors import Parameter, Tensor
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.roles import is_buffer

if TYPE_CHECKING:
    from ckptscope.model.weights import Weight

_RESERVED_BY_SAFETENSORS = "__metadata__"


class OnnxExport(Convention):
    """A graph, whose tensors are the source model's parameters and the exporter's constants."""

    is_exported = True
    may_lack_weights = True
    unquantized_dtypes = Convention.unquantized_dtypes | {"int32", "bool"}  # indexes and masks

    def parameters_in(self, weight: "Weight", in_torch_layout: bool = True) -> "list[Weight]":
        """Return the torch parameters that the exporter stored in one tensor."""
        graph = weight.stored.graph
        if not (graph and graph.recovered):
            return [weight]
        parameters = []
        for recovered in graph.recovered:
            held = recovered.parameters if in_torch_layout else [Parameter(recovered.name)]
            for name, step in held:
                parameter = weight
                if name != weight.name:
                    parameter = weight.renamed(name, recovered.evidence, recovered.doubt)
                if step and step.kind is StepKind.TRANSPOSE:
                    step = step._replace(detail="to torch's layout")
                parameters.append(parameter.rearranged(step) if step else parameter)
        return parameters

    def may_hold_codes(self, tensor: Tensor) -> bool:
        """Return whether the dtype is narrow enough for quantized integers."""
        return tensor.dtype.bits <= 8

    def may_be_all_zero(self, tensor: Tensor) -> bool:
        """Return whether the graph shows that zeros are what the tensor should hold."""
        graph = tensor.graph
        if graph is None:
            return False
        # A tracer leaves these for an initial state or queries, which then feed a product.
        is_traced = graph.site == "constant" and graph.anonymous and not graph.recovered
        # A constant that no node computes with is only handed out, as a branch's result is.
        is_result = graph.site in ("constant", "subgraph") and not graph.uses
        return is_traced or is_result or graph.is_bias or graph.site == "attribute"

    def may_hold_infinity(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a scalar, such as a clipping bound, or may be a mask."""
        is_statistic = tensor.graph is not None and tensor.graph.is_statistic
        return tensor.elements == 1 or (is_buffer(tensor) and not is_statistic)


def clean_name(name: str) -> str:
    """Return a graph's name as a file of weights has it: `/enc/Conv::w` becomes `enc.Conv.w`."""
    return re.sub(r"[^0-9A-Za-z_-]+", ".", name).strip(".") or "tensor"


def name_in_graph(tensor: Tensor) -> str:
    """Return a tensor's name without the `#2` that distinguishes equal names in a graph."""
    return re.sub(r"#\d+$", "", tensor.name) if tensor.graph else tensor.name


def unique_names(
    names: Sequence[str], is_changed: Sequence[bool], in_order: bool = False
) -> list[str]:
    """Return the names, with `.1` after the second use of one, `.2` after the third, and so on.

    Args:
        names: Those that are wanted, which cleaning or a map may have made equal.
        is_changed: For each, whether it differs from the stored one. A stored name has first claim.
        in_order: Whether the first use has that claim instead.
    """
    positions = list(range(len(names)))
    wanted: set[str] = set()
    if not in_order:
        positions.sort(key=is_changed.__getitem__)
        wanted = set(names)

    unique = list(names)
    taken = {_RESERVED_BY_SAFETENSORS}
    repeats: Counter[str] = Counter()
    for position in positions:
        name = candidate = names[position]
        while candidate in taken or (candidate != name and candidate in wanted):
            repeats[name] += 1
            candidate = f"{name}.{repeats[name]}"
        unique[position] = candidate
        taken.add(candidate)
    return unique


CONVENTION = OnnxExport()
