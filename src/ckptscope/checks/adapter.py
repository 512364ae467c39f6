"""An adapter against its own config, against a base, and whether it does anything."""

from collections.abc import Iterable, Iterator

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.findings import Finding, Outcome, finding
from ckptscope.model.words import plural, some_of
from ckptscope.semantics.adapters.adapter import Adapter, Fault
from ckptscope.semantics.folding import folded_names
from ckptscope.semantics.layers import layer_of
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
    findings = _mismatches(label, adapter.faults)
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
            + (f", though {len(idle):,} are: {some_of(folded_names(idle))}" if idle else "")
        )
        if len(idle) == len(adapter.updates):
            checked.pop()
            effect = (
                "only its modules saved whole have an effect"
                if adapter.whole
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
    _, _, faults, not_checked = base.merged_with(adapter)
    faults = faults or list(_uncovered_layers(adapter, base))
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


def _uncovered_layers(adapter: Adapter, base: Checkpoint) -> Iterator[Fault]:
    """An adapter for a shallower model of the same width finds each of its targets."""
    depth = base.settings.text.number("num_hidden_layers")
    if not depth or any(
        adapter.config.get(key) is not None for key in ("layers_to_transform", "exclude_modules")
    ):
        return
    layers = list(filter(None, map(layer_of, adapter.targets)))
    stacks, last = (
        {layer.stack for layer in layers},
        max((layer.number for layer in layers), default=depth),
    )
    beyond = [f"{layer.stack}{depth - 1}.{layer.part}" for layer in layers if last < depth - 1]
    names = {tensor.name for tensor in base.model_tensors} if beyond else set()
    if len(stacks) == 1 and any(
        adapter.names("target_modules", module) and f"{module}.weight" in names for module in beyond
    ):
        yield Fault(
            f"it has updates for {plural(last + 1, 'layer')}, and its config targets all "
            f"{depth:,} of the base's"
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
