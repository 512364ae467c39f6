"""Guards a conversion with `--adapter` against merges that would give another model."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

from ckptscope.checks.non_finite import non_finite_findings
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.plan import wanted_dtype
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.weights import Weight
from ckptscope.scan.delta_fit import delta_fit_once_rounded
from ckptscope.scan.distance import DeltaFit
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.sources.session import Session
from ckptscope.transforms.adapters import LEAST_KEPT, FittedAdapter, share_kept
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.userfiles.presets import ConvertPreset
from ckptscope.values.store import Store

_MOST_NON_FINITE = 3  # tensors to warn of


def base_among(components: Mapping[str, Checkpoint]) -> Checkpoint:
    """Return the one checkpoint that an adapter is merged into. Raise UsageError for several."""
    if len(components) > 1:
        message = f"--adapter takes one model as its base, and this has {some_of(list(components))}"
        raise UsageError(message, "take one of them with --state-key")
    (base,) = components.values()
    return base


def refuse_unmergeable(adapter: FittedAdapter, base: Checkpoint, dequantize: bool) -> None:
    """Raise UsageError where an adapter fits its base, and still can't be merged as asked."""
    if not adapter.has_scale:
        raise UsageError(
            f"the scale of {adapter.path} is unknown: it has no config and no stored alpha",
            "put its adapter_config.json beside it, or give alpha / rank as --adapter-scale",
        )
    quantized = {weight.name.removeprefix(base.prefix) for weight in base.quantized}
    if not dequantize and not quantized.isdisjoint(adapter.tensors):
        message = f"{base.manifest.path} is quantized where the adapter changes it"
        raise UsageError(message, "add --dequantize")


def warn_of_adapter(adapter: FittedAdapter, session: Session, messages: Messages) -> None:
    """Warn of what an adapter has that isn't merged, isn't described, or isn't finite."""
    for reason in adapter.left_out:
        messages.warn(WarningCode.NOT_MERGED, f"not merged: {reason}")
    if adapter.new_heads:
        messages.warn(
            WarningCode.STALE_CONFIG,
            f"the config doesn't describe the adapter's {some_of(adapter.new_heads, 2)}: set its "
            "class and labels when loading",
        )
    _note_task_head(adapter, messages)
    non_finite = non_finite_findings(adapter.checkpoint, session)
    for finding in non_finite[:_MOST_NON_FINITE]:
        messages.warn(WarningCode.NON_FINITE, finding.message)


def _note_task_head(adapter: FittedAdapter, messages: Messages) -> None:
    head = adapter.task_head
    if head is None:
        return
    if "architectures" in head.config_changes:
        messages.note(f"the merged model's class is {head.class_name}")
    if head.has_unnamed_labels:
        labels = plural(len(head.config_changes["id2label"]), "label")
        messages.note(f"no file names its {labels}, so id2label in its config only numbers them")


def check_place_of_merge(
    adapter: FittedAdapter, destination: Destination, messages: Messages
) -> None:
    """Refuse a folder in which the merged weights would be misread, and say what else they need."""
    reason = "so transformers would apply that adapter on top of the merged weights"
    destination.refuse_leftovers([ADAPTER_CONFIG], reason)
    changes = adapter.config_changes
    if changes and "config.json" not in destination.companion_names:
        settings = " and ".join(
            f"{key} to {clip(json.dumps(value), 80)}" for key, value in changes.items()
        )
        messages.warn(WarningCode.STALE_CONFIG, f"in the config for these weights, set {settings}")


def check_rounding(
    merged: Sequence[Weight],
    adapter: FittedAdapter,
    rules: ConvertPreset,
    store: Store,
    session: Session,
    messages: Messages,
) -> None:
    """Refuse a merge whose update would mostly be lost to rounding, unless a dtype was chosen.

    `merged` is what the adapter's `merge_into` returned.
    """
    measurements, dtypes = [], []
    for weight in merged:
        dtype = wanted_dtype(weight.dtype, weight, rules)
        if weight.baseline and dtype.bits < weight.dtype.bits:
            kernel = partial(delta_fit_once_rounded, dtype=dtype)
            inputs = (Input(weight.values, store), Input(weight.baseline.values, store))
            measurements.append(Measurement(kernel, inputs, DeltaFit()))
            dtypes.append(dtype)
    if not measurements:
        return

    results = scan("trying the merge", measurements, session)
    # Values that can't be read will stop the writing, with their own message.
    kept = share_kept([result for result in results if isinstance(result, DeltaFit)])
    if kept >= LEAST_KEPT:
        return
    dtype = dtypes[0]
    message = f"the update of {adapter.path} is too small for {dtype}, which keeps {kept:.0%} of it"
    if not (rules.dtype or rules.dtypes):
        hint = (
            f"add --dtype float32 to keep it, or --dtype {dtype} to accept the loss; or load the "
            "adapter without merging it"
        )
        raise UsageError(message, hint)
    messages.warn(WarningCode.UPDATE_LOST, message)
