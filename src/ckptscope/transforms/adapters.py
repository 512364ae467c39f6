"""Opens an adapter, fits it to a base model, and merges it into that model's weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from statistics import median_high
from typing import Any

from ckptscope.core.dtypes import DTYPES, Kind, main_float_dtype
from ckptscope.core.errors import UsageError, damage
from ckptscope.core.formatting import some_of
from ckptscope.core.steps import Step, StepKind
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_undamaged
from ckptscope.model.adapters.adapter import Adapter, Fault
from ckptscope.model.adapters.merging import Merge, Merged, merge
from ckptscope.model.adapters.task_heads import TaskHead, find_task_head
from ckptscope.model.weights import Baseline, Weight
from ckptscope.scan.distance import DeltaFit
from ckptscope.sources.session import Session, Target

LEAST_KEPT = 0.5  # of an update; rounding that keeps less has lost it
_ROUNDINGS_IN_DORA = 2  # of each row's norm, and of the factor that is made from it


@dataclass(frozen=True)
class FittedAdapter:
    """An open adapter, and what it makes of one base model.

    Attributes:
        checkpoint: The adapter's own.
        has_scale: Whether the factor of its updates is known.
        tensors: The values that it gives each weight that it changes, by the base's names.
        added: Those of these names that the base lacks, such as a task head's.
        config_changes: The settings that the merged model needs.
        left_out: Why some of it could not be applied.
        new_heads: The tensors that it saves whole, and that no config is known to describe.
        task_head: The head that it saves, where the class that has that is known.
        dropped: The base's weights that this class has no use for.
    """

    checkpoint: Checkpoint
    has_scale: bool
    tensors: Mapping[str, Merged]
    added: Sequence[str]
    config_changes: Mapping[str, Any]
    left_out: Sequence[str]
    new_heads: Sequence[str]
    task_head: TaskHead | None = None
    dropped: Collection[str] = ()

    @property
    def path(self) -> str:
        """The adapter's path, for messages."""
        return self.checkpoint.manifest.path

    def merge_into(self, weights: Sequence[Weight]) -> list[Weight]:
        """Return some of the base's weights with the updates merged in, and then the added ones.

        Those that are `dropped` are left out.
        """
        kept = [weight for weight in weights if weight.name not in self.dropped]
        return [self._merged(weight) for weight in (*kept, *self._added_weights(weights))]

    def _added_weights(self, beside: Sequence[Weight]) -> Iterator[Weight]:
        sizes = ((weight.dtype, weight.values.elements) for weight in beside)
        usual_dtype = DTYPES.get(main_float_dtype(sizes) or "")
        for name in self.added:
            weight = Weight.of(self.tensors[name].values._replace(name=name))
            if weight.dtype.kind is Kind.FLOAT:
                weight = replace(weight, original_dtype=usual_dtype)
            yield weight

    def _merged(self, weight: Weight) -> Weight:
        merged = self.tensors.get(weight.name)
        if merged is None:
            return weight
        baseline = None
        if merged.origin:
            detail = f"plus the update of {self.path}"
            baseline = Baseline(merged.origin, _ROUNDINGS_IN_DORA if merged.is_rescaled else 0)
        elif merged.is_untied:
            detail = f"untied, for {self.path}"
        else:
            detail = f"saved whole in {self.path}"
        return weight.recomputed(merged.values, Step(StepKind.APPLY_ADAPTER, detail), baseline)


@contextmanager
def open_adapter(
    target: Target, base: Checkpoint, strength: float | None, session: Session
) -> Iterator[FittedAdapter]:
    """Open an adapter, and fit it to a base, of which only the headers are read.

    Args:
        target: The adapter's file or folder.
        base: The model to apply it to.
        strength: A factor for its updates; or their whole scale, where it states none.
        session: The threads, messages and connections to use.

    Raises:
        DamageError: It is damaged, or doesn't fit the base.
        UsageError: It is not an adapter, or can't be applied to the base as that was opened.
    """
    if base.prefix != base.model.prefix:  # no update would then match a weight's name
        path = base.manifest.path
        message = f"--adapter needs the model's own names, but {path} is read under other names"
        raise UsageError(message, "drop --all and --state-key")
    with open_undamaged(target, {"session": session, "seek_companions": True}) as checkpoint:
        adapter = _adapter_in(checkpoint)
        if strength is not None:
            adapter = adapter.at_strength(strength)
        yield _fitted(adapter, checkpoint, base)


def share_kept(fits: Collection[DeltaFit]) -> float:
    """Return how much of an update rounding has kept, given the fit of each of its targets.

    A few large updates can outweigh many that are lost, so the typical target counts too.
    """
    overall = reduce(DeltaFit.merged, fits, DeltaFit()).multiple
    if overall is None:  # there is no update to lose
        return 1.0
    typical = median_high(fit.multiple for fit in fits if fit.multiple is not None)
    return max(0.0, min(overall, typical))


def _adapter_in(checkpoint: Checkpoint) -> Adapter:
    checkpoint.model.adapter_config()  # raises if it is there, and can't be read
    if adapter := checkpoint.model.adapter:
        return adapter
    cause = "it has no LoRA tensors" if checkpoint.manifest.tensors else "it is empty"
    message = f"{checkpoint.manifest.path} is not an adapter: {cause}"
    raise UsageError(message, "name the adapter's file or folder")


def _fitted(adapter: Adapter, checkpoint: Checkpoint, base: Checkpoint) -> FittedAdapter:
    path = checkpoint.manifest.path
    found = merge(adapter, base.model)
    if faults := [*adapter.faults, *found.faults, *_missing_rows(adapter, found, checkpoint)]:
        problem, names = faults[0]
        message = f"{path} doesn't fit {base.manifest.path}: {problem}"
        raise damage("adapter-mismatch", message, tensors=names)
    if not found.tensors:
        message = f"{path} can't be applied: {some_of(found.not_checked) or 'it is empty'}"
        raise UsageError(message, "merge it with the library that made it")

    in_base = {weight.name for weight in base.model.weights}
    fitted = FittedAdapter(
        checkpoint=checkpoint,
        has_scale=adapter.has_scale,
        tensors=found.tensors,
        added=[name for name in found.tensors if name not in in_base],
        config_changes=found.config_changes,
        left_out=found.not_checked,
        new_heads=found.new_heads,
    )
    return _with_task_head(fitted, adapter, found, base)


def _missing_rows(adapter: Adapter, found: Merge, checkpoint: Checkpoint) -> Iterator[Fault]:
    """Yield a fault if the adapter's trained tokens leave some of its tokenizer's without a row."""
    rows = found.config_changes.get("vocab_size")
    if not (rows and adapter.token_rows):
        return
    tokens = len(checkpoint.model.tokenizer.tokens)
    if tokens > rows:
        yield Fault(f"its tokenizer has {tokens:,} tokens, and it gives rows to only {rows:,}")


def _with_task_head(
    fitted: FittedAdapter, adapter: Adapter, found: Merge, base: Checkpoint
) -> FittedAdapter:
    """Return a fitted adapter with the class and the labels of its head, where it has one."""
    if "peft_type" not in adapter.config or not adapter.whole:
        return fitted
    own_config = fitted.checkpoint.companions.json("config.json")
    head = find_task_head(adapter, found, base.model, own_config)
    if head is None:
        return fitted
    if head.missing:
        message = (
            f"{fitted.path} doesn't fit {base.manifest.path}: {head.class_name} needs "
            f"{some_of(head.missing)}, which neither has"
        )
        raise damage("adapter-mismatch", message, tensors=head.missing)
    # A quantized weight stays, since its scales are tensors of their own.
    quantized = {weight.name for weight in base.model.weights if weight.quantized}
    return replace(
        fitted,
        config_changes={**found.config_changes, **head.config_changes},
        new_heads=[],
        task_head=head,
        dropped=frozenset(head.unused) - quantized,
    )
