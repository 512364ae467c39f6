"""Lets a weight be decoded only if all that is stated about it, and stored with it, is known.

Schemes recognise weights by their names and shapes, and many other schemes look the same.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization import comfyui, methods
from ckptscope.model.quantization.context import QuantContext
from ckptscope.model.quantization.decoding import refusal, refusing
from ckptscope.model.quantization.modules import is_activation_state, is_own_parameter, module_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME, Statement

# These differ from the schemes that they look like, but not in their bits.
_COUNTED_AS_THEY_LOOK = ("ComfyUI nvfp4", "ComfyUI int8_tensorwise")


def vetted(weight: Quantized, extras: Mapping[str, Tensor], context: QuantContext) -> Quantized:
    """Return the weight; or, if anything about it is unknown, a copy that refuses to decode.

    Args:
        weight: As its scheme recognised it.
        extras: The other tensors of its module, by the ends of their names.
        context: Its model.
    """
    foreign = [end for end in extras if not is_own_parameter(end) and not is_activation_state(end)]
    weight = _with_extras(weight, extras, foreign)

    has_marker = module_of(weight.name) + comfyui.MARKER in context.tensors
    if has_marker and weight.family == "FP8" and not foreign:
        # Its count is known without the marker, so a listing needn't read each layer's.
        return weight._replace(decoder=partial(_decode_if_known, weight, context))

    statement = _statement_for(weight, context)
    objection = _objection(weight, statement, foreign)
    if weight.family and not objection:
        return weight
    if _is_misnamed(weight, statement):
        weight = _named_as_stated(weight, statement)
    if objection:
        weight = weight._replace(grouping=None, scales=(), decoder=refusing(objection))
    return weight._replace(unread_options=statement.options)


def _with_extras(
    weight: Quantized, extras: Mapping[str, Tensor], foreign: Sequence[str]
) -> Quantized:
    """Return a weight whose companions include its module's unknown tensors, and any marker."""
    # A submodule's parameters stay its own.
    endings = [end for end in foreign if not end.endswith((".weight", ".bias"))]
    if comfyui.MARKER in extras:
        endings.append(comfyui.MARKER)
    if not endings:
        return weight
    return weight._replace(companions=(*weight.companions, *(extras[end] for end in endings)))


def _decode_if_known(weight: Quantized, context: QuantContext) -> Tensor:
    if objection := _objection(weight, _statement_for(weight, context), foreign=[]):
        raise refusal(objection)
    return weight.decoder()


def _statement_for(weight: Quantized, context: QuantContext) -> Statement:
    """Return ComfyUI's statement for this weight, or else the model's."""
    if own := comfyui.statement_for(module_of(weight.name), context):
        return own._replace(unknown=methods.unknown_in(own))
    return context.statement


def _objection(weight: Quantized, statement: Statement, foreign: Sequence[str]) -> str | None:
    """Describe what keeps a weight from being decoded as its scheme would, if anything does."""
    if statement.unknown:
        return statement.unknown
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
    """Return whether the weight only looks like the scheme that recognised it."""
    if not statement.method:
        return False
    if not weight.family:
        return weight.scheme == UNKNOWN_SCHEME
    families = methods.families_of(statement)
    if statement.method == comfyui.METHOD or not families:
        return True
    return weight.family == "int8" and weight.family not in families  # bytes of other codes


def _named_as_stated(weight: Quantized, statement: Statement) -> Quantized:
    scheme = statement.name
    if statement.method == comfyui.METHOD:
        scheme += f" {clip(str(statement.options['format']), 40)}"
    if weight.packed.dtype.kind is Kind.FLOAT or scheme in _COUNTED_AS_THEY_LOOK:
        return weight._replace(scheme=scheme)
    # An integer may hold any number of codes.
    return weight._replace(scheme=scheme, bits=None, parameters=None)
