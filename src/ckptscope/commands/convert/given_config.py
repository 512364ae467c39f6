"""Finds the config that `--config` names, and checks the converted weights against it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.commands.convert.destination import Destination
from ckptscope.core.errors import NotFoundError, UsageError
from ckptscope.core.rules import Failed, Undecided
from ckptscope.core.tensors import Role
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.names import CONFIG, PIPELINE_INDEX
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.targets import locate
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.names import is_surely_token_embedding
from ckptscope.model.settings.config import with_changes
from ckptscope.model.weights import Weight
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.values.store import Store

_REMEDY = "give the config that it was trained with; --strip-prefix and --map change names"
_REMEDY_FOR_GGUF = (
    "give the original model's config, and --names transformers; a map's `pad` puts back rows that "
    "the converter cut"
)


def given_config(
    target: Target, destination: Destination, source_count: int, session: Session
) -> Location:
    """Return the config file of a model's folder, or for several sources a pipeline's index.

    Raises:
        NotFoundError: The folder has none.
        UsageError: The output is not a folder, or the target is some other file.
    """
    if not destination.is_folder:
        raise UsageError("--config is for an output that is a folder", "write it as -o out/")
    location, kind = locate(target, session)
    if kind is PathKind.FOLDER:
        if source_count > 1 and location.child(PIPELINE_INDEX).exists():
            return location.child(PIPELINE_INDEX)
        location = location.child(CONFIG)
    if location.name != CONFIG:
        raise UsageError(f"--config names {location}", f"name the folder that has a {CONFIG}")
    if not location.exists():
        raise NotFoundError(f"{location} does not exist", "give --config a model's folder")
    return location


def refuse_other_decoding(source: Checkpoint, given: Location) -> None:
    """Raise UsageError if quantized weights would be decoded by another config than their own."""
    own = Companions(source.location)
    is_described_by_config = source.quantized and not source.model.convention.is_self_describing
    if is_described_by_config and own.has(CONFIG) and own.json(CONFIG) != source.model.config:
        message = f"{source.manifest.path} is quantized as its own config says, and not as {given}"
        raise UsageError(message, "convert it with --dequantize first, and then add --config")


def config_for_output(
    components: Mapping[str, Checkpoint], adapter: FittedAdapter | None
) -> Mapping[str, Any]:
    """Return the given config, with the settings that a merged adapter changes.

    Raises:
        UsageError: The source is more than one model.
    """
    if len(components) > 1:
        message = "--config is for one model, and the source has several components"
        raise UsageError(message, "take one of them with --state-key")
    (source,) = components.values()
    config = source.model.config or source.companions.json(CONFIG)  # a GGUF reads no config
    return with_changes(config, adapter.config_changes if adapter else {})


def refuse_misfit(
    source: Checkpoint,
    config: Mapping[str, Any],
    weights: Sequence[Weight],
    needs_all: bool,
    messages: Messages,
) -> None:
    """Raise UsageError if the config's library would not load these weights with it.

    Args:
        source: The source, opened with the given config.
        config: The config that the output will have.
        weights: The output's weights.
        needs_all: Whether to refuse weights that the class has no use for, and not only warn.
        messages: Takes the warnings.
    """
    from ckptscope.architectures.lookup import library_of
    from ckptscope.architectures.opinions import opinion_on
    from ckptscope.checks.loading.diagnosis import Diagnosis

    path = source.companions.path(CONFIG)
    library = library_of(config)
    if library is None:
        raise UsageError(f"{path} names no class of transformers or diffusers", _REMEDY)

    def refusal(cause: str) -> UsageError:
        remedy = _REMEDY_FOR_GGUF if source.model.convention.is_converted else _REMEDY
        return UsageError(f"{source.manifest.path} would not load with {path}: {cause}", remedy)

    def warn_of_doubt(reason: str) -> None:
        messages.warn(WarningCode.STALE_CONFIG, f"whether the output loads is not known: {reason}")

    if "quantization_config" in config or any(
        weight.role is Role.QUANTIZATION for weight in weights
    ):
        warn_of_doubt("it is quantized; `ckptscope check` on the output can tell")
        return
    shapes = {weight.name: weight.shape for weight in weights}
    opinion = opinion_on(library, config, shapes, without_head=False)
    if opinion.refusal:
        raise refusal(opinion.refusal)
    if opinion.doubt or not (opinion.judge and opinion.fit):
        warn_of_doubt(opinion.doubt)
        return

    diagnosis = Diagnosis(source.model, opinion.judge, shapes, opinion.fit)
    for result in (*diagnosis.renamings, *diagnosis.results()):
        if isinstance(result, Undecided):
            warn_of_doubt(result.reason)
        elif isinstance(result, Failed) and result.code == "unused-weights" and not needs_all:
            messages.warn(WarningCode.STALE_CONFIG, result.message)
        elif isinstance(result, Failed):
            raise refusal(result.message)


def warn_of_rowless_tokens(
    source: Checkpoint, weights: Sequence[Weight], messages: Messages
) -> None:
    """Warn if the given tokenizer has ids beyond the embedding, as some published ones do."""
    tables = [item for item in weights if is_surely_token_embedding(item.name) and item.shape]
    if not tables:
        return
    rows = max(table.shape[0] for table in tables)
    last_id = max(source.model.tokenizer.tokens, default=0)
    if last_id >= rows:
        messages.warn(
            WarningCode.STALE_CONFIG,
            f"the tokenizer of {source.companions.folder} has ids up to {last_id:,}, and the "
            f"embedding has only {rows:,} rows",
        )


def refuse_broken_ties(
    source: Checkpoint,
    config: Mapping[str, Any],
    weights: Sequence[Weight],
    store: Store,
    session: Session,
) -> None:
    """Raise UsageError if the config ties two weights that differ. A loader may lose one."""
    from ckptscope.compare.matches import Match
    from ckptscope.compare.measuring import Measurer
    from ckptscope.compare.pairs import Status, compare_pair

    measurer = Measurer(store, session)
    for original, copy in _tied_pairs(config, weights):
        if compare_pair(Match(original, copy), measurer).status is Status.CHANGED:
            path = source.companions.path(CONFIG)
            raise UsageError(
                f"{path} ties {copy.name} to {original.name}, and in the output they would differ",
                f"give a config whose {TIE_SETTING} is false, or leave one out with --exclude",
            )


def _tied_pairs(
    config: Mapping[str, Any], weights: Sequence[Weight]
) -> Iterator[tuple[Weight, Weight]]:
    """Yield each of these weights that the config's class ties, after its original."""
    from ckptscope.model.classes import built, class_config
    from ckptscope.model.placement import place
    from ckptscope.model.ties import tied_groups

    known = class_config(config)
    architecture = built(known) if known else None
    if architecture is None:
        return
    tensors = {weight.name: weight.values._replace(name=weight.name) for weight in weights}
    groups = tied_groups(architecture, leave_head=config.get(TIE_SETTING) is False)
    for original, *copies in place(list(tensors.values()), "", architecture, groups, set()).ties:
        for copy in copies:
            yield Weight.of(tensors[original]), Weight.of(tensors[copy])
