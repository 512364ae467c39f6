"""Reads the pieces of a SentencePiece model, whose types a GGUF's tokens have too."""

from enum import IntEnum
from typing import NamedTuple

from ckptscope.core.errors import DamageError
from ckptscope.core.tensors import Address
from ckptscope.formats.protobuf import DELIMITED, Wire
from ckptscope.sources.base import Memory

_PIECES = 1  # the field, in the model
_TEXT, _TYPE = 1, 3  # the fields, in each piece


class TokenType(IntEnum):
    """What a token is for."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


KEPT_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class Piece(NamedTuple):
    """One token of a SentencePiece model."""

    text: str = ""
    type: int = TokenType.NORMAL


def pieces_of(model: bytes) -> list[Piece]:
    """Return a model's pieces; none for tiktoken's file, which has the same name."""
    wire = Wire(Memory(Address("the tokenizer"), model))
    try:
        return [
            _piece(wire, start, end)
            for number, kind, start, end in wire.fields(0, len(model))
            if number == _PIECES and kind == DELIMITED
        ]
    except DamageError:
        return []


def _piece(wire: Wire, first: int, last: int) -> Piece:
    text, token_type = Piece()
    for number, kind, start, end in wire.fields(first, last):
        if number == _TEXT:
            text = wire.text(start, end)
        elif number == _TYPE:
            token_type = max(wire.integers(kind, start, end), default=token_type)
    return Piece(text, token_type)
