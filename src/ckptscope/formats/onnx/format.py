"""What ONNX says of itself."""

import re
from collections.abc import Iterator

from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Outcome, finding
from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import ConventionName, Format
from ckptscope.formats.onnx.schema import (
    MODEL_MESSAGES,
    MODEL_NUMBERS,
    GraphProto,
    ModelProto,
    numbers_of,
)
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Wire
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source

_MODEL_FIELDS = {VARINT: set(MODEL_NUMBERS), DELIMITED: MODEL_MESSAGES}
_USUAL_START = re.compile(rb"\x08[\x01-\x20][\x12\x3a]")  # an IR version; a producer or a graph


def _recognises(probe: Probe) -> bool:
    """There is no magic: a model's own fields must lead up to a graph, or to a cut."""
    head, source = probe.head, probe.source
    wire = Wire(source)
    starts_as_usual = _USUAL_START.match(head) is not None
    try:
        for count, (number, kind, first, last) in enumerate(wire.fields(0, None)):
            if number not in _MODEL_FIELDS.get(kind, ()) or count > 1000:
                return False
            if number == ModelProto.GRAPH:
                inner, inner_kind, _, _ = next(wire.fields(first, last), (0, 0, 0, 0))
                is_graph = inner in numbers_of(GraphProto) and inner_kind == DELIMITED
                return starts_as_usual or (is_graph and (head[0] == 8 or last <= source.size))
    except DamageError as error:
        return starts_as_usual and error.finding.code == "truncated"
    return False


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.onnx.reader import read_model

    read_model(probe.source, contents)


def _check(source: Source, contents: Contents, quick: bool) -> Outcome:
    if quick:
        return Outcome([], [])
    if contents.partial or contents.has("trailing-bytes"):
        message = f"{contents.label}: its graph, since the file doesn't parse"
        return Outcome([], [finding("not-checked", message)])
    from ckptscope.formats.onnx.checker import check_graph

    return check_graph(source)


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    from ckptscope.formats.onnx.facts import graph_facts

    return graph_facts(manifest)


FORMAT = Format(
    "onnx",
    (".onnx",),
    _recognises,
    _read,
    _check,
    _describe,
    look_alikes=(
        (rb"....ORTM", "an ONNX Runtime .ort model", "use the .onnx file that it was made from"),
    ),
    convention=ConventionName.ONNX,
)
