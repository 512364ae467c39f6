"""Quantized weights: how many are packed into a tensor, and which tensors only describe them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptscope.model.dtypes import Kind
from ckptscope.model.tensors import Tensor

ReadScalars = Callable[[Tensor], list[float] | None]


class Packed(NamedTuple):
    scheme: str
    name: str
    parameters: int | None  # None where the bits per weight can't be told
    companions: tuple[str, ...]


class Evidence(NamedTuple):
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    read: ReadScalars

    def stated(self, *path: str) -> Any:
        value: Any = self.config
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def packed_weights(
    tensors: Sequence[Tensor], config: Mapping[str, Any], read: ReadScalars
) -> Iterator[Packed]:
    marked = [tensor for tensor in tensors if tensor.name.endswith(_MARKS)]
    evidence = Evidence({tensor.name: tensor for tensor in tensors} if marked else {}, config, read)
    for tensor in marked:
        mark = next(mark for mark in _MARKS if tensor.name.endswith(mark))
        if packed := _SCHEMES[mark](tensor.name.removesuffix(mark), tensor, evidence):
            yield packed._replace(companions=tuple(filter(evidence.tensors.get, packed.companions)))


def _named(stem: str, suffixes: str) -> tuple[str, ...]:
    return tuple(stem + suffix for suffix in suffixes.split())


def _unpacked(tensor: Tensor, bits: object) -> int | None:
    return 8 * tensor.bytes // bits if type(bits) is int and 1 <= bits <= 8 else None


def _gptq_or_awq(stem: str, weight: Tensor, evidence: Evidence) -> Packed | None:
    if len(weight.shape) != 2 or weight.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    scales, zeros, groups = (
        evidence.tensors.get(name) for name in _named(stem, "scales qzeros g_idx")
    )
    bits = evidence.stated("quantization_config", "bits")
    is_awq = scales is not None and scales.shape[-1:] != weight.shape[-1:]
    parameters: int | None
    if groups and groups.elements and not is_awq:
        parameters = groups.elements * weight.shape[1]
    elif scales and len(scales.shape) == 2 and is_awq and weight.shape[0] != scales.shape[0]:
        parameters = weight.shape[0] * scales.shape[1]
    else:
        if scales and zeros and scales.elements:  # a zero point is as wide as a weight
            bits = 8 * zeros.bytes // scales.elements
        parameters = _unpacked(weight, bits)
    companions = _named(stem, "scales qzeros g_idx")
    return Packed("AWQ" if is_awq else "GPTQ", weight.name, parameters, companions)


def _bitsandbytes(stem: str, absmax: Tensor, evidence: Evidence) -> Packed | None:
    weight = evidence.tensors.get(stem)
    companions = _named(
        stem,
        ".absmax .quant_map .nested_absmax .nested_quant_map"
        " .quant_state.bitsandbytes__nf4 .quant_state.bitsandbytes__fp4",
    )
    if weight is None:
        return None
    parameters = 2 * weight.bytes
    for state in filter(None, map(evidence.tensors.get, companions[-2:])):
        # An odd count is padded, and only the state's JSON knows.
        if absmax.elements * 64 != parameters and state.dtype == "uint8":
            text = bytes(map(int, evidence.read(state) or ()))
            if shape := re.search(rb'"shape": ?\[([\d, ]{1,60})\]', text):
                parameters = min(parameters, prod(map(int, re.findall(rb"\d+", shape[1]))))
    return Packed("bitsandbytes 4-bit", stem, parameters, companions)


def _mxfp4(stem: str, blocks: Tensor, evidence: Evidence) -> Packed | None:
    if blocks.dtype != "uint8" or blocks.shape[-1:] != (16,) or stem[-1:] not in ("_", "."):
        return None
    return Packed("MXFP4", blocks.name, 2 * blocks.elements, (stem + "scales",))


def _compressed_tensors(stem: str, weight: Tensor, evidence: Evidence) -> Packed:
    bits = evidence.stated("quantization_config", "config_groups", "group_0", "weights", "num_bits")
    parameters = _unpacked(weight, 4 if weight.dtype == "uint8" else bits)
    stated = evidence.tensors.get(stem + "weight_shape")
    if stated and stated.dtype.kind is Kind.INT and (shape := evidence.read(stated)):
        count = int(prod(shape[:8]))
        parameters = count if weight.elements <= count <= 8 * weight.bytes else parameters
    return Packed("compressed-tensors", weight.name, parameters, _named(stem, _WEIGHT_COMPANIONS))


def _mlx(stem: str, scales: Tensor, evidence: Evidence) -> Packed | None:
    weight = evidence.tensors.get(stem + "weight")
    if weight is None or weight.dtype != "uint32":
        return None
    # A layer may have bits of its own in the config.
    tables = [("quantization", stem.removesuffix(".")), ("quantization",), ("quantization_config",)]
    bits = next(filter(None, (evidence.stated(*table, "bits") for table in tables)), None)
    return Packed("MLX", weight.name, _unpacked(weight, bits), _named(stem, "scales biases"))


def _scaled(stem: str, scale: Tensor, evidence: Evidence) -> Packed | None:
    """Eight-bit weights keep their shape, and only gain scales."""
    weight = evidence.tensors.get(stem + "weight")
    if weight is None or weight.dtype.bits > 8:
        return None
    in_pairs = weight.dtype == "uint8" and stem + "weight_scale_2" in evidence.tensors
    parameters = weight.elements * (2 if in_pairs else 1)
    return Packed("NVFP4", weight.name, parameters, _named(stem, _WEIGHT_COMPANIONS))


def _torch_quantized(stem: str, zero_point: Tensor, evidence: Evidence) -> Packed | None:
    if stem + "scale" not in evidence.tensors or zero_point.dtype.kind is not Kind.INT:
        return None
    return Packed("torch", "", 0, _named(stem, "scale zero_point"))


_WEIGHT_COMPANIONS = (
    "weight_scale weight_scale_inv weight_scale_2 weight_shape weight_global_scale weight_g_idx"
    " weight_zero_point input_scale input_global_scale input_zero_point scale_weight scale_input"
    " SCB weight_format"
)
# By the end of a name that gives the scheme away.
_SCHEMES: dict[str, Callable[[str, Tensor, Evidence], Packed | None]] = {
    "qweight": _gptq_or_awq,
    ".absmax": _bitsandbytes,
    "blocks": _mxfp4,
    "weight_packed": _compressed_tensors,
    "scales": _mlx,
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale_weight", "SCB"), _scaled),
    "zero_point": _torch_quantized,
}
_MARKS = tuple(_SCHEMES)
