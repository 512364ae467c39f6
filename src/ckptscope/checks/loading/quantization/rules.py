"""Rules on whether a config and its weights agree on what is quantized, and how."""

from collections.abc import Iterator, Sequence

from ckptscope.checks.fixes import edit_settings
from ckptscope.checks.loading.choice import is_for_mlx
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.loading.model_classes import config_accepted, has_accepted_config
from ckptscope.checks.loading.quantization.agreement import Agreement
from ckptscope.checks.loading.quantization.methods import method_of, quantizer_for
from ckptscope.checks.loading.quantization.placing import KEY, loaders_statement, placing_of
from ckptscope.checks.loading.quantization.quantizer import Options
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.layouts.names import CONFIG
from ckptscope.model.quantization import methods
from ckptscope.model.quantization.config_files import MLX_KEY
from ckptscope.model.quantization.context import positive
from ckptscope.model.quantization.decoding import group_text
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import (
    Statement,
    statements_in_config,
    statements_in_header,
    table_in,
)

# Only the config distinguishes these, or some methods store them with other codes.
_LOOK_ALIKES = ({"GPTQ", "AWQ"}, {"FP8", "int8", "ModelOpt NVFP4"})


def _mentions_quantization(subject: Subject) -> bool:
    model = subject.model
    return bool(model.quantization.weights) or loaders_statement(model.config) is not None


@rule(
    "quantization-agrees",
    code="quantization-mismatch",
    when=_mentions_quantization,
    needs=config_accepted,
    loading=True,
)
def quantization_agrees(subject: Subject) -> Iterator[Result]:
    """A `quantization_config` must match which layers are quantized, and how they are stored."""
    yield from _results(subject)


def misdescribed_weights(subject: Subject) -> set[str]:
    """Return the quantized weights for whose faults the config is to blame."""
    if not has_accepted_config(subject):
        return set()
    faults = [result for result in _results(subject) if isinstance(result, Failed)]
    return {name for fault in faults for name in fault.tensors}


@shared
def _results(subject: Subject) -> list[Result]:
    options = loaders_statement(subject.model.config)
    if options is None:
        return [_without_quantization_config(subject)]
    if not isinstance(options, dict) or method_of(options) is None:
        return [_without_method(subject, options)]
    if fault := _other_method(subject.model.quantization.weights, options):
        return [fault]

    placing = placing_of(subject)
    if placing is None:
        return [Undecided("it is quantized, and the tables don't say which layers its class has")]
    quantizer = quantizer_for(options, placing.architecture)
    if quantizer is None:
        method = clip(str(method_of(options)), 40)
        return [Undecided(f"ckptscope doesn't know how {subject.loader} loads this {method} model")]
    removal = edit_settings(subject.checkpoint, "--unset", KEY)
    try:
        return list(Agreement(subject.model, placing, quantizer).results(removal))
    except DamageError as error:
        return [Undecided(error.message)]


def _without_quantization_config(subject: Subject) -> Result:
    """Return what becomes of quantized weights under a config that doesn't mention them."""
    model = subject.model
    statements = [statement for _, statement in statements_in_config(model.config)]
    statements += statements_in_header(model.contents.metadata)
    if statements:
        source = clip(statements[0].source, 60)
        return Undecided(f"its quantization is stated in {source}, which is for another loader")
    known = [weight for weight in model.quantization.weights if weight.family and weight.companions]
    if not known or model.config.get("auto_map"):
        return Undecided(f"it holds quantized weights, and {CONFIG} has no {KEY}")
    message = (
        f"{_quantized_text(known)}, and {CONFIG} has no {KEY}: "
        f"{subject.loader} would drop the scales, or refuse the weights"
    )
    return Failed(message, [weight.name for weight in known])


def _without_method(subject: Subject, options: object) -> Result:
    if isinstance(options, dict) and "quant_algo" in options:
        return Undecided(f"its {KEY} is ModelOpt's, which is for another loader")
    if subject.loader is Loader.DIFFUSERS and not options:
        return Undecided(f"its {KEY} is empty")
    message = f"its {KEY} names no quant_method, so {subject.loader} raises"
    return Failed(message, remedy="add the method's name; or remove it, if no weight is quantized")


def _other_method(weights: Sequence[Quantized], options: Options) -> Failed | None:
    """Return the fault that all the weights are stored as the stated method never stores any."""
    method = str(method_of(options))
    possible = set(methods.families_of(Statement(method, options)))
    for alike in _LOOK_ALIKES:
        if possible & alike:
            possible |= alike
    found = {weight.family for weight in weights}
    if not (possible and found) or "" in found or found & possible:
        return None
    message = f"{_quantized_text(weights)}, and its {KEY} is for {method}"
    return Failed(message, [weight.name for weight in weights])


def _quantized_text(weights: Sequence[Quantized]) -> str:
    schemes = some_of(dict.fromkeys(weight.label for weight in weights), 2)
    return f"{plural(len(weights), 'weight is', 'weights are')} quantized ({schemes})"


def _mlx_weights(subject: Subject) -> list[Quantized]:
    """Return the quantized weights of a model for mlx-lm, which has a config with its type."""
    model = subject.model
    weights = [weight for weight in model.quantization.weights if weight.family == "MLX"]
    if weights and "model_type" in model.config_if_readable and is_for_mlx(subject.checkpoint):
        return weights
    return []


@rule("mlx-packing", code="quantization-mismatch", when=_mlx_weights)
def mlx_packing(subject: Subject) -> Iterator[Result]:
    """A quantized MLX model's config must state the bits and group size that its weights have."""
    config, weights = subject.model.config, _mlx_weights(subject)
    if not any(statements_in_config(config)):
        message = f"{_quantized_text(weights)}, and {CONFIG} has no `{MLX_KEY}`: mlx-lm refuses it"
        yield Failed(message, [weight.name for weight in weights])
        return

    # A config need not list each layer that is packed otherwise, but some must have its default.
    stated = table_in(config, MLX_KEY)
    unlisted = [weight for weight in weights if weight.name.removesuffix(".weight") not in stated]
    packings = {(weight.bits, weight.grouping) for weight in unlisted if not weight.fault()}
    default = (positive(stated.get("bits")), group_text(positive(stated.get("group_size"))))
    if len(packings) == 1 and all(default) and default not in packings:
        ((bits, grouping),) = packings
        message = (
            f"its weights have {bits} bits and {grouping}, and {CONFIG} says "
            f"{default[0]} bits and {default[1]}"
        )
        remedy = f"correct `{MLX_KEY}` there; until then, only a loader that infers them runs it"
        yield Failed(message, [weight.name for weight in unlisted], remedy=remedy)
    yield Passed()
