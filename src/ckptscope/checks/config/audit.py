"""Runs the rules about a config, and says which of them could judge."""

from collections.abc import Iterator, Sequence

from ckptscope.checks.config.architectures import exceptions_for, skips
from ckptscope.checks.config.ends import ends, positions
from ckptscope.checks.config.layers import layer_counts, whole_layers
from ckptscope.checks.config.sizes import flat_pieces, sizes
from ckptscope.checks.config.subject import Judgement, Subject
from ckptscope.checks.config.vocabulary import absent_head, stored_twice, vocabulary
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.model import Model
from ckptscope.model.settings.record import Settings
from ckptscope.model.stacks import divide, stacks_of
from ckptscope.sources.session import Session

_RULES = (layer_counts, whole_layers, sizes, flat_pieces, vocabulary, ends, positions)
# What a model is expected to be judged on, where its settings state it.
_EXPECTED = {
    "layers": "num_hidden_layers",
    "hidden size": "hidden_size",
    "feed-forward size": "intermediate_size",
    "heads": "num_attention_heads",
    "experts": "num_experts",
    "vocabulary": "vocab_size",
}


def audit_config(checkpoint: Checkpoint, quick: bool, session: Session) -> Outcome:
    label, settings = checkpoint.manifest.path, checkpoint.model.settings
    model = checkpoint.model
    source = model.convention.settings_source
    judgements = list(_judgements(model))
    findings = list(
        _dtype_findings(label, settings, checkpoint.manifest.tensors, bool(checkpoint.quantized))
    )
    if not skips(settings, "output head"):
        if absent := absent_head(model):
            judgements.append(("output head", absent))
        if (pair := stored_twice(model)) and quick:
            findings.append(
                finding("not-checked", f"{label}: whether its tied head equals the embedding")
            )
        elif pair:
            judgements.append(("output head", _tied_head(source, *pair, checkpoint, session)))
    findings += [
        finding("config-mismatch", f"{label}: {item.mismatch}", tensors=item.tensors)
        for _, item in judgements
        if item.mismatch
    ]
    judged = dict.fromkeys(name for name, _ in judgements)
    unjudged = [
        name
        for name, key in _EXPECTED.items()
        if settings.text.number(key) and not any(name in done for done in judged)
    ]
    if unjudged or not judged:
        what = (
            f"what {source} says of the {', '.join(unjudged)}"
            if unjudged
            else f"{source} against the weights"
        )
        findings.append(finding("not-checked", f"{label}: {what}, since no rule fits this model"))
    return Outcome(
        [f"{source} against the weights: {', '.join(judged)}"] if judged else [], findings
    )


def _judgements(model: Model) -> Iterator[tuple[str, Judgement]]:
    source, settings, tensors = model.convention.settings_source, model.settings, model.tensors
    for path, part, own in divide(settings, tensors):
        subject = Subject(
            source,
            path,
            part,
            own,
            stacks_of(own),
            exceptions_for(settings) | exceptions_for(part),
            model.is_head_tied,
        )
        for rule in _RULES:
            yield from rule(subject)


def _tied_head(
    source: str, embedding: Tensor, head: Tensor, checkpoint: Checkpoint, session: Session
) -> Judgement:
    from ckptscope.scan.distance import Distance, distance
    from ckptscope.scan.passes import Input, Measurement, scan

    inputs = (Input(embedding, checkpoint.store), Input(head, checkpoint.store))
    (found,) = scan("comparing the head", [Measurement(distance, inputs, Distance())], session)
    if not isinstance(found, Distance) or not found.differing or found.roundings:
        return Judgement(matched=isinstance(found, Distance))
    mismatch = (
        f"{source} ties the output head to the embedding (tie_word_embeddings), but {head.name} "
        f"and {embedding.name} differ; a loader may discard the head"
    )
    return Judgement(mismatch=mismatch, tensors=[head.name, embedding.name])


def _dtype_findings(
    label: str, settings: Settings, tensors: Sequence[Tensor], is_quantized: bool
) -> Iterator[Finding]:
    stated, actual = (
        settings.values.get("dtype"),
        main_float_dtype((t.dtype, t.elements) for t in tensors),
    )
    if isinstance(stated, str) and actual and stated != actual and not is_quantized:
        message = (
            f"{label}: config.json gives the dtype {clip(stated, 40)}, and the weights are {actual}"
        )
        yield finding("settings-differ", message, "a loader that follows the config will cast them")
