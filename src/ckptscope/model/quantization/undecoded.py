"""Layouts that are named and counted, but never decoded."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME
from ckptscope.model.quantization.weight import QuantContext, Recogniser, positive, refusing


class _Layout(NamedTuple):
    scheme: str
    packed: str  # the end of the packed tensor's name, after the module's
    needs: str  # a companion that must be there too
    companions: str
    bits: int | None = None  # None where the count can't be told
    has_stated_bits: bool = False  # in the config

    @property
    def mark(self) -> str:
        """The end of a name that is rare enough to look for."""
        return self.needs if self.packed == "weight" else self.packed


_LAYOUTS = (
    _Layout("Marlin", "B", "s", "s workspace", 4),
    _Layout("Marlin 2:4", "B_24", "s", "s B_meta workspace"),
    _Layout("Marlin 2:4", "weight_packed", "meta", "scale_packed meta"),
    _Layout(
        "torchao",
        "_weight_qdata",
        "_weight_qdata",
        "_weight_scale _weight_zero_point _weight_scale_and_zero _weight_act_pre_scale "
        "_weight_per_tensor_scale",
    ),
    _Layout(
        "quanto",
        "weight._data",
        "weight._scale",
        "weight._scale weight._shift input_scale output_scale",
        8,
    ),
    _Layout(
        "quanto",
        "weight._data._data",
        "weight._scale",
        "weight._scale weight._shift input_scale output_scale",
    ),
    _Layout("Nunchaku", "qweight", "wscales", "wscales wzeros wcscales wtscale", 4),
    _Layout("EETQ", "weight", "weight_scales", "weight_scales", 8),
    _Layout("EETQ", "qweight", "weight_scales", "weight_scales", 8),
    _Layout("Metal", "weight", "qbiases", "scales qbiases", has_stated_bits=True),
    _Layout("HQQ", "W_q", "scale", "scale zero shape nbits group_size axis packing"),
    _Layout("AQLM", "codes", "codebooks", "codebooks scales"),
    _Layout("EXL2", "q_weight", "q_scale", "q_scale q_scale_max q_groups q_invperm q_perm"),
    _Layout("EXL3", "trellis", "suh", "suh svh mcg mul1"),
    _Layout("compressed-tensors' bitmask", "compressed", "bitmask", "bitmask shape row_offsets"),
)
# By the bytes that a scale covers: microscaling formats have 32 weights for each.
_MICROSCALED = {16: ("FP4", 4), 24: ("MXFP6", 6)}


def _recognise_layout(
    layout: _Layout, stem: str, marked: Tensor, context: QuantContext
) -> Quantized | None:
    packed = context.tensors.get(stem + layout.packed)
    if packed is None or (layout.scheme == "EETQ" and packed.dtype != "int8"):
        return None
    is_narrow = (
        not packed.dtype.holds_reals
        or packed.dtype.bits <= 8
        or layout.scheme in ("HQQ", "compressed-tensors' bitmask")
    )
    if stem[-1:] not in (".", "") or stem + layout.needs not in context.tensors or not is_narrow:
        return None
    bits = layout.bits
    if layout.has_stated_bits:
        bits = positive(context.stated.get("bits"))
    elif packed.dtype.kind is Kind.FLOAT and packed.dtype.bits == 8:
        bits = 8
    return undecoded(
        stem + "weight", layout.scheme, bits, packed, context.find(stem, layout.companions).values()
    )


def recognise_by_scale(stem: str, scale: Tensor, context: QuantContext) -> Quantized | None:
    """Bytes with a scale beside them, which hold something other than one weight each."""
    weights = context.find(stem, "weight weight_packed").values()
    packed = next(
        (tensor for tensor in weights if tensor.dtype.kind in (Kind.INT, Kind.UINT)), None
    )
    if (
        packed is None
        or stem[-1:] not in (".", "")
        or (packed.dtype.kind is Kind.INT and packed.dtype.bits == 8 and scale.dtype.bits > 8)
    ):
        return None
    companions = context.find(
        stem, "scale weight_scale weight_scale_inv weight_zero_point weight_shape input_scale"
    ).values()
    if context.method == "bitnet" or context.config.get("model_type") == "bitnet":
        return undecoded(stem + "weight", "BitNet", 2, packed, companions)
    covered = packed.bytes / (scale.elements or 1) if scale.dtype.bits == 8 else 0
    if packed.dtype == "int8" and covered not in _MICROSCALED:
        return None
    scheme, bits = _MICROSCALED.get(int(covered), (UNKNOWN_SCHEME, None))
    return undecoded(stem + "weight", scheme, bits, packed, companions)


def undecoded(
    name: str, scheme: str, bits: int | None, packed: Tensor, companions: Iterable[Tensor] = ()
) -> Quantized:
    parameters = 8 * packed.bytes // bits if bits else None
    return Quantized(
        name, scheme, bits, None, packed, tuple(companions), (), parameters, refusing("this layout")
    )


LAYOUT_MARKS: list[tuple[str, Recogniser]] = [
    (layout.mark, partial(_recognise_layout, layout)) for layout in _LAYOUTS
]
SCALE_MARKS: dict[str, Recogniser] = dict.fromkeys(
    ("weight_scale", "weight_scale_inv", "scale"), recognise_by_scale
)
