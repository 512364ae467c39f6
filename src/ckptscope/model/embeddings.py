"""Lookup tables and output heads, going by their names."""

import re

_TABLE = re.compile(r"(?:.*\.)?(\w*emb\w*|wte|wpe|shared)(?:\.weight)?", re.S)
_NOT_OF_TOKENS = re.compile(r"pos|wpe|type|segment|patch|time|rel|norm|speaker|lang|proj|_out$")
_OF_TOKENS = re.compile(
    r"(.*\.)?(embed_(text_)?tokens|wte|word_embeddings?|token_embd|tok_embeddings|token_embedding|tokens_embed"
    r"|embed_in|shared|backbone\.embeddings?|transformer\.(w|embeddings))\.weight"
    r"|(embeddings?|w)\.weight",
    re.S,
)
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|embed_out|vocab_projector)\.weight"
    r"|output\.weight",
    re.S,
)
_PERHAPS_HEAD = re.compile(r"(.*\.)?(output|proj_out|head|decoder)\.weight", re.S)


def is_embedding(name: str) -> bool:
    """Whether it is a table with a row for each token, position, speaker or the like."""
    return _TABLE.fullmatch(name) is not None


def is_token_embedding(name: str) -> bool:
    table = _TABLE.fullmatch(name)
    return table is not None and not _NOT_OF_TOKENS.search(table[1])


def is_surely_token_embedding(name: str) -> bool:
    return _OF_TOKENS.fullmatch(name) is not None


def is_output_head(name: str) -> bool:
    """Whether it is surely the matrix that scores each token."""
    return _HEAD.fullmatch(name) is not None


def may_be_output_head(name: str) -> bool:
    """Also true of names that other layers have too, so the shape must settle it."""
    return is_output_head(name) or _PERHAPS_HEAD.fullmatch(name) is not None


def has_row_for_each_token(name: str) -> bool:
    return is_token_embedding(name) or is_output_head(name)
