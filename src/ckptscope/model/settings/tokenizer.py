"""Reads a tokenizer's tokens, special ids and chat template, from whichever files it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ckptscope.core.errors import DamageError
from ckptscope.core.tensors import Address
from ckptscope.formats.onnx.wire import DELIMITED, Wire
from ckptscope.sources.base import Memory

SPECIAL_TOKENS = ("bos", "eos", "pad", "unk")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_PIECES = 1  # the field, in SentencePiece's model
_PIECE_TEXT = 1  # the field, in each piece
_FLAGS = ("add_bos_token", "add_eos_token")
_LONGEST_ID = 18  # digits


class Files(Protocol):
    """The files beside a model, by name."""

    def json(self, name: str) -> dict[str, Any]:
        """Return a file's JSON object, which is empty if there is no such file."""

    def data(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if there is no such file."""


@dataclass(frozen=True)
class Tokenizer:
    """What a tokenizer's files say.

    Attributes:
        tokens: Each token's text, by id.
        special_ids: The special tokens' ids, by setting, such as `eos_token_id`.
        chat_template: Its Jinja text, if there is one.
        flags: `add_bos_token` and `add_eos_token`, where they are stated.
        has_vocabulary: Whether a vocabulary was read. If not, `tokens` are only the added ones.
    """

    tokens: Mapping[int, str]
    special_ids: Mapping[str, int]
    chat_template: str | None
    flags: Mapping[str, bool]
    has_vocabulary: bool


def read_tokenizer(files: Files) -> Tokenizer:
    """Return the tokenizer in these files, which has no tokens if there is none."""
    config = files.json("tokenizer_config.json")
    document = files.json("tokenizer.json")
    vocabulary = _vocabulary(document, files)
    tokens = vocabulary | _added_tokens(config, document, files)
    return Tokenizer(
        tokens=tokens,
        special_ids=_special_ids(tokens, config, files),
        chat_template=_chat_template(config, files),
        flags={key: config[key] for key in _FLAGS if type(config.get(key)) is bool},
        has_vocabulary=bool(vocabulary),
    )


def _vocabulary(document: Mapping[str, Any], files: Files) -> dict[int, str]:
    """Return the tokens of `tokenizer.json`, or else those of a slow tokenizer's file."""
    vocabulary = _table(document.get("model")).get("vocab")
    if isinstance(vocabulary, list):  # Unigram's pieces, each with its score
        return {
            number: str(item[0])
            for number, item in enumerate(vocabulary)
            if isinstance(item, list) and item
        }
    if tokens := _by_id(_table(vocabulary)):
        return tokens
    if tokens := _by_id(files.json("vocab.json")):
        return tokens
    if data := files.data("vocab.txt"):
        lines = _text(data).removesuffix("\n").split("\n")
        return dict(enumerate(lines))
    for name in _SENTENCEPIECE_FILES:
        if data := files.data(name):
            return dict(enumerate(_pieces(data)))
    return {}


def _pieces(model: bytes) -> list[str]:
    """Return a SentencePiece model's pieces; none for tiktoken's file, which has the same name."""
    wire = Wire(Memory(Address("the tokenizer"), model))
    pieces = []
    try:
        for number, kind, first, last in wire.fields(0, len(model)):
            if number != _PIECES or kind != DELIMITED:
                continue
            for inner, _, start, end in wire.fields(first, last):
                if inner == _PIECE_TEXT:
                    pieces.append(wire.text(start, end))
    except DamageError:
        return []
    return pieces


def _added_tokens(
    config: Mapping[str, Any], document: Mapping[str, Any], files: Files
) -> dict[int, str]:
    """Return the added tokens of all three files that may list them. The last one's stand."""
    tokens = _by_id(files.json("added_tokens.json"))
    for key, token in _table(config.get("added_tokens_decoder")).items():
        if key.isdecimal() and len(key) <= _LONGEST_ID:
            tokens[int(key)] = _content(token) or ""
    for token in _tables(document.get("added_tokens")):
        if type(token.get("id")) is int:
            tokens[token["id"]] = _content(token) or ""
    return tokens


def _special_ids(
    tokens: Mapping[int, str], config: Mapping[str, Any], files: Files
) -> dict[str, int]:
    """Return the id of each special token that is named, as transformers reads the names."""
    names = dict(config)
    token_map = files.json("special_tokens_map.json")  # read in any case, so damage is reported
    # The map outranks the config, unless that is of the newer kind, which makes the map obsolete.
    if "added_tokens_decoder" not in config:
        names |= token_map
    named = {role: _content(names.get(f"{role}_token")) for role in SPECIAL_TOKENS}
    wanted = set(named.values())
    ids = {token: number for number, token in tokens.items() if token in wanted}
    return {f"{role}_token_id": ids[token] for role, token in named.items() if token in ids}


def _chat_template(config: Mapping[str, Any], files: Files) -> str | None:
    """Return the template in a file of its own, or else the one in a config."""
    if data := files.data("chat_template.jinja"):
        return _text(data)
    template = config.get("chat_template") or files.json("chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = _default_template(template)
    if isinstance(template, str):
        return template
    return None


def _default_template(named_templates: list[Any]) -> object:
    for item in _tables(named_templates):
        if item.get("name") == "default":
            return item.get("template")
    return None


def _by_id(ids: Mapping[str, Any]) -> dict[int, str]:
    return {number: token for token, number in ids.items() if type(number) is int}


def _content(token: object) -> str | None:
    """Return the text of a token, which is saved as that text or as a table that has it."""
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str):
        return token
    return None


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n")


def _table(value: object) -> dict[str, Any]:
    """Return a JSON value if it is an object, and else an empty one."""
    if isinstance(value, dict):
        return value
    return {}


def _tables(value: object) -> list[dict[str, Any]]:
    """Return the objects in a JSON value, if that is a list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]
