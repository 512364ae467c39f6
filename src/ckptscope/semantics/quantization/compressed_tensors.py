"""compressed-tensors' integers, packed along each row of `weight_packed`."""

from collections.abc import Mapping
from math import prod
from operator import itemgetter
from typing import Any

from ckptscope.model.dtypes import Kind
from ckptscope.model.errors import UndecodableError
from ckptscope.model.layout import Shape, permutation
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.semantics import derive
from ckptscope.semantics.embeddings import is_embedding
from ckptscope.semantics.patterns import pattern_matches
from ckptscope.semantics.quantization.records import Quantized
from ckptscope.semantics.quantization.weight import (
    MissingScaleError,
    Recogniser,
    Surroundings,
    along_rows,
    expect_shape,
    grouping_of,
    positive,
    refusing,
    required,
    scaled,
    scaled_by_index,
    table_in,
)

PARTS = (
    "weight_scale weight_zero_point weight_shape weight_g_idx weight_global_scale input_scale "
    "input_zero_point input_global_scale"
)


def recognise(stem: str, packed: Tensor, around: Surroundings) -> Quantized | None:
    if packed.dtype != "int32" or len(packed.shape) < 2:
        return None
    parts, stated = around.find(stem, PARTS), stated_weights(stem, around)
    scale, stated_size = parts.get("weight_scale"), positive(stated.get("group_size"))
    bits = positive(stated.get("num_bits"))
    if (
        bits
        and scale
        and stated_size
        and scale.shape
        and bits * stated_size * scale.shape[-1] == 32 * packed.shape[-1]
    ):
        shape: Shape | None = (*packed.shape[:-1], stated_size * scale.shape[-1])  # saves a read
    else:
        shape = _stored_shape(packed, parts, around)
    if shape and not bits and 32 * packed.shape[-1] in (4 * shape[-1], 8 * shape[-1]):
        bits = 32 * packed.shape[-1] // shape[-1]
    groups = scale.shape[-1] if scale and len(scale.shape) > 1 else 1
    group_size = stated_size or (shape and groups and -(-shape[-1] // groups))

    def decoder() -> Tensor:
        scale = required(parts, "weight_scale")
        if shape is None:
            raise MissingScaleError("it has no weight_shape that fits it")
        if bits is None or bits > 8 or not group_size:
            raise UndecodableError("no config.json gives its bits", "put its config.json beside it")
        if -(-shape[-1] * bits // 32) != packed.shape[-1]:
            return refusing(f"{shape[-1]:,} weights of {bits} bits in {packed.shape[-1]:,} words")()
        if around.stated.get("transform_config"):
            return refusing("weights that were transformed before they were quantized")()
        codes = derive.unpacked(packed, bits, shape[-1])
        block = _block(shape, scale, stated, group_size)
        scale = expect_shape(scale, derive.blocks_in(shape, block))
        zero_point = _zero_point(parts, stated, scale.shape, bits)
        if "weight_g_idx" in parts and len(shape) == 2:
            return scaled_by_index(codes, scale, parts["weight_g_idx"], zero_point)
        return scaled(codes, scale, block, zero_point)

    return Quantized(
        stem + "weight",
        "compressed-tensors",
        bits,
        grouping_of(_block(shape, scale, stated, group_size), shape)
        if shape and scale and group_size
        else None,
        packed,
        tuple(parts.values()),
        (scale,) if scale else (),
        prod(shape) if shape else 8 * packed.bytes // bits if bits else None,
        decoder,
    )


def stated_weights(stem: str, around: Surroundings) -> Mapping[str, Any]:
    """The config's settings for a module: by its name, else a pattern, else its class."""
    groups = table_in(around.stated, "config_groups")
    module, ranked = stem.removesuffix("."), []
    for group in (table_in(groups, key) for key in groups):
        targets = group.get("targets")
        for target in map(str, targets if isinstance(targets, list) else ["Linear"]):
            if target.startswith("re:"):
                rank = 1 if pattern_matches(target.removeprefix("re:"), module) else None
            else:
                is_class = target[:1].isupper() and "." not in target
                is_my_class = ("Embedding" in target) == is_embedding(module)
                rank = 0 if target == module else 2 if is_class and is_my_class else None
            if rank is not None:
                ranked.append((rank, table_in(group, "weights")))
    return min(ranked, key=itemgetter(0), default=(0, {}))[1]


def _stored_shape(
    packed: Tensor, parts: Mapping[str, Tensor], around: Surroundings
) -> Shape | None:
    tensor = parts.get("weight_shape")
    if tensor is None or tensor.dtype.kind is not Kind.INT or tensor.elements != len(packed.shape):
        return None
    shape = tuple(map(int, around.read(tensor) or ()))
    fits = shape[:-1] == packed.shape[:-1] and 0 < shape[-1] <= 32 * packed.shape[-1]
    return shape if fits else None


def _block(shape: Shape, scale: Tensor, stated: Mapping[str, Any], group_size: int) -> Shape:
    sides = stated.get("block_structure")
    if isinstance(sides, list) and len(sides) == 2 and all(map(positive, sides)):
        return (*[1] * (len(shape) - 2), *sides)
    is_per_tensor = scale.elements == 1 and stated.get("strategy", "tensor") == "tensor"
    return shape if is_per_tensor else along_rows(shape, group_size)


def _zero_point(
    parts: Mapping[str, Tensor], stated: Mapping[str, Any], blocks: Shape, bits: int
) -> Tensor | float:
    """Codes are stored unsigned, and so are zero points that are packed: those go down columns."""
    middle = 1 << bits - 1
    if "weight_zero_point" not in parts and stated.get("symmetric") is not False:
        return middle
    zeros = required(parts, "weight_zero_point")
    if zeros.dtype != "int32":
        return derive.combined(expect_shape(zeros, blocks), Operation.ADD, middle)
    *experts, rows, groups = blocks
    swap = (*range(len(experts)), len(experts) + 1, len(experts))
    words = expect_shape(zeros, (*experts, -(-rows * bits // 32), groups))
    codes = derive.unpacked(derive.rearranged(words, permutation(words.shape, swap)), bits, rows)
    return derive.rearranged(codes, permutation(codes.shape, swap))


MARKS: dict[str, Recogniser] = {"weight_packed": recognise}
