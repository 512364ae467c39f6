"""GPTQ: `qweight` packs each output's codes down a column of int32 words."""

from collections.abc import Mapping

from ckptscope.model.dtypes import DTYPES, Kind
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.semantics import derive
from ckptscope.semantics.quantization.records import Quantized
from ckptscope.semantics.quantization.weight import (
    Recogniser,
    Surroundings,
    expect_shape,
    grouping_of,
    positive,
    refusing,
    required,
    scaled,
    scaled_by_index,
    wrong_shape,
)

_UINT32 = DTYPES["uint32"]
_OTHER_LAYOUTS = {"marlin": "Marlin", "bitblas": "BitBLAS"}


def recognise(stem: str, packed: Tensor, around: Surroundings) -> Quantized | None:
    if len(packed.shape) != 2 or packed.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    parts = around.find(stem, "scales qzeros g_idx")
    words, outputs = packed.shape
    bits = _bits(packed, parts, around)
    inputs = 8 * packed.dtype.block_bytes * words // bits if bits else None
    scales = parts.get("scales")
    stated_size = positive(around.stated.get("group_size"))
    groups = scales.shape[0] if scales and scales.shape else 0
    group_size = stated_size or (inputs and groups and -(-inputs // groups))
    layout = str(
        around.stated.get("checkpoint_format") or around.stated.get("format") or ""
    ).lower()

    def decoder() -> Tensor:
        scales, zeros = required(parts, "scales"), required(parts, "qzeros")
        if not (bits and inputs and group_size):
            raise wrong_shape(zeros, "a whole number of bits for each output")
        # Layers may have a group size of their own, which the indexes then make harmless.
        count = (
            groups
            if "g_idx" in parts and around.stated.get("dynamic")
            else -(-inputs // group_size)
        )
        scale = derive.transposed(expect_shape(scales, (count, outputs)))
        zeros = expect_shape(
            zeros, (count, -(-outputs * bits // (8 * zeros.dtype.block_bytes or 1)))
        )
        zero_point = derive.transposed(_zero_points(zeros, bits, outputs, layout, around))
        codes = derive.unpacked(derive.transposed(packed), bits, inputs)
        if (indexes := parts.get("g_idx")) and indexes.elements:
            return scaled_by_index(codes, scale, indexes, zero_point)
        return scaled(codes, scale, (1, group_size), zero_point)

    other = _OTHER_LAYOUTS.get(layout) or (
        "Marlin" if around.stated.get("is_marlin_format") else None
    )
    return Quantized(
        stem + "weight",
        f"GPTQ ({other})" if other else "GPTQ",
        bits,
        grouping_of((1, group_size), (outputs, inputs))
        if group_size and inputs and not other
        else None,
        packed,
        tuple(parts.values()),
        (scales,) if scales else (),
        8 * packed.bytes // bits if bits else None,
        refusing(f"GPTQ in {other}'s layout") if other else decoder,
    )


def _bits(packed: Tensor, parts: Mapping[str, Tensor], around: Surroundings) -> int | None:
    """Layers may differ, so the shapes come before the config."""
    words, outputs = packed.shape
    indexes, zeros = parts.get("g_idx"), parts.get("qzeros")
    candidates = [
        indexes and indexes.elements and 8 * packed.dtype.block_bytes * words / indexes.elements,
        zeros
        and zeros.shape
        and outputs
        and 8 * zeros.dtype.block_bytes * zeros.shape[-1] / outputs,
        around.stated.get("bits"),
    ]
    return next((int(bits) for bits in candidates if bits in (2, 3, 4, 8)), None)


def _zero_points(
    zeros: Tensor, bits: int, outputs: int, layout: str, around: Surroundings
) -> Tensor:
    """The original format stores each zero point less one; `gptq_v2` stores it as it is."""
    if layout == "gptq_v2" or (not around.stated and _is_centred(zeros, bits, around)):
        return derive.unpacked(zeros, bits, outputs)
    if 32 % bits or zeros.dtype.bits != 32:
        table = derive.constant(*((code + 1) % (1 << bits) for code in range(1 << bits)))
        return derive.unpacked(zeros, bits, outputs, table)
    # Writers subtract from whole words, so a zero point of 0 has borrowed from its neighbour.
    ones = ((1 << 32) - 1) // ((1 << bits) - 1)
    words = derive.combined(
        derive.reinterpreted(zeros, _UINT32), Operation.ADD, ones, dtype=_UINT32
    )
    return derive.unpacked(words, bits, outputs)


def _is_centred(zeros: Tensor, bits: int, around: Surroundings) -> bool:
    """With no config to say so: whether symmetric zero points are stored as they are."""
    first_row = derive.unpacked(derive.narrowed(zeros, 0, 0, 1), bits)
    return set(around.read(first_row) or ()) == {1 << bits - 1}


MARKS: dict[str, Recogniser] = {"qweight": recognise}
