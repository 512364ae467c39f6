"""Checks a GGUF's tokenizer against what llama.cpp needs of one."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ckptscope.architectures.llama_cpp.header import Fault, Header, Kind, Verdict
from ckptscope.architectures.llama_cpp.keys import judge_keys
from ckptscope.architectures.llama_cpp.tables import Common, Key, Tokenizer
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.manifest import LongArray

ReadArray = Callable[[str], Sequence[Any]]  # returns all items of the array under a key

MODEL = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
MERGES = "tokenizer.ggml.merges"
SCORES = "tokenizer.ggml.scores"
TOKEN_TYPES = "tokenizer.ggml.token_type"
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
_READ_WITHOUT_TOKENS = ("general.", "split.", MODEL, PRE_TOKENIZER)
_BYTE = 6  # among the types of tokens
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_NEWER_REMEDY = "if a newer llama.cpp wrote it, use that; otherwise convert the model again"


def token_count(header: Header) -> int:
    """Return the size of the vocabulary, which is the number of the embedding's rows."""
    if _has_no_tokenizer(header):
        size = header.values.get(header.full_key("vocab_size"))
        return size if type(size) is int else 0
    return _length(header.values.get(TOKENS))


def judge_vocabulary(header: Header, common: Common) -> Verdict:
    """Judge the keys that every architecture has, without reading the tokens themselves."""
    if MODEL not in header.values:
        return Verdict([Fault(Kind.KEY, f"it has no tokenizer: it lacks the key {MODEL}")], [])
    keys = dict(common.keys)
    if _has_no_tokenizer(header):
        keys = {name: key for name, key in keys.items() if name.startswith(_READ_WITHOUT_TOKENS)}
        keys["vocab_size"] = Key("uint32", required=True)
    verdict = judge_keys(header, keys)
    if verdict.loads is not True:
        return verdict

    model = header.values[MODEL]
    tokenizer = common.tokenizers.get(model)
    if model in common.untried_tokenizers:
        verdict.doubts.append(f"the tables don't cover the tokenizer {model}")
    elif tokenizer is None:
        _unknown_name("tokenizer", model, common.later["tokenizers"], common, verdict)
    elif tokenizer.needs_tokens:
        _judge_tokens(header, tokenizer, verdict)
        _judge_splitting(header, tokenizer, common, verdict)
    return verdict


def judge_token_texts(header: Header, read_array: ReadArray, common: Common) -> Verdict:
    """Read the tokens, to find any that occur twice, are needed and absent, or are mistyped."""
    tokens = read_array(TOKENS)
    # llama.cpp reads a token as a C string, and gives each empty one a name of its own.
    counts = Counter(token.partition("\0")[0] for token in tokens)
    verdict = Verdict([], [])
    if repeated := [repr(token) for token, count in counts.items() if token and count > 1]:
        message = f"its vocabulary repeats {plural(len(repeated), 'token')}: {some_of(repeated)}"
        remedy = "give each token a text of its own in the source model, and convert it again"
        verdict.faults.append(Fault(Kind.KEY, message, remedy=remedy))

    name = header.values.get("general.name", "").lower()
    for text, needed in common.tokens_by_name.items():
        absent = [token for token in needed if token not in counts]
        if text in name and absent:
            message = f"general.name holds {text!r}, so its vocabulary needs {', '.join(absent)}"
            verdict.faults.append(Fault(Kind.KEY, message, remedy="give it another general.name"))
            break

    if TOKEN_TYPES in header.values:
        typed = zip(tokens, read_array(TOKEN_TYPES), strict=False)
        bytes_ = [token for token, token_type in typed if token_type == _BYTE]
        takes_bytes = common.tokenizers[header.values[MODEL]].takes_bytes
        if odd := [repr(it) for it in bytes_ if not (takes_bytes and _BYTE_TOKEN.fullmatch(it))]:
            verdict.doubts.append(f"{TOKEN_TYPES} marks {some_of(odd)} as bytes")
    return verdict


def _has_no_tokenizer(header: Header) -> bool:
    return header.values.get(MODEL) in ("none", "no_vocab")


def _length(value: Any) -> int:
    if isinstance(value, LongArray):
        return value.length
    return len(value) if isinstance(value, list) else 0


def _judge_tokens(header: Header, tokenizer: Tokenizer, verdict: Verdict) -> None:
    if TOKENS not in header.values:
        verdict.faults.append(Fault(Kind.KEY, f"it has no vocabulary: it lacks the key {TOKENS}"))
        return
    count = token_count(header)
    if count < tokenizer.fewest_tokens:
        verdict.doubts.append(f"its vocabulary has only {plural(count, 'token')}")
    for key in (SCORES, TOKEN_TYPES):
        length = _length(header.values.get(key))
        if key in header.values and length < count:
            message = f"{key} has {plural(length, 'item')}, for {plural(count, 'token')}"
            verdict.faults.append(Fault(Kind.KEY, message))
    if CHARACTER_MAP in header.values and not _is_whole_map(header, CHARACTER_MAP):
        verdict.doubts.append(f"{CHARACTER_MAP} is not laid out as SentencePiece writes it")


def _is_whole_map(header: Header, key: str) -> bool:
    """Return whether a character map is longer than the table whose size it starts with."""
    if header.types[key] not in ("uint8[]", "int8[]"):
        return False
    value = header.values[key]
    start = (value.first if isinstance(value, LongArray) else value)[:4]
    table_size = int.from_bytes(bytes(byte % 256 for byte in start), "little")
    return table_size + 4 < _length(value)


def _judge_splitting(
    header: Header, tokenizer: Tokenizer, common: Common, verdict: Verdict
) -> None:
    name = header.values.get(PRE_TOKENIZER, "")
    is_checked = tokenizer.checks_pre_tokenizer
    if is_checked and name and name not in common.pre_tokenizers:
        _unknown_name("pre-tokenizer", name, common.later["pre_tokenizers"], common, verdict)
    is_excused = is_checked and name in common.pre_tokenizers_without_merges
    if tokenizer.needs_merges and MERGES not in header.values and not is_excused:
        message = f"its BPE vocabulary has no merges: it lacks the key {MERGES}"
        verdict.faults.append(Fault(Kind.KEY, message))


def _unknown_name(
    noun: str, name: str, later: Sequence[str], common: Common, verdict: Verdict
) -> None:
    if name in later:
        verdict.doubts.append(f"its {noun}, {name}, needs a later llama.cpp than {common.build}")
    else:
        message = f"llama.cpp {common.build} knows no {noun} named {clip(name, 60)!r}"
        verdict.faults.append(Fault(Kind.KEY, message, remedy=_NEWER_REMEDY))
