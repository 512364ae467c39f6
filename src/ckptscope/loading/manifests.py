"""Builds a checkpoint's manifest, of the tensors that the user's options select."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.core.findings import Finding, worst_first
from ckptscope.core.manifest import Manifest, Recount
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import stated_architecture
from ckptscope.loading.options import Loading, globs_of
from ckptscope.model import parameters, selection
from ckptscope.model.model import Model
from ckptscope.model.training.trainer_state import without_lone_averages

# Gives a checkpoint's findings, from the tensors that are its model's weights.
FindFaults = Callable[[Sequence[Tensor]], Iterable[Finding]]


class Selected(NamedTuple):
    """The outcome of a selection.

    Attributes:
        manifest: The tensors that were selected.
        unselected: Those that `include` and `exclude` left out.
        unmatched_globs: The globs of those options that match no tensor.
    """

    manifest: Manifest
    unselected: list[Tensor]
    unmatched_globs: list[str]


def select(model: Model, options: Loading, find_faults: FindFaults) -> Selected:
    """Select among a model's tensors, and count the parameters in those.

    Raises:
        UsageError: The options contradict each other, or name an entry that isn't there.
    """
    contents = model.contents
    entry = _entry_of_weights(model, options)
    listed = model.tensors_under(entry)
    findings = list(find_faults(listed))
    if options.get("all"):
        entry = None
        listed = contents.tensors
    prefix = selection.prefix_of(entry)

    recounts: Mapping[str, Recount] = model.recounts
    if options.get("dequantize") and model.quantization.weights:
        listed = _as_floats(listed, prefix, model)
        recounts = _recounts_as_floats(model)

    chosen, unselected = _matching(listed, options)
    tensors = selection.with_aliases(chosen)
    trainer_state = without_lone_averages(model.trainer_state, listed, prefix)
    recounts = parameters.recounts_among(tensors, prefix, recounts, trainer_state, model.ties)
    manifest = Manifest(
        path=contents.label,
        format=contents.format,
        files=tuple(contents.files),
        tensors=tensors,
        totals=parameters.total(tensors, recounts, contents.partial),
        metadata=contents.metadata,
        findings=worst_first(_without_prefix(item, prefix) for item in findings),
        details=_details_of(model),
        state_key=entry,
        recounts=recounts,
    )
    return Selected(manifest, unselected, _unmatched_globs(listed, options))


def manifest_of_absent(path: str, *causes: Finding) -> Manifest:
    """Return the manifest of a checkpoint that should be there, and isn't."""
    return Manifest(
        path=path,
        format=None,
        files=(),
        tensors=(),
        totals=parameters.total((), {}, False),
        metadata={},
        findings=causes,
        details={},
        state_key=None,
        recounts={},
    )


def _entry_of_weights(model: Model, options: Loading) -> str | None:
    state_key = options.get("state_key")
    if state_key and options.get("all"):
        raise UsageError("--all and --state-key contradict each other", "give one of them")
    if state_key and model.contents.tensors:  # where damage left none, that is the thing to say
        return state_key
    return model.weights_entry


def _as_floats(tensors: Sequence[Tensor], prefix: str, model: Model) -> list[Tensor]:
    from ckptscope.model.weights import float_weights

    return [weight.tensor for weight in float_weights(tensors, prefix, model.quantization)]


def _recounts_as_floats(model: Model) -> dict[str, Recount]:
    """Return the recounts that still hold once the quantized weights are decoded."""
    weights = model.quantization.weights
    decodable = {weight.packed.name for weight in weights if weight.fault() is None}
    return {name: recount for name, recount in model.recounts.items() if name not in decodable}


def _matching(tensors: Sequence[Tensor], options: Loading) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Return the tensors that `include` and `exclude` select, and the others."""
    include = globs_of(options.get("include"))
    exclude = globs_of(options.get("exclude"))
    component = options.get("component")
    if not component:
        return selection.matching(tensors, include, exclude)

    is_included = selection.glob_matcher(include or ["*"])
    is_excluded = selection.glob_matcher(exclude)
    chosen = []
    others = []
    for tensor in tensors:
        names = _spellings(tensor, component)
        if any(map(is_included, names)) and not any(map(is_excluded, names)):
            chosen.append(tensor)
        else:
            others.append(tensor)
    return chosen, others


def _unmatched_globs(tensors: Sequence[Tensor], options: Loading) -> list[str]:
    globs = globs_of(options.get("include")) + globs_of(options.get("exclude"))
    component = options.get("component")
    names = (name for tensor in tensors for name in _spellings(tensor, component))
    return selection.unmatched(globs, names)


def _spellings(tensor: Tensor, component: str | None) -> list[str]:
    """Return the names by which a glob may match a tensor."""
    names = [tensor.name, tensor.label]
    if component:
        names += [f"{component}.{name}" for name in names]
    return names


def _details_of(model: Model) -> dict[str, Any]:
    architecture = stated_architecture(model.contents.metadata, model.config_if_readable)
    if not architecture:
        return dict(model.contents.details)
    return {"architecture": architecture} | model.contents.details


def _without_prefix(item: Finding, prefix: str) -> Finding:
    if not prefix:
        return item
    return item._replace(tensors=tuple(name.removeprefix(prefix) for name in item.tensors))
