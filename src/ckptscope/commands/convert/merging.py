"""`--adapter`: the tensors on their way out, with an adapter merged into them."""

import json
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import islice

from ckptscope.checks.non_finite import check_numbers
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.outgoing import Change, Outgoing, stored_float
from ckptscope.commands.convert.plan import wanted_dtype
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.core.dtypes import DTYPES, main_float_dtype
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.loading.adapters import Applied
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.adapters.merging import LEAST_KEPT, Merged
from ckptscope.scan.delta_fit import delta_fit_once_rounded
from ckptscope.scan.distance import DeltaFit
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.sources.session import Session
from ckptscope.userfiles.convert_presets import ConvertPreset
from ckptscope.values.store import Store


def with_adapter(
    items: Sequence[Outgoing], applied: Applied, base: Checkpoint, dequantize: bool
) -> list[Outgoing]:
    """Return the base's tensors with the adapter's updates, and then those that it adds."""
    _refuse_unmergeable(applied, base, dequantize)
    stored = {tensor.name for tensor in base.model.tensors}
    sizes = ((item.stored.dtype, item.stored.elements) for item in items)
    usual_dtype = DTYPES.get(main_float_dtype(sizes) or "")
    added = [
        Outgoing(name, values, values, dtype=usual_dtype if stored_float(values) else None)
        for name, (values, *_) in applied.tensors.items()
        if name not in stored
    ]
    results = []
    for item in (*items, *added):
        if merged := applied.tensors.get(item.name):
            detail = _detail(merged, applied.checkpoint.manifest.path)
            item = item.changed(Change.MERGED, detail, merged.values)._replace(
                dtype=item.dtype or stored_float(item.stored)
            )
        results.append(item)
    return results


def _refuse_unmergeable(applied: Applied, base: Checkpoint, dequantize: bool) -> None:
    if not applied.adapter.has_scale:
        raise UsageError(
            f"the scale of {applied.checkpoint.manifest.path} is unknown: it has no config and no "
            "stored alpha",
            "put its adapter_config.json beside it, or give alpha / rank as --adapter-scale",
        )
    quantized = {weight.name.removeprefix(base.prefix) for weight in base.quantized}
    if not dequantize and not quantized.isdisjoint(applied.tensors):
        raise UsageError(
            f"{base.manifest.path} is quantized where the adapter changes it", "add --dequantize"
        )
    if base.manifest.state_key != base.model.weights_entry:
        raise UsageError("--adapter goes by the model's own names", "drop --all and --state-key")


def _detail(merged: Merged, adapter: str) -> str:
    if merged.origin:
        return f"plus the update of {adapter}"
    return f"untied, for {adapter}" if merged.is_untied else f"saved whole in {adapter}"


def check_rounding(
    merged: Sequence[Outgoing],
    applied: Applied,
    rules: ConvertPreset,
    store: Store,
    session: Session,
    remarks: Remarks,
) -> None:
    """Refuse a merge whose update would mostly be lost to rounding, unless a dtype was chosen.

    `merged` is what `with_adapter` returned.
    """
    measurements, dtypes = [], []
    for item in merged:
        origin = applied.tensors[item.name].origin if item.name in applied.tensors else None
        dtype = wanted_dtype(item.values.dtype, item, rules)
        if origin and dtype.bits < item.values.dtype.bits:
            kernel = partial(delta_fit_once_rounded, dtype=dtype)
            inputs = (Input(item.values, store), Input(origin, store))
            measurements.append(Measurement(kernel, inputs, DeltaFit()))
            dtypes.append(dtype)
    found = scan("trying the merge", measurements, session) if measurements else []
    # Values that can't be read will stop the writing, with their own message.
    readable = (result for result in found if isinstance(result, DeltaFit))
    kept = reduce(DeltaFit.merged, readable, DeltaFit()).multiple
    if kept is None or kept >= LEAST_KEPT:
        return
    message = (
        f"the update of {applied.checkpoint.manifest.path} is too small for {dtypes[0]}, which "
        f"keeps {max(0, kept):.0%} of it"
    )
    if not (rules.dtype or rules.dtypes):
        hint = (
            f"add --dtype float32 to keep it, or --dtype {dtypes[0]} to accept the loss; or load "
            "the adapter without merging it"
        )
        raise UsageError(message, hint)
    remarks.warnings.append(message)


def check_place_of_merge(applied: Applied, destination: Destination, remarks: Remarks) -> None:
    """Refuse a folder in which the merged weights would be misread, and say what else they need."""
    destination.refuse_leftovers(
        [ADAPTER_CONFIG], "so transformers would apply that adapter on top of the merged weights"
    )
    if applied.config_changes and "config.json" not in destination.companion_names:
        settings = (
            f"{key} to {json.dumps(value)}" for key, value in applied.config_changes.items()
        )
        remarks.warnings.append(f"in the config for these weights, set {' and '.join(settings)}")


def warnings_about(applied: Applied, session: Session) -> Iterator[str]:
    adapter = applied.checkpoint
    yield from (f"not merged: {reason}" for reason in applied.left_out)
    if applied.new_heads:
        yield (
            f"the config doesn't describe the adapter's {some_of(applied.new_heads, 2)}: set its "
            "class and labels when loading"
        )
    findings = check_numbers(adapter, adapter.store, session).findings
    yield from islice((item.message for item in findings if item.code == "non-finite"), 3)
