"""Decodes a TFLite model's integer weights: (codes − zero point) × scale."""

from collections.abc import Mapping, Sequence
from functools import partial

from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import QuantizedInput, Tensor
from ckptscope.model.quantization.decoding import block_text, refusing, scaled
from ckptscope.model.quantization.records import Quantization, Quantized, present


def find_weights(tensors: Sequence[Tensor]) -> Quantization:
    """Return the weights that the model says are quantized."""
    by_name = {tensor.name: tensor for tensor in tensors}
    weights = [
        _quantized(tensor, tensor.graph.quantization, by_name)
        for tensor in tensors
        if tensor.graph and tensor.graph.quantization
    ]
    state = frozenset(part.name for weight in weights for part in weight.companions)
    return Quantization(weights, state)


def _quantized(codes: Tensor, stated: QuantizedInput, tensors: Mapping[str, Tensor]) -> Quantized:
    scale = tensors.get(stated.scale or "")
    zero_point = tensors.get(stated.zero_point or "")
    weight = Quantized(
        name=codes.name,
        scheme=codes.dtype.name,
        bits=int(codes.dtype.bits),
        grouping=None,
        packed=codes,
        companions=present(scale, zero_point),
        scales=present(scale),
        parameters=codes.elements,
        decoder=refusing("TFLite's quantization by blocks, or by several axes"),
    )
    if scale is None:
        return weight
    block = _block(codes.shape, scale, dict(stated.attributes)["axis"])
    decoder = partial(_decode, codes, scale, block, zero_point)
    return weight._replace(grouping=block_text(block, codes.shape), decoder=decoder)


def _block(shape: Shape, scale: Tensor, axis: object) -> Shape:
    """Return the part of a tensor that each scale is for."""
    if scale.elements == 1:
        return shape
    if len(shape) == 1:  # older converters gave a bias its filter's axis
        return (1,)
    return tuple(1 if own == axis else size for own, size in enumerate(shape))


def _decode(codes: Tensor, scale: Tensor, block: Shape, zero_point: Tensor | None) -> Tensor:
    return scaled(codes, scale, block, zero_point or 0)._replace(graph=codes.graph)
