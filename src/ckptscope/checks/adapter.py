"""An adapter against its own config, against a base, and whether it does anything."""

from collections.abc import Collection, Iterable, Iterator

from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.adapters.adapter import Adapter, Fault
from ckptscope.model.adapters.merging import merge
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.names import layer_of
from ckptscope.sources.session import Session
from ckptscope.values.store import Store


def audit_adapter(
    checkpoint: Checkpoint, adapter: Adapter, quick: bool, session: Session
) -> Outcome:
    label = checkpoint.manifest.path
    if adapter.not_applied:
        return Outcome(
            [], [finding("not-checked", f"{label}: its updates, since {adapter.not_applied}")]
        )
    findings = [*_mismatches(label, adapter.faults), *_unloadable_names(label, adapter)]
    checked = [
        f"the halves of {plural(len(adapter.targets), 'update')}"
        + (", against its config" if adapter.config else "")
    ]
    if not adapter.targets:
        findings.append(finding("no-tensors", f"{label} holds no updates: the adapter is empty"))
    if not adapter.has_scale:
        findings.append(
            finding(
                "not-checked",
                f"{label}: its scale, which is unknown with no config and no stored alpha",
            )
        )
    if not quick and adapter.updates:
        idle = _idle_modules(adapter, checkpoint.store, session)
        checked.append(
            "that its updates are not zero"
            + (f", though {len(idle):,} are: {some_of(collapsed_names(idle))}" if idle else "")
        )
        if len(idle) == len(adapter.updates):
            checked.pop()
            others = adapter.whole or any(update.magnitude for update in adapter.updates)
            effect = (
                "only its other tensors can have an effect"
                if others
                else "the adapter changes nothing"
            )
            findings.append(
                finding(
                    "untrained-adapter",
                    f"{label}: every update is zero, as before training; {effect}",
                )
            )
    return Outcome(checked, findings)


def check_fit(label: str, adapter: Adapter, base: Checkpoint | None) -> Outcome:
    if base is None:
        return Outcome(
            [], [finding("not-checked", f"{label}: whether it fits its base; --base names one")]
        )
    merged = merge(adapter, base.model)
    faults, not_checked = merged.faults, merged.not_checked
    if not (faults or not_checked):
        faults = list(_uncovered(adapter, base, merged.tensors))
    notes = [
        finding("not-checked", f"{label}: whether all of it fits the base, since {reason}")
        for reason in not_checked
    ]
    checked = (
        f"{plural(len(adapter.updates), 'target')}, against the shapes in {base.manifest.path}"
    )
    return Outcome([] if not_checked else [checked], [*_mismatches(label, faults), *notes])


def _mismatches(label: str, faults: Iterable[Fault]) -> list[Finding]:
    return [
        finding("adapter-mismatch", f"{label}: {message}", tensors=names)
        for message, names in faults
    ]


def _unloadable_names(label: str, adapter: Adapter) -> Iterator[Finding]:
    """PeftModel passes over names that don't start as its own do, and then changes nothing."""
    if "peft_type" not in adapter.config or not adapter.updates:
        return
    extra, root, _ = adapter.updates[0].down.name.partition("base_model.")
    if not root:
        message = (
            f"{label}: its names lack `base_model.model.`, so PeftModel would load none of them"
        )
        yield finding("loader-refuses", message, "add that prefix, with `ckptscope convert --map`")
    elif extra:
        message = f"{label}: its names start with `{extra}`, so PEFT would load none of them"
        yield finding(
            "adapter-mismatch", message, f"`ckptscope convert --strip-prefix {extra}` removes it"
        )


def _uncovered(adapter: Adapter, base: Checkpoint, covered: Collection[str]) -> Iterator[Fault]:
    """What its config asks for, the base has, and the adapter lacks: as for a shallower model."""
    is_partial = any(
        adapter.config.get(key) is not None for key in ("layers_to_transform", "exclude_modules")
    )
    stacks = {layer.stack for layer in map(layer_of, covered) if layer and not is_partial}
    depth = (
        base.model.settings.text.number("num_hidden_layers") or 0
    )  # any beyond it only predict ahead

    def is_wanted(module: str) -> bool:
        layer = layer_of(module)
        if layer is None:
            return adapter.names("modules_to_save", module)
        # transformers stacks experts, so that they are no modules to target.
        return (
            layer.stack in stacks
            and layer.number < depth
            and "expert" not in module
            and adapter.is_target(module)
        )

    weights = (
        t.name
        for t in base.model.tensors
        if t.name.endswith(".weight") and len(t.shape) > 1 and not t.alias_of
    )
    if lacking := [
        module
        for name in weights
        if name not in covered and is_wanted(module := name.removesuffix(".weight"))
    ]:
        yield Fault(
            f"it lacks {plural(len(lacking), 'module')} of the base that its config names: "
            f"{some_of(collapsed_names(lacking))}"
        )


def _idle_modules(adapter: Adapter, store: Store, session: Session) -> list[str]:
    from ckptscope.scan.finiteness import Finiteness, finiteness
    from ckptscope.scan.passes import Input, Measurement, scan

    halves = [half for update in adapter.updates for half in (update.down, update.up)]
    results = scan(
        "checking updates",
        [Measurement(finiteness, (Input(half, store),), Finiteness()) for half in halves],
        session,
    )
    return [
        update.module
        for update, *found in zip(adapter.updates, results[::2], results[1::2], strict=True)
        if Finiteness() in found or update.scale == 0
    ]
