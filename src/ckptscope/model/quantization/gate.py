"""Lets a weight be decoded only if all that is stated about it, and stored with it, is known.

Schemes recognise weights by their names and shapes, and many other schemes look the same.
"""

from collections.abc import Mapping
from functools import partial

from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization import comfyui, methods
from ckptscope.model.quantization.modules import is_activation_state, is_own_parameter, module_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME, Statement
from ckptscope.model.quantization.weight import QuantContext, refusal, refusing

# These differ from the schemes that they look like, but not in their bits.
_COUNTED_AS_THEY_LOOK = ("ComfyUI nvfp4", "ComfyUI int8_tensorwise")


class Gate:
    def __init__(self, context: QuantContext) -> None:
        self._context = context

    def passed(self, weight: Quantized, extras: Mapping[str, Tensor]) -> Quantized:
        """Return the weight, or one in its place that is named and can't be decoded.

        `extras` are the other tensors of its module, by the ends of their names.
        """
        foreign = [
            ending
            for ending in extras
            if not is_own_parameter(ending) and not is_activation_state(ending)
        ]
        # A submodule's parameters stay its own.
        kept_with_it = (extras[end] for end in foreign if not end.endswith((".weight", ".bias")))
        marker = [extras[comfyui.MARKER]] if comfyui.MARKER in extras else []
        weight = weight._replace(companions=(*weight.companions, *kept_with_it, *marker))
        has_marker = module_of(weight.name) + comfyui.MARKER in self._context.tensors
        if has_marker and weight.family == "FP8" and not foreign:
            # Its count is known without the marker, so a listing needn't read each layer's.
            return weight._replace(decoder=partial(self._decode_if_known, weight))
        return self._judged(weight, foreign)

    def _decode_if_known(self, weight: Quantized) -> Tensor:
        statement, unknown = self._stated_for(weight)
        if objection := unknown or _objection(weight, statement, []):
            raise refusal(objection)
        return weight.decoder()

    def _judged(self, weight: Quantized, foreign: list[str]) -> Quantized:
        statement, unknown = self._stated_for(weight)
        objection = unknown or _objection(weight, statement, foreign)
        if weight.family and not objection:
            return weight
        if _is_misnamed(weight, statement):
            weight = _renamed(weight, statement)
        if objection:
            weight = weight._replace(grouping=None, scales=(), decoder=refusing(objection))
        return weight._replace(unread_options=statement.options)

    def _stated_for(self, weight: Quantized) -> tuple[Statement, str | None]:
        """Return the statement that applies to a weight, and what is unknown in it."""
        if own := comfyui.statement_for(module_of(weight.name), self._context):
            return own, methods.unknown_in(own)
        return self._context.statement, self._context.statement.unknown


def _objection(weight: Quantized, statement: Statement, foreign: list[str]) -> str | None:
    if weight.is_lost and foreign:
        return f"a module that keeps {some_of(foreign)} in place of a weight"
    if not weight.family:
        return None  # it is refused already, under its own name
    if statement.method and weight.family not in methods.families_of(statement):
        return f"{statement.name} that is stored like {weight.scheme}"
    if foreign:
        return f"a module that also has {some_of(foreign)}"
    return None


def _is_misnamed(weight: Quantized, statement: Statement) -> bool:
    """Tell whether the weight only looks like the scheme that recognised it."""
    if not statement.method:
        return False
    if not weight.family:
        return weight.scheme == UNKNOWN_SCHEME
    families = methods.families_of(statement)
    if statement.method == comfyui.METHOD or not families:
        return True
    return weight.family == "int8" and weight.family not in families  # bytes of other codes


def _renamed(weight: Quantized, statement: Statement) -> Quantized:
    scheme = statement.name
    if statement.method == comfyui.METHOD:
        scheme += f" {clip(str(statement.options['format']), 40)}"
    if weight.packed.dtype.kind is Kind.FLOAT or scheme in _COUNTED_AS_THEY_LOOK:
        return weight._replace(scheme=scheme)
    # An integer may hold any number of codes.
    return weight._replace(scheme=scheme, bits=None, parameters=None)
