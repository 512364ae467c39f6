"""Refuses to copy quantized weights into an output in which they would be misread.

Codes mean nothing without their dtype, their scales, and what the config and the header state. An
output may lose any of those, and then look like a sound file of another scheme.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.plan import Planned, origin_of
from ckptscope.commands.convert.readback import read_back
from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.recipes import Operation
from ckptscope.core.steps import StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import UNREADABLE
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.model.quantization.config_files import may_hold_codes
from ckptscope.model.quantization.decoding import MissingScaleError
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

_KEEP_DTYPES = "write a .safetensors file or a folder, which keeps its dtypes"
_KEEP_TOGETHER = "write the whole model into a folder, so that its config and its header come along"


@dataclass(frozen=True)
class _Copy:
    """A quantized weight whose codes are written as they are stored.

    Attributes:
        source: The weight, as the source has it.
        codes: What is planned for its codes.
        companions: What is planned for its scales and other state, as far as they are selected.
        is_whole: Whether the selection leaves out nothing that has a part in its values.
        is_in_unknown_model: Whether its model as a whole can't be dequantized.
    """

    source: Quantized
    codes: Planned
    companions: Sequence[Planned]
    is_whole: bool
    is_in_unknown_model: bool

    @property
    def parts(self) -> list[Planned]:
        """All that is planned for it."""
        return [self.codes, *self.companions]

    def refusal(self, problem: str, remedy: str) -> UsageError:
        """Return the error that stops the conversion."""
        what = f"{origin_of(self.codes.weight)} is quantized ({self.source.label})"
        if self.source.fault() is None and not self.is_in_unknown_model:
            remedy = f"add --dequantize, or {remedy}"
        return UsageError(f"{what}, and {problem}", remedy)


def refuse_misread_copies(
    components: Mapping[str, Checkpoint],
    planned: Sequence[Planned],
    destination: Destination,
    metadata: Mapping[str, str],
    store: Store,
    session: Session,
) -> None:
    """Raise UsageError unless each quantized weight will decode as it does now, or be refused."""
    copies = list(_copies_among(components, planned))
    if not copies:
        return
    for copy in copies:
        _refuse_cast_codes(copy)

    first, *_ = components.values()
    config = first.model.config_if_readable
    try:
        output = read_back(planned, destination, config, metadata, store, session)
    except UNREADABLE:  # nothing is decoded beside such a config
        return
    by_codes = {weight.packed.name: weight for weight in output.weights}
    for copy in copies:
        if _is_rearranged_by_map(copy):  # then the user has said what its values are to be
            continue
        found = by_codes.get(copy.codes.entry.name)
        if fate := _misreading(copy, found, bool(output.unknown), store, session):
            remedy = _KEEP_TOGETHER
            if copy.codes.weight.is_in_graph:
                remedy = "leave it out with --exclude"
            raise copy.refusal(f"in {destination.path.name} it would {fate}", remedy)


def _copies_among(
    components: Mapping[str, Checkpoint], planned: Sequence[Planned]
) -> Iterator[_Copy]:
    for component, checkpoint in components.items():
        quantization = checkpoint.model.quantization
        if not quantization.weights:
            continue
        own = (item for item in planned if item.weight.component == component)
        as_stored = (item for item in own if not item.weight.has_step(StepKind.DEQUANTIZE))
        by_path = {checkpoint.prefix + item.weight.stored.name: item for item in as_stored}
        for weight in quantization.weights:
            if weight.packed.name not in by_path:
                continue
            yield _Copy(
                source=weight,
                codes=by_path[weight.packed.name],
                companions=[
                    by_path[part.name] for part in weight.companions if part.name in by_path
                ],
                is_whole=all(part.name in by_path for part in weight.weight_companions),
                is_in_unknown_model=bool(quantization.unknown),
            )


def _refuse_cast_codes(copy: _Copy) -> None:
    """Raise if its codes change their dtype, or if a scale or a zero point does that is a code."""
    for part in copy.parts:
        before, after = part.weight.values.dtype, part.entry.dtype
        is_widened_int4 = before.kind in (Kind.INT, Kind.UINT) and before.bits < 8  # as a graph has
        if before == after or is_widened_int4:
            continue
        if part is copy.codes or may_hold_codes(before):
            problem = f"{part.entry.name} would not decode once cast from {before} to {after}"
            raise copy.refusal(problem, _KEEP_DTYPES)


def _is_rearranged_by_map(copy: _Copy) -> bool:
    """Return whether a map moves any of its values. An exporter's steps say where those go."""
    steps = (step for part in copy.parts for step in part.weight.steps)
    return any(step.kind is not StepKind.RENAME and not step.rearrangement for step in steps)


def _misreading(
    copy: _Copy, found: Quantized | None, is_output_refused: bool, store: Store, session: Session
) -> str | None:
    """Say what would go wrong with a weight, given the one that is found in its place."""
    if found is None:
        if copy.is_whole and not _has_foreign_names(copy):
            return "pass for a weight that is not quantized"
        return None

    fault_before, fault_after = copy.source.fault(), found.fault()
    if isinstance(fault_after, MissingScaleError):
        if copy.is_whole and not isinstance(fault_before, MissingScaleError):
            return f"look damaged ({fault_after.message})"
        return None
    if fault_after:
        return None

    if fault_before:
        return f"pass for sound {found.label}, though {fault_before.message}"
    if copy.is_in_unknown_model and not is_output_refused:
        return "be dequantized, though its model can't be"
    if not _are_equal(_in_output_layout(copy), found.decoded(), store, session):
        return "decode to other values"
    return None


def _has_foreign_names(copy: _Copy) -> bool:
    """Return whether a graph or a map names it, in a way that no scheme need know."""
    return any(part.weight.is_in_graph or part.weight.is_named_by_map for part in copy.parts)


def _in_output_layout(copy: _Copy) -> Tensor:
    """Return its true values, turned as its codes are when a graph's layout is undone."""
    values = copy.source.decoded()
    if values.shape == copy.source.packed.shape:
        for step in copy.codes.weight.steps:
            values = derive.rearranged(values, step.rearrangement)
    return values


def _are_equal(first: Tensor, second: Tensor, store: Store, session: Session) -> bool:
    """Return whether two decoded weights are equal. They are read only if their formulas differ."""
    if first.shape != second.shape:
        return False
    if derive.formula(first) == derive.formula(second):
        return True
    difference = Input(derive.combined(first, Operation.SUBTRACT, second), store)
    measurement = Measurement(finiteness, (difference,), Finiteness())
    (result,) = scan("comparing decodings", [measurement], session)
    if not isinstance(result, Finiteness):
        raise result
    return not result.nonzero
