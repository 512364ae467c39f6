"""Finds a checkpoint's quantized weights, by asking each scheme about the names that it marks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptscope.model.dtypes import Kind
from ckptscope.model.tensors import Role, Tensor
from ckptscope.semantics.quantization import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp4,
    gptq,
    mlx,
    onnx,
    scaled,
    undecoded,
)
from ckptscope.semantics.quantization.records import (
    NO_QUANTIZATION,
    Quantization,
    Quantized,
    ReadScalars,
)
from ckptscope.semantics.quantization.weight import Recogniser, Surroundings, table_in

# The end of a name, and the scheme to ask. Of two that claim one tensor, the earlier has it.
_RECOGNISERS: list[tuple[str, Recogniser]] = [
    *undecoded.LAYOUT_MARKS,
    *(
        item
        for scheme in (awq, gptq, bitsandbytes, compressed_tensors, fp4, mlx)
        for item in scheme.MARKS.items()
    ),
    *undecoded.SCALE_MARKS.items(),
    *scaled.MARKS.items(),
]
_MARKS = tuple({mark for mark, _ in _RECOGNISERS} | {"zero_point"})
# Scales of activations and of the attention cache, and ComfyUI's marker.
_OTHER_STATE = re.compile(r"(.*\.)?([kvq]_(scale|zero_point)|kv_scale|prob_scale|scaled_fp8)")


def find_quantization(
    tensors: Sequence[Tensor], config: Mapping[str, Any], read: ReadScalars
) -> Quantization:
    in_graph = bool(tensors and tensors[0].graph)
    marked = [] if in_graph else [tensor for tensor in tensors if tensor.name.endswith(_MARKS)]
    around = Surroundings({}, config, read)
    if not (marked or in_graph or around.stated or "quantization" in config):
        return NO_QUANTIZATION
    around = around._replace(tensors={tensor.name: tensor for tensor in tensors})
    found: dict[str, Quantized] = {}
    for weight in _in_graph(around) if in_graph else _marked(marked, around):
        found.setdefault(weight.packed.name, weight)
    state = {part.name for weight in found.values() for part in weight.companions}
    unclaimed = (t for t in tensors if t.name not in found and t.name not in state)
    for weight in (
        () if in_graph else list(_parted_from_scales(unclaimed, list(found.values()), around))
    ):
        found[weight.packed.name] = weight
        state.update(part.name for part in weight.companions)
    state.update(_activation_state(marked, around))
    if found:
        state.update(
            t.name for t in tensors if t.role is Role.QUANTIZATION or _OTHER_STATE.fullmatch(t.name)
        )
    return Quantization(list(found.values()), frozenset(state))


def _in_graph(around: Surroundings) -> Iterator[Quantized]:
    narrow = (
        t
        for t in around.tensors.values()
        if t.dtype.bits <= 8 or t.dtype.kind in (Kind.INT, Kind.UINT)
    )
    return filter(
        None, (onnx.recognise(t, around) for t in narrow if t.role is not Role.QUANTIZATION)
    )


def _marked(marked: Sequence[Tensor], around: Surroundings) -> Iterator[Quantized]:
    for mark, recognise in _RECOGNISERS:
        for tensor in marked:
            if tensor.name.endswith(mark) and (
                weight := recognise(tensor.name.removesuffix(mark), tensor, around)
            ):
                yield weight


def _parted_from_scales(
    unclaimed: Iterable[Tensor], found: Sequence[Quantized], around: Surroundings
) -> Iterator[Quantized]:
    """Narrow matrices that nothing marks, in a model whose config or other weights promise scales.

    A plain cast to FP8 has no scales at all, and ComfyUI takes a missing one for 1.
    """
    promised = {weight.packed.dtype for weight in found if weight.name == weight.packed.name}
    is_comfy = any(name.endswith("scaled_fp8") for name in around.tensors)
    is_stated = bool(around.stated or table_in(around.config, "quantization"))
    for tensor in unclaimed:
        is_matrix = len(tensor.shape) > 1 and tensor.name.endswith(("weight", "_proj"))
        if not is_matrix or not (is_stated or tensor.dtype in promised) or is_comfy:
            continue
        if scaled.has_eight_bits(tensor):
            yield scaled.without_scale(tensor, around)
        elif tensor.dtype in ("uint8", "uint32", "int32"):
            stem = tensor.name.removesuffix("weight")
            is_bitsandbytes = tensor.shape[1:] == (1,)
            known = (
                bitsandbytes.recognise_four_bits(tensor.name, tensor, around)
                if is_bitsandbytes
                else mlx.recognise(stem, tensor, around)
            )
            yield known or undecoded.undecoded(
                tensor.name, around.method or "an unknown scheme", None, tensor
            )


def _activation_state(marked: Sequence[Tensor], around: Surroundings) -> Iterator[str]:
    """torch's own quantized modules keep their output's `scale` and `zero_point`."""
    for tensor in marked:
        scale = tensor.name.removesuffix("zero_point") + "scale"
        if (
            tensor.name.endswith("zero_point")
            and tensor.dtype.kind is Kind.INT
            and scale in around.tensors
        ):
            yield from (tensor.name, scale)
