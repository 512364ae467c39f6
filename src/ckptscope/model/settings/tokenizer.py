"""A tokenizer's tokens, special ids and chat template, from whichever files it has."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ckptscope.core.errors import DamageError
from ckptscope.core.tensors import Address
from ckptscope.formats.onnx.wire import DELIMITED, Wire
from ckptscope.sources.base import Memory

SPECIAL_TOKENS = ("bos", "eos", "pad", "unk")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_PIECES = 1  # the field, in SentencePiece's model and again in each piece


class Files(Protocol):
    def json(self, name: str) -> dict[str, Any]: ...

    def data(self, name: str) -> bytes | None: ...


class Tokenizer(NamedTuple):
    tokens: Mapping[int, str]  # by id; none where the vocabulary's file is of no kind that we read
    special_ids: Mapping[str, int]  # by setting, such as `eos_token_id`
    chat_template: str | None
    flags: Mapping[str, bool]  # `add_bos_token` and `add_eos_token`, where they are stated
    has_vocabulary: bool  # else `tokens` are only the added ones


def read_tokenizer(files: Files) -> Tokenizer:
    config, document = files.json("tokenizer_config.json"), files.json("tokenizer.json")
    tokens = _vocabulary(document, files)
    has_vocabulary = bool(tokens)
    tokens |= _by_id(files.json("added_tokens.json"))
    for key, token in _table(config.get("added_tokens_decoder")).items():
        tokens |= {int(key): _content(token) or ""} if key.isdecimal() and len(key) < 19 else {}
    added = document.get("added_tokens")
    for token in map(_table, added if isinstance(added, list) else ()):
        tokens |= {token["id"]: _content(token) or ""} if type(token.get("id")) is int else {}
    named = files.json("special_tokens_map.json") | {
        key: value for key, value in config.items() if value
    }
    wanted = {f"{role}_token_id": _content(named.get(f"{role}_token")) for role in SPECIAL_TOKENS}
    ids = {token: number for number, token in tokens.items() if token in wanted.values()}
    return Tokenizer(
        tokens,
        {name: ids[token] for name, token in wanted.items() if token in ids},
        _chat_template(config, files),
        {
            key: config[key]
            for key in ("add_bos_token", "add_eos_token")
            if type(config.get(key)) is bool
        },
        has_vocabulary,
    )


def _vocabulary(document: Mapping[str, Any], files: Files) -> dict[int, str]:
    vocabulary = _table(document.get("model")).get("vocab")
    if isinstance(vocabulary, list):  # Unigram's pieces, each with its score
        return {
            number: str(item[0])
            for number, item in enumerate(vocabulary)
            if isinstance(item, list) and item
        }
    if found := _by_id(_table(vocabulary)) or _by_id(files.json("vocab.json")):
        return found
    if data := files.data("vocab.txt"):
        return dict(
            enumerate(
                data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
            )
        )
    return dict(enumerate(_pieces(next(filter(None, map(files.data, _SENTENCEPIECE_FILES)), b""))))


def _pieces(model: bytes) -> list[str]:
    """Nothing for a file that is no SentencePiece model, as tiktoken's of the same name is not."""
    wire = Wire(Memory(Address("the tokenizer"), model))
    try:
        return [
            wire.text(start, end)
            for number, kind, first, last in wire.fields(0, len(model))
            if (number, kind) == (_PIECES, DELIMITED)
            for inner, _, start, end in wire.fields(first, last)
            if inner == _PIECES
        ]
    except DamageError:
        return []


def _chat_template(config: Mapping[str, Any], files: Files) -> str | None:
    """A file of its own comes first. Of several named templates, the default one."""
    if data := files.data("chat_template.jinja"):
        return data.decode(errors="replace").replace("\r\n", "\n")
    template = config.get("chat_template") or files.json("chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = next(
            (
                _table(item).get("template")
                for item in template
                if _table(item).get("name") == "default"
            ),
            None,
        )
    return template if isinstance(template, str) else None


def _by_id(ids: Mapping[str, Any]) -> dict[int, str]:
    return {number: token for token, number in ids.items() if type(number) is int}


def _content(token: object) -> str | None:
    """A token is saved as its text, or as a table that has it."""
    text = _table(token).get("content", token)
    return text if isinstance(text, str) else None


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
