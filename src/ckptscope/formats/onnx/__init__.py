"""ONNX: one protobuf message, whose weights are passed over."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.schema import (
    MODEL_MESSAGES,
    MODEL_NUMBERS,
    GraphProto,
    ModelProto,
    numbers_of,
)
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Wire
from ckptscope.model.errors import DamageError
from ckptscope.sources.base import Source

_MODEL_FIELDS = {VARINT: set(MODEL_NUMBERS), DELIMITED: MODEL_MESSAGES}
_USUAL_START = re.compile(rb"\x08[\x01-\x20][\x12\x3a]")  # an IR version; a producer or a graph


def recognises(head: bytes, source: Source) -> bool:
    """There is no magic: a model's own fields must lead up to a graph, or to a cut."""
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


def read(source: Source, contents: Contents) -> None:
    from ckptscope.formats.onnx.model import read_model

    read_model(source, contents)
