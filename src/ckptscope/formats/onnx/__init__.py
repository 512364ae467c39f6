"""ONNX: one protobuf message, whose weights are passed over."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.wire import DELIMITED, MODEL_MESSAGES, VARINT, Wire
from ckptscope.model.errors import DamageError
from ckptscope.sources.base import Source

_GRAPH = 7
_GRAPH_MESSAGES = (1, 2, 5, 10, 11, 12, 13, 14, 15, 16)
_USUAL_START = re.compile(rb"\x08[\x01-\x20][\x12\x3a]")  # an IR version; a producer or a graph


def recognises(head: bytes, source: Source) -> bool:
    """There is no magic: a model's own fields must lead up to a graph, or to a cut."""
    wire = Wire(source)
    starts_as_usual = _USUAL_START.match(head) is not None
    try:
        for count, (number, kind, first, last) in enumerate(wire.fields(0, None)):
            expected = {VARINT: (1, 5), DELIMITED: MODEL_MESSAGES}.get(kind, ())
            if number not in expected or count > 1000:
                return False
            if number == _GRAPH:
                inner, inner_kind, _, _ = next(wire.fields(first, last), (0, 0, 0, 0))
                is_graph = inner in _GRAPH_MESSAGES and inner_kind == DELIMITED
                return starts_as_usual or (is_graph and (head[0] == 8 or last <= source.size))
    except DamageError as error:
        return starts_as_usual and error.finding.code == "truncated"
    return False


def read(source: Source, contents: Contents) -> None:
    from ckptscope.formats.onnx.model import read_model

    read_model(source, contents)
