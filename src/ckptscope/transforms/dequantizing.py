"""Makes weights of a checkpoint's selected tensors, with quantized ones decoded or as stored."""

from dataclasses import replace

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Sparse
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.weights import Weight, dequantize_step, float_weights, weights_among


def weights_as_stored(checkpoint: Checkpoint) -> list[Weight]:
    """Return the selected weights, with the quantized ones as their codes and scales.

    What no output can hold as it is stored, such as a GGUF's blocks, is decoded all the same.
    """
    tensors, quantization = checkpoint.manifest.tensors, checkpoint.model.quantization
    if checkpoint.always_decoded:
        weights = float_weights(tensors, checkpoint.prefix, quantization)
    else:
        weights = weights_among(tensors, checkpoint.prefix, quantization, decoded=())
    return [_with_decoding_step(part) for weight in weights for part in weight.unwrapped()]


def dequantized_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Return the selected weights of a checkpoint that was opened with `dequantize`.

    Raises:
        AccessError, DamageError: Its config, which says how to decode, can't be read.
        UndecodableError: It states a scheme that isn't known.
    """
    checkpoint.model.refuse_unreadable_config()
    quantization = checkpoint.model.quantization
    if quantization.unknown:
        raise UndecodableError(
            f"{checkpoint.manifest.path} can't be dequantized: ckptscope can't decode "
            f"{quantization.unknown}",
            "dequantize it with its own library, or convert it without --dequantize",
        )

    by_path = {quantized.name: quantized for quantized in quantization.weights}
    weights = []
    for tensor in checkpoint.manifest.tensors:
        weight = Weight.of(tensor)
        if quantized := by_path.get(checkpoint.prefix + tensor.name):
            weight = replace(weight, steps=(dequantize_step(quantized.label),), quantized=quantized)
        weights.append(_with_decoding_step(weight))
    return weights


def _with_decoding_step(weight: Weight) -> Weight:
    """Return a weight with a step for what merely reading its values does to them."""
    values = weight.values
    if weight.quantized:
        return weight
    if values.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
        return weight.with_values(values, dequantize_step(values.dtype))
    if isinstance(values.assembly, Sparse):
        return weight.with_values(values, Step(StepKind.DENSIFY, "from a sparse layout"))
    return weight
