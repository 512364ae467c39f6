"""Rules on an adapter: against its own config, against a base, and whether it does anything."""

from collections.abc import Collection, Iterator

from ckptscope.checks import fixes
from ckptscope.checks.loading.peft.rules import (
    PEFT_ROOT,
    adapter_of,
    has_renamed_base,
    is_for_peft,
    judgement_of,
)
from ckptscope.checks.quick import values_read
from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Passed, Result, Skipped, Undecided, rule
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.model import Model
from ckptscope.model.name_lists import names_text
from ckptscope.model.names import layer_of


def _is_adapter(subject: Subject) -> bool:
    return subject.model.adapter is not None


def _has_updates(subject: Subject) -> bool:
    """Return whether it has updates that are understood. `adapter_method` reports any others."""
    adapter = subject.model.adapter
    if adapter is None or adapter.not_applied:
        return False
    return bool(adapter.updates)


def _has_peft_updates(subject: Subject) -> bool:
    return _has_updates(subject) and "peft_type" in adapter_of(subject).config


@rule("adapter-method", when=_is_adapter)
def adapter_method(subject: Subject) -> Iterator[Result]:
    """An adapter's updates are checked only if ckptscope supports its method."""
    if reason := adapter_of(subject).not_applied:
        yield Skipped(f"its updates, since {reason}")
    else:
        yield Passed()


@rule("adapter-targets", code="no-tensors", needs=adapter_method)
def adapter_targets(subject: Subject) -> Iterator[Result]:
    """An adapter must update at least one module."""
    if not adapter_of(subject).targets:
        yield Failed("it holds no updates: the adapter is empty")
    yield Passed()


@rule("adapter-halves", code="adapter-mismatch", needs=adapter_method, loading=True)
def adapter_halves(subject: Subject) -> Iterator[Result]:
    """Each update must have both of its matrices, in shapes that fit each other and the config."""
    adapter = adapter_of(subject)
    for fault in adapter.faults:
        yield Failed(fault.message, fault.tensors)
    halves = f"the A and B matrices of {plural(len(adapter.targets), 'update')}"
    if adapter.config:
        halves += ", against its config"
    yield Passed(halves)


@rule(
    "peft-root",
    code="loader-refuses",
    remedy="add that prefix, with `ckptscope convert --map`",
    when=_has_peft_updates,
    loading=True,
)
def peft_root(subject: Subject) -> Iterator[Result]:
    """A peft adapter's tensor names must contain `base_model.model.`, or PeftModel skips them."""
    if PEFT_ROOT not in adapter_of(subject).updates[0].down.name:
        yield Failed("its names lack `base_model.model.`, so PeftModel would load none of them")
    yield Passed()


@rule("peft-prefix", code="adapter-mismatch", needs=peft_root, loading=True)
def peft_prefix(subject: Subject) -> Iterator[Result]:
    """A peft adapter's tensor names must have no prefix before `base_model.model.`."""
    first_name = adapter_of(subject).updates[0].down.name
    if prefix := first_name.partition(PEFT_ROOT)[0]:
        message = f"its names start with `{prefix}`, so PEFT would load none of them"
        fix = None
        if all(tensor.name.startswith(prefix) for tensor in subject.contents.tensors):
            fix = fixes.convert_folder(subject.checkpoint, "--strip-prefix", prefix)
        yield Failed(message, remedy="`ckptscope convert --strip-prefix` removes it", fix=fix)
    yield Passed()


@rule("adapter-scale", needs=adapter_method)
def adapter_scale(subject: Subject) -> Iterator[Result]:
    """An adapter's scale is checked only if it has a config or a stored alpha."""
    if adapter_of(subject).has_scale:
        yield Passed()
    else:
        yield Skipped("its scale, which is unknown with no config and no stored alpha")


@rule("adapter-trained", code="untrained-adapter", needs=values_read, when=_has_updates)
def adapter_trained(subject: Subject) -> Iterator[Result]:
    """At least one of an adapter's updates must be nonzero."""
    adapter = adapter_of(subject)
    idle = _idle_modules(adapter, subject)
    if idle is None:
        yield Skipped("whether its updates are zero, since some of them can't be read")
    elif len(idle) == len(adapter.updates):
        effect = "the adapter changes nothing"
        has_magnitudes = any(update.magnitude for update in adapter.updates)
        if adapter.whole or adapter.token_rows or has_magnitudes:
            effect = "only its other tensors can have an effect"
        yield Failed(f"every update is zero, as before training; {effect}")
    elif idle:
        exceptions = f"{len(idle):,} are: {names_text(idle)}"
        yield Passed(f"that its updates are not zero, though {exceptions}")
    else:
        yield Passed("that its updates are not zero")


def _idle_modules(adapter: Adapter, subject: Subject) -> list[str] | None:
    """Return the modules whose update is zero, or None if some half can't be read."""
    # These import NumPy, which --quick does without.
    from ckptscope.checks.non_finite import scan_finiteness
    from ckptscope.scan.finiteness import Finiteness

    all_zero = Finiteness()
    halves = [half for update in adapter.updates for half in (update.down, update.up)]
    results = scan_finiteness("checking updates", halves, subject.checkpoint.store, subject.session)
    if not all(isinstance(result, Finiteness) for result in results):
        return None

    downs, ups = results[::2], results[1::2]
    return [
        update.module
        for update, down, up in zip(adapter.updates, downs, ups, strict=True)
        if all_zero in (down, up) or update.scale == 0
    ]


@rule(
    "adapter-fits-base",
    code="adapter-mismatch",
    other_codes=("unused-weights",),
    when=_is_adapter,
    loading=True,
    asked=lambda subject: subject.base,
)
def adapter_fits_base(subject: Subject) -> Iterator[Result]:
    """An adapter must fit the shapes in `--base`, and cover each module that its config targets."""
    adapter, base = adapter_of(subject), subject.base
    if base is None:
        yield Skipped("whether it fits its base; --base names one")
        return
    if is_for_peft(subject):
        judgement = judgement_of(subject)
        if not judgement.doubt:
            yield from judgement.results
            return
        yield Undecided(judgement.doubt)
        if has_renamed_base(subject):
            return
    yield from _fit_by_names(adapter, base)


def _fit_by_names(adapter: Adapter, base: Checkpoint) -> Iterator[Result]:
    """Yield how an adapter fits the base's file, where no loader's model of that is known."""
    from ckptscope.model.adapters.merging import merge  # which a whole model need not wait for

    merged = merge(adapter, base.model, headers_only=True)
    for fault in merged.faults:
        yield Failed(fault.message, fault.tensors)
    for reason in merged.not_checked:
        yield Skipped(f"whether all of it fits the base, since {reason}")
    if merged.faults or merged.not_checked:
        return

    if lacking := _uncovered_modules(adapter, base.model, merged.tensors):
        modules = f"{plural(len(lacking), 'module')} of the base that its config names"
        yield Failed(f"it lacks {modules}: {names_text(lacking)}")
    targets = plural(len(adapter.updates), "target")
    yield Passed(f"{targets}, against the shapes in {base.manifest.path}")


def _uncovered_modules(adapter: Adapter, base: Model, covered: Collection[str]) -> list[str]:
    """Return what its config names and the base has, but it lacks: as for a shallower model."""
    stacks = _stacks_to_cover(adapter, covered)
    depth = base.settings.text.number("num_hidden_layers") or 0  # later ones predict more tokens

    def is_wanted(module: str) -> bool:
        layer = layer_of(module)
        if layer is None:
            return adapter.names("modules_to_save", module)
        if "expert" in module:  # transformers stacks them, so that they are not modules to target
            return False
        return layer.stack in stacks and layer.number < depth and adapter.is_target(module)

    lacking = []
    for tensor in base.tensors:
        is_matrix = tensor.name.endswith(".weight") and len(tensor.shape) > 1
        if is_matrix and not tensor.alias_of and tensor.name not in covered:
            module = tensor.name.removesuffix(".weight")
            if is_wanted(module):
                lacking.append(module)
    return lacking


def _stacks_to_cover(adapter: Adapter, covered: Collection[str]) -> set[str]:
    """Return the stacks that it touches, unless its config leaves some layers out."""
    for setting in ("layers_to_transform", "exclude_modules"):
        if adapter.config.get(setting) is not None:
            return set()
    return {layer.stack for layer in map(layer_of, covered) if layer}
