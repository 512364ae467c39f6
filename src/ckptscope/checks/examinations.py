"""Everything that `check` does to one checkpoint, in order."""

from collections.abc import Iterator

from ckptscope.checks.adapter import audit_adapter, check_fit
from ckptscope.checks.config.audit import audit_config
from ckptscope.checks.folder import check_files, check_named_hashes
from ckptscope.checks.quantization import check_quantization
from ckptscope.checks.tokenizer import audit_tokenizer
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.companions import Companions
from ckptscope.loading.discovery import TRAINER_STATE
from ckptscope.loading.names import loader_name
from ckptscope.model.findings import Outcome, finding
from ckptscope.model.words import plural
from ckptscope.sources.session import Session

# Files that a loader reads, and that therefore must be sound if they are there.
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "adapter_config.json",
)


def examine(
    checkpoint: Checkpoint, quick: bool, session: Session, base: Checkpoint | None = None
) -> Iterator[Outcome]:
    """With `quick`, no tensor's values are read but those of a few tiny ones.

    `base` is the model that an adapter must fit.
    """
    contents, label = checkpoint.contents, checkpoint.manifest.path
    if checkpoint.manifest.unreadable:
        return
    yield Outcome([f"the headers of {plural(len(contents.tensors), 'tensor')}"], [])
    if (imports := contents.details.get("imports")) is not None:
        message = (
            f"{label}: whether its pickle is safe to load; a list of known dangers can't prove that"
        )
        scanned = f"the pickle's {plural(len(imports), 'import')}, against known dangers"
        yield Outcome([scanned], [finding("not-checked", message)])
    yield check_files(checkpoint)
    yield check_quantization(label, checkpoint.annotations.quantization.weights)
    if adapter := checkpoint.adapter:
        yield audit_adapter(checkpoint, adapter, quick, session)
        yield check_fit(label, adapter, base)
    else:
        yield from _audit(checkpoint, quick, session)
    yield _companion_faults(checkpoint.companions)
    if quick:
        message = f"{label}: values, checksums and graphs, since --quick reads headers only"
        yield Outcome([], [finding("not-checked", message)])
    else:
        from ckptscope.checks.checksums import check_checksums
        from ckptscope.checks.non_finite import check_numbers
        from ckptscope.scan.crc import CrcLog

        log = CrcLog(checksums := contents.recorded_checksums())
        yield check_numbers(checkpoint, log.watching(checkpoint.store), session)
        named = check_named_hashes(checkpoint.files.locations, session)
        yield named
        if checksums or not named.checked:  # else it would say that a flipped bit goes unseen
            yield check_checksums(checkpoint, checksums, log, session)
    if checkpoint.format.check and contents.main:
        yield checkpoint.format.check(checkpoint.store.open(contents.main), contents, quick)


def _audit(checkpoint: Checkpoint, quick: bool, session: Session) -> Iterator[Outcome]:
    """The model against what describes it. A config is only for the file that a loader takes."""
    label, companions, is_gguf = (
        checkpoint.manifest.path,
        checkpoint.companions,
        checkpoint.format.is_llama_cpp,
    )
    name = companions.checkpoint.name if companions.checkpoint else ""
    if (
        not checkpoint.contents.tensors
        or not checkpoint.format.has_values
        or TRAINER_STATE.fullmatch(name)
    ):
        return
    if (
        checkpoint.contents.partial
        or checkpoint.contents.promised
        or any(item.code == "empty-tensors" for item in checkpoint.manifest.findings)
    ):
        skipped = "some tensors are missing"
    elif is_gguf or (checkpoint.config and loader_name(name)):
        skipped = None
        yield audit_config(checkpoint, quick, session)
        yield audit_tokenizer(checkpoint)
    else:
        skipped = (
            "no loader would take this file for the config's model"
            if checkpoint.config
            else "no config.json lies beside it"
        )
    if skipped:
        yield Outcome(
            [], [finding("not-checked", f"{label}: its config and tokenizer, since {skipped}")]
        )


def _companion_faults(companions: Companions) -> Outcome:
    if not (companions.checkpoint and loader_name(companions.checkpoint.name)):
        return Outcome([], [])
    for name in _DESCRIPTIONS:
        companions.json(name)
    for name in ("merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"):
        companions.data(name)
    return Outcome([], list(companions.faults.values()))
