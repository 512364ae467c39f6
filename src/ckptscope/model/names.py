"""Reads what a tensor's name says: its layer, its wrappers, and if it is an embedding or head."""

import re
from typing import NamedTuple

_NUMBER = r"\d{1,9}"
_LAYER = re.compile(rf"(|.*?\.)({_NUMBER})\.(.+)", re.S)
_FIRST_INDEX = re.compile(r"(.*?[\d}]\.)([^.].*)", re.S)
_EXPERT = re.compile(rf"(?<=experts\.){_NUMBER}")

# Each level, and what adds it.
WRAPPERS = {
    "module.": "DistributedDataParallel",
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FullyShardedDataParallel",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "_forward_module.": "Lightning Fabric",
}
# One or more of them, as whole levels of a name.
_WRAPPED = re.compile(f"(?<![^.])(?:{'|'.join(map(re.escape, WRAPPERS))})+")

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


class Layer(NamedTuple):
    """`model.layers.7.mlp.weight` is part `mlp.weight` of layer 7 in the stack `model.layers.`."""

    stack: str
    number: int
    part: str

    @property
    def name(self) -> str:
        return f"{self.stack}{self.number}"

    @property
    def role(self) -> str:
        """The part, with `*` for an expert's number, so that it is the same in every layer."""
        return _EXPERT.sub("*", self.part)


def layer_of(name: str) -> Layer | None:
    """Goes by the first level of the name that is a number; None where no level is."""
    found = _LAYER.fullmatch(name)
    return Layer(found[1], int(found[2]), found[3]) if found else None


def split_after_first_index(label: str) -> tuple[str, str] | None:
    """For headings, where `block2.` and a folded `{0..3}.` count as indexes too."""
    found = _FIRST_INDEX.fullmatch(label)
    return (found[1], found[2]) if found else None


def leading_wrappers(name: str) -> str:
    """Return the wrappers' levels that a name starts with, such as `module._orig_mod.`."""
    found = _WRAPPED.match(name)
    return found[0] if found else ""


def wrappers_in(name: str) -> list[str]:
    """Return each wrapper's level that a name has, at any depth."""
    levels = "".join(_WRAPPED.findall(name)).split(".")[:-1]
    return [f"{level}." for level in levels]


def without_wrappers(name: str) -> str:
    """Return a name as the bare model has it."""
    return _WRAPPED.sub("", name)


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
