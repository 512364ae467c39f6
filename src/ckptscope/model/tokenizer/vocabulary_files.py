"""Reads a folder's vocabulary and merges: from `tokenizer.json`, or a slow tokenizer's files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.layouts.companions import Companions
from ckptscope.model.tokenizer.config import FILE, text_of
from ckptscope.model.tokenizer.documents import Document, items, table
from ckptscope.model.tokenizer.sentencepiece import Piece, pieces_of

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
SLOW_FILES = ("vocab.json", "merges.txt", "vocab.txt", *_SENTENCEPIECE_FILES)


class Vocabulary(NamedTuple):
    """The tokens of a tokenizer's model, without any that are added to it.

    Attributes:
        ids: Each token's id. It is empty if there is no vocabulary.
        merges: A BPE's merges as its file writes them. None if it has no such list.
        pieces: Those of the SentencePiece model that it was read from, if it was.
    """

    ids: dict[str, int]
    merges: Sequence[object] | None = None
    pieces: Sequence[Piece] = ()


def read_vocabulary(files: Companions) -> Vocabulary:
    """Return the vocabulary in the first file that has one. Raise if one can't be read."""
    in_file = _of_model(table(files.json(FILE).get("model")))
    if in_file.ids:
        return in_file
    if ids := only_ids(files.json("vocab.json")):
        return Vocabulary(ids, _merges_in(files.data("merges.txt")))
    if data := files.data("vocab.txt"):
        return Vocabulary({text: number for number, text in enumerate(_lines(data))})
    models = filter(None, map(files.data, _SENTENCEPIECE_FILES))
    pieces = pieces_of(next(models, b""))
    return Vocabulary({piece.text: number for number, piece in enumerate(pieces)}, pieces=pieces)


def _of_model(model: Document) -> Vocabulary:
    stated = model.get("vocab")
    if isinstance(stated, list):  # Unigram's pieces, each with its score
        numbered = enumerate(stated)
        return Vocabulary({str(piece[0]): number for number, piece in numbered if items(piece)})
    is_bpe = "merges" in model or model.get("type") == "BPE"
    return Vocabulary(only_ids(table(stated)), items(model.get("merges")) if is_bpe else None)


def _merges_in(data: bytes | None) -> list[str] | None:
    if data is None:
        return None
    return [line for line in _lines(data) if line and not line.startswith("#version")]


def only_ids(ids: Mapping[str, Any]) -> dict[str, int]:
    """Return the entries of a JSON object whose values are whole numbers."""
    return {text: number for text, number in ids.items() if type(number) is int}


def _lines(data: bytes) -> list[str]:
    return text_of(data).removesuffix("\n").split("\n")
