"""Rules on an ONNX graph: whether it would load, keeps the standard, and takes other sizes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckptscope.checks.quick import values_read
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.formats.onnx.format import FORMAT as ONNX

if TYPE_CHECKING:
    from ckptscope.formats.onnx.checker import GraphReport
    from ckptscope.formats.onnx.frozen_axes import FrozenAxis

_MOST_OPERATORS_NAMED = 8


def _has_graph(subject: Subject) -> bool:
    return subject.checkpoint.format is ONNX and subject.contents.main is not None


@shared
def _graph_report(subject: Subject) -> "GraphReport":
    from ckptscope.formats.onnx.checker import examine_graph  # which imports onnx

    assert subject.contents.main  # as `_has_graph` has it
    return examine_graph(subject.checkpoint.store.open(subject.contents.main))


@rule("graph-parses", code="malformed", needs=values_read, when=_has_graph)
def graph_parses(subject: Subject) -> Iterator[Result]:
    """The onnx package must be able to parse the graph."""
    if subject.contents.partial or subject.contents.has("trailing-bytes"):
        yield Skipped("its graph, since the file doesn't parse")
    elif error := _graph_report(subject).parse_error:
        yield Failed(f"it is malformed: onnx can't parse it ({error})")
    else:
        yield Passed()


@rule("graph-opset", needs=graph_parses)
def graph_opset(subject: Subject) -> Iterator[Result]:
    """A graph is checked only if the installed onnx package knows its opset."""
    report = _graph_report(subject)
    if report.lacks_opset:
        yield Skipped("its graph, which has no opset")
    elif report.is_too_new:
        reason = f"its graph, which is newer than onnx {report.onnx_version}"
        yield Skipped(reason, remedy="upgrade onnx")
    else:
        yield Passed()


@rule("graph-loads", code="invalid-graph", needs=graph_opset)
def graph_loads(subject: Subject) -> Iterator[Result]:
    """A graph must have no fault that ONNX Runtime is known to refuse."""
    report = _graph_report(subject)
    if report.refusal:
        yield Failed(f"ONNX Runtime will refuse it: {report.refusal}")
    if report.unknown_operators:
        operators = some_of(report.unknown_operators, _MOST_OPERATORS_NAMED)
        yield Skipped(f"operators that onnx doesn't know: {operators}")
    yield Passed(f"the graph and its types, by the checker of onnx {report.onnx_version}")


@rule("graph-standard", code="nonstandard-graph", needs=graph_opset)
def graph_standard(subject: Subject) -> Iterator[Result]:
    """A graph should follow the ONNX standard, even where ONNX Runtime is lenient."""
    for departure in _graph_report(subject).departures:
        yield Failed(departure)
    yield Passed()


def _may_freeze_an_axis(subject: Subject) -> bool:
    details = subject.contents.details
    sizes = [size for port in details["inputs"] for size in port.get("shape") or ()]
    is_dynamic = not all(isinstance(size, int) and size >= 0 for size in sizes)
    return is_dynamic and "Reshape" in details["operators"] and not _graph_report(subject).refusal


@rule("dynamic-axes", code="frozen-axis", needs=graph_opset, when=_may_freeze_an_axis)
def dynamic_axes(subject: Subject) -> Iterator[Result]:
    """No Reshape may hard-code the size of an axis that an input declares dynamic."""
    from ckptscope.formats.onnx.frozen_axes import frozen_axes
    from ckptscope.sources.worker import WorkerError

    assert subject.contents.main  # as `_has_graph` has it
    try:
        frozen = frozen_axes(subject.checkpoint.store.open(subject.contents.main))
    except WorkerError as error:
        yield Skipped(f"whether its dynamic axes can vary, since onnx's shape inference {error}")
        return
    for axis in frozen:
        yield Failed(_describe_frozen(axis))
    yield Passed()  # without words, since only running it would prove that every size runs


def _describe_frozen(frozen: "FrozenAxis") -> str:
    axis = f"axis {frozen.position}"
    if frozen.label:
        axis += f" ({clip(frozen.label, 60)})"
    node = f"the Reshape that makes `{clip(frozen.output, 100)}`"
    if frozen.node:
        node = f"Reshape node `{clip(frozen.node, 100)}`"
    target = " × ".join("?" if size is None else str(size) for size in frozen.target)
    kind, effect = "constant", "a size that runs raises once it is doubled"
    if None in frozen.target:  # ONNX Runtime's optimizer may put -1 for the computed size
        kind, effect = "partly constant", "another size raises, or gets a wrong shape"
    elif frozen.only_size:
        effect = f"only a size of {frozen.only_size:,} runs"
    return (
        f"{axis} of the input `{clip(frozen.input, 100)}` is declared dynamic, but {node} has a "
        f"{kind} target of {clip(target)}, so {effect}"
    )
