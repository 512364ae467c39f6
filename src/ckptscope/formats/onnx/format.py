"""Declares the ONNX format, and recognises its files. The rest is imported when it is needed."""

import re
from collections.abc import Iterator

from ckptscope.core.errors import DamageError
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
from ckptscope.formats.probe import Probe
from ckptscope.formats.protobuf import DELIMITED, VARINT, Wire

_MODEL_FIELDS = {VARINT: set(MODEL_NUMBERS), DELIMITED: MODEL_MESSAGES}
_USUAL_START = re.compile(rb"\x08[\x01-\x20][\x12\x3a]")  # an IR version; a producer or a graph
_IR_VERSION_TAG = b"\x08"
_MOST_FIELDS_BEFORE_GRAPH = 1000


def _recognises(probe: Probe) -> bool:
    """Return whether a model's own fields lead up to a graph, or to a cut. ONNX has no magic."""
    wire = Wire(probe.source)
    starts_as_usual = _USUAL_START.match(probe.head) is not None
    try:
        for count, (number, kind, first, last) in enumerate(wire.fields(0, None)):
            if number not in _MODEL_FIELDS.get(kind, ()) or count > _MOST_FIELDS_BEFORE_GRAPH:
                return False
            if number == ModelProto.GRAPH:
                is_graph = _starts_as_graph(wire, first, last)
                is_plausible = probe.head.startswith(_IR_VERSION_TAG) or last <= probe.source.size
                return starts_as_usual or (is_graph and is_plausible)
    except DamageError as error:
        return starts_as_usual and error.finding.code == "truncated"
    return False


def _starts_as_graph(wire: Wire, start: int, end: int) -> bool:
    """Return whether a message's first field is one that a graph has."""
    for number, kind, _, _ in wire.fields(start, end):
        return number in numbers_of(GraphProto) and kind == DELIMITED
    return False


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.onnx.reader import read_model

    read_model(probe.source, contents)


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    from ckptscope.formats.onnx.summary import summarise_graph

    return summarise_graph(manifest)


FORMAT = Format(
    "onnx", (".onnx",), _recognises, _read, describe=_describe, convention=ConventionName.ONNX
)
