"""Names and counts the weights of schemes that are never decoded, such as Marlin and EXL2."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.context import QuantContext, Recogniser, positive
from ckptscope.model.quantization.decoding import codes_in, refusing
from ckptscope.model.quantization.modules import is_module_prefix
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME


class _Layout(NamedTuple):
    """The tensors that a scheme keeps in a module, by the ends of their names.

    Attributes:
        scheme: Its name.
        packed: The tensor with the codes.
        needs: One that must be there too.
        companions: All but the codes, separated by spaces.
        bits: The width of a code, or None where it can't be told.
        has_stated_bits: Whether the config gives that width.
        dtype: The only one that the codes have.
        may_be_floats: Whether the codes may be stored in a wide float type.
    """

    scheme: str
    packed: str
    needs: str
    companions: str
    bits: int | None = None
    has_stated_bits: bool = False
    dtype: str | None = None
    may_be_floats: bool = False

    @property
    def suffix(self) -> str:
        """The end of a name that is rare enough to look for."""
        if self.packed == "weight":
            return self.needs
        return self.packed


_TORCHAO_PARTS = (
    "_weight_scale _weight_zero_point _weight_scale_and_zero _weight_act_pre_scale "
    "_weight_per_tensor_scale"
)
_QUANTO_PARTS = "weight._scale weight._shift input_scale output_scale"
_HQQ_PARTS = "scale zero shape nbits group_size axis packing"
_LAYOUTS = (
    _Layout("Marlin", "B", "s", "s workspace", bits=4),
    _Layout("Marlin 2:4", "B_24", "s", "s B_meta workspace"),
    _Layout("Marlin 2:4", "weight_packed", "meta", "scale_packed meta"),
    _Layout("torchao", "_weight_qdata", "_weight_qdata", _TORCHAO_PARTS),
    _Layout("quanto", "weight._data", "weight._scale", _QUANTO_PARTS, bits=8),
    _Layout("quanto", "weight._data._data", "weight._scale", _QUANTO_PARTS),
    _Layout("Nunchaku", "qweight", "wscales", "wscales wzeros wcscales wtscale", bits=4),
    _Layout("EETQ", "weight", "weight_scales", "weight_scales", bits=8, dtype="int8"),
    _Layout("EETQ", "qweight", "weight_scales", "weight_scales", bits=8, dtype="int8"),
    _Layout("Metal", "weight", "qbiases", "scales qbiases", has_stated_bits=True),
    _Layout("HQQ", "W_q", "scale", _HQQ_PARTS, may_be_floats=True),
    _Layout("AQLM", "codes", "codebooks", "codebooks scales"),
    _Layout("EXL2", "q_weight", "q_scale", "q_scale q_scale_max q_groups q_invperm q_perm"),
    _Layout("EXL3", "trellis", "suh", "suh svh mcg mul1"),
    _Layout(
        "compressed-tensors' bitmask",
        "compressed",
        "bitmask",
        "bitmask shape row_offsets",
        may_be_floats=True,
    ),
)
_BESIDE_A_SCALE = (
    "scale", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_shape", "input_scale",
)  # fmt: skip
# The scheme and its bits, by the bytes that a scale covers: microscaling has 32 weights for each.
_MICROSCALED = {16: ("FP4", 4), 24: ("MXFP6", 6)}


def undecoded(
    name: str, scheme: str, bits: int | None, packed: Tensor, companions: Iterable[Tensor] = ()
) -> Quantized:
    """Return a weight that is named and counted, and whose decoder refuses."""
    return Quantized(
        name=name,
        scheme=scheme,
        bits=bits,
        grouping=None,
        packed=packed,
        companions=tuple(companions),
        scales=(),
        parameters=codes_in(packed, bits),
        decoder=refusing("this layout"),
    )


def _recognise_layout(
    layout: _Layout, stem: str, found: Tensor, context: QuantContext
) -> Quantized | None:
    packed = context.tensors.get(stem + layout.packed)
    if packed is None or not is_module_prefix(stem) or stem + layout.needs not in context.tensors:
        return None
    if layout.dtype and packed.dtype != layout.dtype:
        return None
    has_wide_floats = packed.dtype.holds_reals and packed.dtype.bits > 8
    if has_wide_floats and not layout.may_be_floats:
        return None

    bits = layout.bits
    if layout.has_stated_bits:
        bits = positive(context.options.get("bits"))
    elif packed.dtype.kind is Kind.FLOAT and packed.dtype.bits == 8:
        bits = 8
    companions = context.find(stem, layout.companions.split())
    return undecoded(stem + "weight", layout.scheme, bits, packed, companions.values())


def _recognise_by_scale(stem: str, scale: Tensor, context: QuantContext) -> Quantized | None:
    """Return a weight of integers that have a scale, and are not one weight each."""
    candidates = context.find(stem, ("weight", "weight_packed")).values()
    integers = [tensor for tensor in candidates if tensor.dtype.kind in (Kind.INT, Kind.UINT)]
    if not integers or not is_module_prefix(stem):
        return None
    packed = integers[0]
    if packed.dtype == "int8" and scale.dtype.bits > 8:
        return None  # plain int8

    name = stem + "weight"
    companions = context.find(stem, _BESIDE_A_SCALE).values()
    if context.method == "bitnet" or context.config.get("model_type") == "bitnet":
        return undecoded(name, "BitNet", 2, packed, companions)
    for bytes_for_a_scale, (scheme, bits) in _MICROSCALED.items():
        if scale.dtype.bits == 8 and packed.bytes == bytes_for_a_scale * scale.elements:
            return undecoded(name, scheme, bits, packed, companions)
    if packed.dtype == "int8":
        return None
    return undecoded(name, UNKNOWN_SCHEME, None, packed, companions)


# A list, since two layouts may have one suffix.
LAYOUT_RECOGNISERS: list[tuple[str, Recogniser]] = [
    (layout.suffix, partial(_recognise_layout, layout)) for layout in _LAYOUTS
]
SCALE_RECOGNISERS: dict[str, Recogniser] = dict.fromkeys(
    ("weight_scale", "weight_scale_inv", "scale"), _recognise_by_scale
)
