"""`--adapter`: the tensors on their way out, with an adapter merged into them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ckptscope.checks.non_finite import check_numbers
from ckptscope.commands.convert.outgoing import Change, Outgoing, stored_float
from ckptscope.loading.adapters import Applied
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.dtypes import DTYPES, main_float_dtype
from ckptscope.model.errors import UsageError
from ckptscope.model.words import some_of
from ckptscope.sources.session import Session


def with_adapter(
    items: Sequence[Outgoing], applied: Applied, base: Checkpoint, dequantize: bool
) -> list[Outgoing]:
    path = applied.checkpoint.manifest.path
    if not applied.adapter.has_scale:
        raise UsageError(
            f"the scale of {path} is unknown: it has no config and no stored alpha",
            "put its adapter_config.json beside it, or give alpha / rank as --adapter-scale",
        )
    is_quantized = any(
        weight.name.removeprefix(base.prefix) in applied.tensors for weight in base.quantized
    )
    if is_quantized and not dequantize:
        raise UsageError(
            f"{base.manifest.path} is quantized where the adapter changes it", "add --dequantize"
        )
    if base.manifest.state_key != base.annotations.weights_entry:
        raise UsageError("--adapter goes by the model's own names", "drop --all and --state-key")
    known = {tensor.name for tensor in base.model_tensors}
    usual = DTYPES.get(
        main_float_dtype((item.stored.dtype, item.stored.elements) for item in items) or ""
    )
    added = [
        Outgoing(name, values, values, dtype=usual if stored_float(values) else None)
        for name, (values, *_) in applied.tensors.items()
        if name not in known
    ]

    def merged(item: Outgoing) -> Outgoing:
        if item.name not in applied.tensors:
            return item
        values, origin, _ = applied.tensors[item.name]
        detail = f"plus the update of {path}" if origin else f"saved whole in {path}"
        return item.changed(Change.MERGED, detail, values)._replace(
            dtype=item.dtype or stored_float(item.stored)
        )

    return list(map(merged, [*items, *added]))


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
