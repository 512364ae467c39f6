"""Rules on whether peft loads a LoRA: on its config, on its base, and on the two together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.checks.loading.configs import ready_to_load
from ckptscope.checks.loading.loaders import CONFIG_FILES, LIBRARIES, Loader
from ckptscope.checks.loading.model_classes import stored_shapes
from ckptscope.checks.loading.peft.diagnosis import Diagnosis
from ckptscope.checks.loading.peft.fitting import AdapterFit, best_fit, task_classes
from ckptscope.checks.loading.peft.lora_config import RELEASE, LoraConfig, refusal_of
from ckptscope.checks.loading.quantization.placing import placing_of
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.rules import Failed, JudgedBy, Loads, Passed, Result, Skipped, Undecided, rule
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.names import layer_of
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.settings.config import with_changes

PEFT_ROOT = "base_model."  # the level that peft puts before every name
_BROKEN_BASE = "its base will not load as saved; check that by itself"


def is_for_peft(subject: Subject) -> bool:
    """Return whether a checkpoint is an adapter with peft's config."""
    adapter = subject.model.adapter
    return subject.loader is Loader.PEFT and adapter is not None and "peft_type" in adapter.config


def _is_lora(subject: Subject) -> bool:
    return is_for_peft(subject) and adapter_of(subject).config["peft_type"] == "LORA"


def adapter_of(subject: Subject) -> Adapter:
    """Return the adapter that a checkpoint is. The rule's condition must ensure that it is one."""
    assert subject.model.adapter
    return subject.model.adapter


@rule("lora-config", code="invalid-config", when=_is_lora, needs=ready_to_load, loading=True)
def lora_config(subject: Subject) -> Iterator[Result]:
    """A LoRA's config must have no value that peft refuses."""
    if refusal := refusal_of(adapter_of(subject).config):
        yield Failed(f"peft refuses {CONFIG_FILES[Loader.PEFT]} for {refusal}")
        yield JudgedBy(RELEASE)
    yield Passed()


@shared
def _base_of(subject: Subject) -> Subject:
    assert subject.base
    return Subject(subject.base, subject.session, quick=True)


@rule("base-loads", when=lambda subject: subject.base_answer and is_for_peft(subject), loading=True)
def base_loads(subject: Subject) -> Iterator[Result]:
    """An adapter is known to load only if its base loads, and has layers that peft supports."""
    answer = subject.base_answer
    assert answer
    quantized = _base_of(subject).model.quantization.weights
    if answer.loads is False:
        yield Undecided(_BROKEN_BASE)
    elif answer.loads is None:
        yield Undecided(f"its base is not known to load, since {answer.why_not_known}")
    elif any(weight.family != "bitsandbytes" for weight in quantized):
        yield Undecided(f"what peft does with {clip(quantized[0].label, 40)} layers is not checked")
    elif gaps := judgement_of(subject).gaps:
        yield Undecided(f"its base lacks {some_of(gaps)}, which most uses never read")
    yield Passed()


class Judgement(NamedTuple):
    """What peft makes of an adapter on its `--base`.

    Attributes:
        results: Its faults, and the proof that it has no others.
        doubt: Why that isn't known, where there are no results.
        gaps: The tensors that are left random, and that sound models lack too.
    """

    results: Sequence[Result] = ()
    doubt: str = ""
    gaps: Sequence[str] = ()


@shared
def judgement_of(subject: Subject) -> Judgement:
    """Return what peft makes of an adapter on its `--base`."""
    adapter = adapter_of(subject)
    if adapter.not_applied:
        return Judgement(doubt=adapter.not_applied)
    lacks_root = adapter.updates and not adapter.updates[0].down.name.startswith(PEFT_ROOT)
    if adapter.faults or lacks_root or refusal_of(adapter.config):
        return Judgement([Skipped("whether it fits its base, until its own faults are fixed")])
    try:
        return _judgement(subject)
    except (NotKnownError, RefusedError) as error:
        return Judgement(doubt=str(error))
    except DamageError as error:
        return Judgement(doubt=error.message)


def _judgement(subject: Subject) -> Judgement:
    adapter, base = adapter_of(subject), _base_of(subject)
    if subject.base_answer is None:
        raise NotKnownError("its base is not a single model of transformers or diffusers")
    if subject.base_answer.loads is False:
        raise NotKnownError(_BROKEN_BASE)

    stored = {tensor.name: tensor.shape for tensor in subject.model.tensors}
    config, shapes, proviso = base.model.config, stored_shapes(base), ""
    if rows := _rows_after_resizing(subject):
        config, shapes = with_changes(config, {"vocab_size": rows}), _resized(base, rows)
        proviso = f"a base that is resized to {rows:,} tokens, as by AutoPeftModel"
    result = best_fit(LoraConfig(adapter.config), stored, config, shapes)
    diagnosis = Diagnosis(adapter, result)
    faults = diagnosis.faults()
    if any(fault.code != "unused-weights" for fault in faults):
        _expect_library_classes(adapter, base)
    else:
        _expect_usual_loading(result, base)

    what = f"{plural(len(adapter.updates), 'target')}, against the shapes in {base.path}"
    if result.labels is not None:
        what += f", loaded with num_labels={result.labels}"
    proof = Loads(RELEASE, result.model.architecture.class_name, what, proviso)
    return Judgement([*faults, proof], gaps=diagnosis.harmless_gaps)


def _rows_after_resizing(subject: Subject) -> int | None:
    """Return how many tokens an adapter has, where `--like` expects it to add some to its base."""
    embedding = _base_of(subject).model.embedding
    if subject.like is not subject.base or embedding is None:
        return None
    tokens = len(subject.model.tokenizer.tokens)
    return tokens if tokens > embedding.shape[0] else None


def _resized(base: Subject, rows: int) -> Shapes:
    """Return a base's shapes after `resize_token_embeddings`."""
    assert base.model.embedding
    shapes = dict(stored_shapes(base))
    for name, shape in shapes.items():
        if shape and shape[0] == base.model.embedding.shape[0] and not layer_of(name):
            shapes[name] = (rows, *shape[1:])
    return shapes


def has_renamed_base(subject: Subject) -> bool:
    """Return whether the modules that peft is given have other names than in the base's file."""
    placing = placing_of(_base_of(subject)) if subject.base_answer else None
    if placing is None:
        return False
    whole = {name: own for name, own in placing.arrived.items() if not own.is_converted}
    return any(not name.endswith(arrival.stored[0]) for name, arrival in whole.items())


def _expect_library_classes(adapter: Adapter, base: Subject) -> None:
    """Raise NotKnownError if an adapter that doesn't fit may be for a class with other code."""
    library = str(table_in(adapter.config, "auto_mapping").get("parent_library", "transformers"))
    if base.model.config.get("auto_map") or library.partition(".")[0] not in LIBRARIES:
        raise NotKnownError("it may be for a class with code of its own")


def _expect_usual_loading(result: AdapterFit, base: Subject) -> None:
    """Raise NotKnownError if peft may refuse an adapter although its tensors fit."""
    lora, architecture = result.model.config, result.model.architecture
    if lora.task and lora.task.auto_classes and not task_classes(lora, architecture.config):
        raise NotKnownError(f"its base has no class for the task {lora.stated['task_type']}")
    arrived, _ = architecture.arrivals(stored_shapes(base))
    replaced = {name for own in result.replaced if own in arrived for name in arrived[own].stored}
    if any(weight.name in replaced for weight in base.model.quantization.weights):
        raise NotKnownError("it replaces tensors that are quantized in its base")
