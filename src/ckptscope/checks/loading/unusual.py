"""Rules on what can stop a model although its tensors have the right names and shapes."""

from collections.abc import Iterator

from ckptscope.architectures.configs import TEXT_PARTS, Config
from ckptscope.architectures.lookup import Stated
from ckptscope.architectures.overrides import STEERING_KEYS
from ckptscope.checks.loading.generation import surely_generates
from ckptscope.checks.loading.model_classes import config_accepted, opinion_of
from ckptscope.checks.loading.quantization.placing import KEY, loaders_statement
from ckptscope.checks.subject import Subject, is_for_transformers
from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.names import CONFIG
from ckptscope.model.name_lists import names_text

_BUILDABLE = ("float16", "bfloat16", "float32", "float64", "half", "float", "double")


@rule(
    "model-dtype",
    code="invalid-config",
    remedy="set a dtype such as bfloat16 in config.json, or pass one to from_pretrained",
    when=is_for_transformers,
    needs=config_accepted,
    loading=True,
)
def model_dtype(subject: Subject) -> Iterator[Result]:
    """The config's dtype, or else the weights' dtype, must be a float of at least 16 bits."""
    config, tensors = subject.model.config, subject.model.tensors
    stated = config.get("dtype") or config.get("torch_dtype")
    fault = ""
    if isinstance(stated, str) and stated not in _BUILDABLE:
        fault = f"{CONFIG} states the dtype {clip(stated, 40)}"
    elif tensors and not (stated or any(own.dtype.name in _BUILDABLE for own in tensors)):
        fault = f"{CONFIG} states no dtype, and its weights are {tensors[0].dtype}"

    if fault and loaders_statement(config) is not None:
        yield Undecided(f"{fault}, which its quantizer may or may not replace")
    elif fault:
        yield Failed(f"{fault}, in which transformers can't build a model")
    yield Passed()


@rule(
    "usual-keys",
    code="invalid-config",
    remedy="remove that key",
    when=is_for_transformers,
    needs=config_accepted,
    loading=True,
)
def usual_keys(subject: Subject) -> Iterator[Result]:
    """A config must have no key that misleads its loader, such as a stray `text_config`."""
    stated, architecture = subject.model.config, subject.model.architecture
    if keys := [key for key in STEERING_KEYS if key in stated]:
        yield Undecided(f"what transformers does with its {some_of(keys)} is not checked")
    if not isinstance(stated.get("auto_map", {}), dict):
        yield Failed(f"the auto_map in {CONFIG} is not an object")

    if architecture and (key := _stray_part(stated, architecture.config)):
        stray = f"{CONFIG} has a {key}, which {architecture.class_name} has no part for"
        if surely_generates(stated):
            yield Failed(f"{stray}: transformers takes it for the model's config, and raises")
        else:
            yield Undecided(stray)
    yield Passed()


def _stray_part(stated: Stated, config: Config) -> str | None:
    """Return a key that is named as a language model's config, where the class has no such part."""
    named = (key for key in TEXT_PARTS if stated.get(key) is not None)
    return next((key for key in named if not isinstance(config.get(key), Config)), None)


@rule(
    "plain-tensors",
    code="missing-weights",
    other_codes=("quantization-mismatch",),
    needs=config_accepted,
    loading=True,
)
def plain_tensors(subject: Subject) -> Iterator[Result]:
    """The tensors that a model uses must be dense floats, stored at the top level of the file."""
    tensors = _used_tensors(subject)
    entries = tuple(f"{entry}." for entry in subject.contents.entries)
    if nested := [own.name for own in tensors if own.name.startswith(entries)]:
        message = f"the loader doesn't look inside the entry that holds {names_text(nested)}"
        yield Failed(
            message, nested, remedy="`ckptscope convert` writes the weights at the top level"
        )
    unstored = (own for own in tensors if own.storage is None)
    empty = [own.name for own in unstored if own.elements and not own.storages]
    if 0 < len(empty) < len(tensors):  # `weights-present` reports a file that has no values at all
        message = f"it has no values for {names_text(empty)}, as on the meta device"
        yield Failed(message, empty, remedy="load the weights before saving")
    if unusual := [own.name for own in tensors if own.assembly]:
        yield Undecided(f"it has no plain tensor for {names_text(unusual)}")
    if codes := _whole_numbers_for_floats(subject, tensors):
        names = names_text(codes)
        yield Failed(
            f"it has whole numbers without scales for {names}, where the model has floats",
            codes,
            remedy=f"take the weights from before they were cast, or their scales and their {KEY}",
            code="quantization-mismatch",
            stops_loading=False,
        )
    yield Passed()


def _used_tensors(subject: Subject) -> list[Tensor]:
    """Return the stored tensors that have a place in the model, and are not quantized."""
    fit = opinion_of(subject).fit
    if fit is None:
        return []
    unused = set(fit.unused)
    weights = (own for own in subject.model.weights if not (own.quantized or own.name in unused))
    return [weight.tensor for weight in weights]


def _whole_numbers_for_floats(subject: Subject, tensors: list[Tensor]) -> list[str]:
    """Return the matrices that are stored as integers, in a model that is not quantized."""
    model = subject.model
    if model.architecture is None or loaders_statement(model.config) is not None:
        return []
    kinds = (Kind.INT, Kind.UINT)
    integers = (own for own in tensors if own.dtype.kind in kinds)
    return [own.name for own in integers if own.name.endswith(".weight") and len(own.shape) > 1]
