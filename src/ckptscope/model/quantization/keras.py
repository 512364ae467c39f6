"""Decodes Keras's int8 and int4 weights. A kernel is (in, out), and int4 packs its last axis."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.decoding import (
    ceil_div,
    expect_shape,
    refusing,
    scaled_by_index,
    wrong_shape,
)
from ckptscope.model.quantization.records import Quantization, Quantized, present

_SIGNED_NIBBLES = derive.constant(*range(8), *range(-8, 0))


def find_weights(tensors: Sequence[Tensor], modes: Collection[str]) -> Quantization:
    """Return the layers' quantized weights. `modes` are those that the config names, if any."""
    by_name = {tensor.name: tensor for tensor in tensors}
    weights = [
        _quantized(codes, by_name, modes)
        for codes in tensors
        if codes.dtype == "int8" and f"{codes.name}_scale" in by_name
    ]
    state = frozenset(tensor.name for tensor in tensors if tensor.role is Role.QUANTIZATION)
    return Quantization(weights, state)


def _quantized(codes: Tensor, tensors: Mapping[str, Tensor], modes: Collection[str]) -> Quantized:
    layer, _, variable = codes.name.rpartition("/")
    scale = tensors[f"{codes.name}_scale"]
    zero_point = tensors.get(f"{layer}/zero_point") or tensors.get(f"{codes.name}_zero")
    groups = tensors.get(f"{layer}/g_idx")
    weight = Quantized(
        name=codes.name,
        scheme="int8 or int4",
        bits=None,
        grouping="per channel",
        packed=codes,
        companions=present(scale, zero_point, groups),
        scales=(scale,),
        parameters=None,
        decoder=refusing("a Keras weight whose bits neither its shapes nor a config show"),
    )
    is_kernel = variable == "kernel"
    is_matrix = len(codes.shape) == 2
    if is_matrix and zero_point and groups:
        columns = scale.shape[-1] if is_kernel and scale.shape else groups.elements
        decoder = partial(_decode_groups, codes, columns, scale, zero_point, groups, is_kernel)
        return _as_int4(weight, columns)._replace(grouping="in groups", decoder=decoder)
    if is_matrix and is_kernel and scale.elements > codes.shape[1] and len(scale.shape) == 1:
        decoder = partial(_decode_pairs, codes, scale)
        return _as_int4(weight, scale.elements)._replace(decoder=decoder)
    if set(modes) != {"int8"}:  # some releases packed int4 where no shape shows it
        return weight

    weight = weight._replace(scheme="int8", bits=8, parameters=codes.elements)
    if not is_matrix or len(scale.shape) != 1:
        return weight._replace(decoder=refusing("the int8 kernel of an EinsumDense"))
    return weight._replace(decoder=partial(_divided, codes, scale, axis=int(is_kernel)))


def _as_int4(weight: Quantized, columns: int) -> Quantized:
    return weight._replace(scheme="int4", bits=4, parameters=weight.packed.shape[0] * columns)


def _divided(codes: Tensor, scale: Tensor, axis: int) -> Tensor:
    scale = expect_shape(scale, (codes.shape[axis],))
    return derive.along(codes, Operation.DIVIDE, scale, axis)


def _decode_pairs(packed: Tensor, scale: Tensor) -> Tensor:
    return _divided(_unpacked(packed, scale.elements), scale, axis=1)


def _decode_groups(
    packed: Tensor, columns: int, scale: Tensor, zero_point: Tensor, groups: Tensor, is_kernel: bool
) -> Tensor:
    """Decode int4 with a scale for each group of a kernel's rows, or of an embedding's columns."""
    codes = _unpacked(packed, columns)
    if len(scale.shape) != 2 or zero_point.shape != scale.shape:
        raise wrong_shape(scale, "a matrix like its zero points")
    if not is_kernel:
        return scaled_by_index(codes, scale, groups, None, zero_point)
    codes, scale, zero_point = map(derive.transposed, (codes, scale, zero_point))
    return derive.transposed(scaled_by_index(codes, scale, groups, None, zero_point))


def _unpacked(packed: Tensor, columns: int) -> Tensor:
    expect_shape(packed, (packed.shape[0], ceil_div(columns, 2)))
    return derive.unpacked(packed, 4, columns, _SIGNED_NIBBLES)
