"""Finds what a conversion should warn of in its source, its names and its casts."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ckptscope.commands.convert.conversion import WrittenTensor
from ckptscope.commands.convert.plan import matches_glob
from ckptscope.core.errors import UsageError
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.steps import StepKind
from ckptscope.core.tensors import Tensor, Wrapped
from ckptscope.formats.onnx.neighbours import SCOPE_ALONE
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.gguf_converter import is_changed
from ckptscope.model.name_lists import names_text
from ckptscope.model.quantization.records import how_to_decode
from ckptscope.model.weights import Weight
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.scan.underflow import Underflow
from ckptscope.sources.session import Session
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.transforms.naming import Namer
from ckptscope.userfiles.presets import ConvertPreset, listed
from ckptscope.userfiles.renames import Renames
from ckptscope.values.store import Store

_MOST_UNCERTAIN_FAMILIES = 20
_MOST_QUOTED = 5  # of the warnings that stop a strict conversion


def warn_of_source(checkpoint: Checkpoint, messages: Messages) -> None:
    """Warn of a checkpoint's own findings, and of the tensors that aren't written as they are."""
    for finding in checkpoint.manifest.findings:
        if finding.severity is not Severity.NOTE:
            messages.warn(WarningCode.FINDING, finding.message)
    for message in checkpoint.passed_over():
        messages.warn(WarningCode.ENTRY_PASSED_OVER, message)
    for tensor in checkpoint.manifest.tensors:
        if isinstance(tensor.assembly, Wrapped):
            message = f"{tensor.name} is a tensor subclass, and was written as its parts"
            messages.warn(WarningCode.TENSOR_SUBCLASS, message)


def warn_of_quantized(checkpoint: Checkpoint, is_cast: bool, messages: Messages) -> None:
    """Say that quantized weights are copied as stored. With `--dtype`, that is a warning."""
    copied = [weight for weight in checkpoint.quantized if not weight.is_always_decoded]
    if not copied:
        return
    schemes = some_of(dict.fromkeys(weight.label for weight in copied))
    which = f"{plural(len(copied), 'quantized weight')} ({schemes}) and their scales"
    remedy = how_to_decode(copied)
    if is_cast:
        messages.warn(WarningCode.STILL_QUANTIZED, f"--dtype leaves {which} as they are; {remedy}")
    else:
        messages.note(f"{which} are copied as stored; {remedy}")


def warn_of_globs(
    components: Collection[Checkpoint], rules: ConvertPreset, messages: Messages
) -> None:
    """Warn of each of the user's globs that matches no tensor of any component."""
    unmatched = set.intersection(*(set(checkpoint.unmatched_globs) for checkpoint in components))
    # A preset's globs are for a family of models, and needn't all match each one.
    unmatched -= {*listed(rules.include), *listed(rules.exclude)}
    for glob in sorted(unmatched):
        message = f"{glob} matches no tensor; a glob must match a whole name"
        messages.warn(WarningCode.UNMATCHED, message)


def warn_of_kept_dtypes(
    weights: Sequence[Weight], globs: Sequence[str], messages: Messages
) -> None:
    """Warn of each glob of `--keep-dtype` that matches no tensor of the output."""
    for glob in globs:
        if not any(matches_glob(weight, glob) for weight in weights):
            message = f"--keep-dtype {glob} matches no tensor; a glob must match a whole name"
            messages.warn(WarningCode.UNMATCHED, message)


def warn_of_other_integers(
    differences: Sequence[Tensor], store: Store, session: Session, messages: Messages
) -> None:
    """Warn of each table of integers on which the sources of an average disagree."""
    measurements = [
        Measurement(finiteness, (Input(tensor, store),), Finiteness()) for tensor in differences
    ]
    differing = []
    for tensor, result in zip(differences, scan("comparing", measurements, session), strict=True):
        if not isinstance(result, Finiteness):
            raise result
        if result.nonzero:
            differing.append(tensor.name)
    if differing:
        names = names_text(dict.fromkeys(differing), 2)
        message = f"the sources have different integers in {names}; the output has the first's"
        messages.warn(WarningCode.NOT_AVERAGED, message)


def warn_of_non_finite_means(weights: Sequence[Weight], messages: Messages) -> None:
    """Warn of those among some weights with NaN or Inf that are averages."""
    if names := [weight.name for weight in weights if weight.has_step(StepKind.AVERAGE)]:
        message = (
            f"the average has NaN or Inf in {names_text(names, 2)}; "
            "`ckptscope check` tells which source has them"
        )
        messages.warn(WarningCode.NON_FINITE, message)


def warn_of_names(namer: Namer, rules: ConvertPreset, renames: Renames, messages: Messages) -> None:
    """Warn of weights that were left out or may be misnamed, and of renames that found nothing."""
    for item in namer.left_out:
        if item.is_weight:
            messages.warn(WarningCode.LEFT_OUT, f"left out {item.name}: {item.reason}")
    for weight in namer.collisions:
        message = f"{weight.stored.name} became {weight.name}: {weight.name_evidence}"
        messages.warn(WarningCode.NAME_COLLISION, message)
    _warn_of_uncertain_names(namer.uncertain, messages)
    if renames.unused:
        message = f"no tensor matches these names in the map: {some_of(renames.unused, 10)}"
        messages.warn(WarningCode.UNMATCHED, message)
    for prefix in listed(rules.strip_prefix):
        if prefix not in namer.stripped_prefixes:
            messages.warn(WarningCode.UNMATCHED, f"no name starts with {prefix}")


def warn_of_gguf_layout(gguf: Checkpoint, weights: Sequence[Weight], messages: Messages) -> None:
    """Say which weights keep the converter's changes. That is a warning if they were renamed."""
    metadata = gguf.manifest.metadata
    changed = [weight for weight in weights if is_changed(weight.stored.name, metadata)]
    if not changed:
        return
    names = names_text([weight.stored.name for weight in changed], 2)
    count = plural(len(changed), "tensor keeps", "tensors keep")
    message = (
        f"{count} llama.cpp's changes, such as permuted Q and K rows "
        f"({names}); --names transformers undoes them"
    )
    if any(weight.has_step(StepKind.RENAME) for weight in changed):
        messages.warn(WarningCode.GGUF_LAYOUT, message)
    else:
        messages.note(message)


def warn_of_underflows(
    underflows: Sequence[tuple[WrittenTensor, Underflow]], messages: Messages
) -> None:
    """Warn of each tensor of which the cast turned much to zero."""
    for tensor, lost in underflows:
        messages.warn(
            WarningCode.UNDERFLOW,
            f"{lost.share:.0%} of the values of {tensor.name} are too small for {tensor.dtype}, "
            "and became zero",
        )


def stop_at_warnings(messages: Messages) -> None:
    """Raise UsageError if there is any warning, as `--strict` asks."""
    if not messages.warnings:
        return
    count = plural(len(messages.warnings), "warning")
    quoted = "; ".join(warning.message for warning in messages.warnings[:_MOST_QUOTED])
    message = f"--strict stops at {count}, so nothing was written: {quoted}"
    raise UsageError(message, "fix that, or drop --strict")


def _warn_of_uncertain_names(doubts: Mapping[str, str], messages: Messages) -> None:
    """Add one remark for each kind of doubt, with the names of each module together."""
    names_by_doubt: dict[str, list[str]] = defaultdict(list)
    for name, doubt in doubts.items():
        names_by_doubt[doubt].append(name)
    for doubt, names in names_by_doubt.items():
        count = plural(len(names), "name is", "names are")
        families = names_text(_by_module(names), _MOST_UNCERTAIN_FAMILIES)
        message = (
            f"{count} uncertain ({families}): {doubt}; "
            "`ckptscope diff --write-map` against the original finds a map of true names"
        )
        if doubt == SCOPE_ALONE:  # with nothing to speak against them, most such names are right
            messages.note(message)
        else:
            messages.warn(WarningCode.UNCERTAIN_NAMES, message)


def _by_module(names: Sequence[str]) -> list[str]:
    """Return the names, with `module.*` in place of several that one module holds."""
    by_module: dict[str, list[str]] = defaultdict(list)
    for name in names:
        module, _, _ = name.rpartition(".")
        by_module[module or name].append(name)
    return [held[0] if len(held) == 1 else f"{module}.*" for module, held in by_module.items()]
