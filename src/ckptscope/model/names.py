"""Reads what a tensor's name says: its layer, its wrappers, and if it is an embedding or head."""

import re
from typing import NamedTuple

_NUMBER = r"\d{1,9}"
_LAYER = re.compile(rf"(|.*?\.)({_NUMBER})\.(.+)", re.S)
_FIRST_INDEX = re.compile(r"(.*?(?:\}|\b\d+|\d(?=\.\w+\.))\.)([^.].*)", re.S)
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

# Few listings need these, so they are not compiled until they are used.
_TABLE = r"(?s)(?:.*\.)?(\w*emb\w*|wte|wpe|shared)(?:\.weight)?"
_NOT_OF_TOKENS = r"pos|wpe|type|segment|patch|time|rel|norm|speaker|lang|proj|_out$"
_OF_TOKENS = (
    r"(?s)(.*\.)?(embed_(text_)?tokens|wte|word_embeddings?|token_embd|tok_embeddings"
    r"|token_embedding|tokens_embed|embed_in|shared|backbone\.embeddings?"
    r"|transformer\.(w|embeddings))\.weight"
    r"|(embeddings?|w)\.weight"
)
_HEAD = (
    r"(?s)(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|embed_out|vocab_projector)\.weight"
    r"|output\.weight"
)
_PERHAPS_HEAD = r"(?s)(.*\.)?(output|proj_out|head|decoder)\.weight"


class Layer(NamedTuple):
    """Where a name lies in a stack of repeated layers.

    `model.layers.7.mlp.weight` is part `mlp.weight` of layer 7 in the stack `model.layers.`.
    """

    stack: str
    number: int
    part: str

    @property
    def name(self) -> str:
        """The layer's own path, such as `model.layers.7`."""
        return f"{self.stack}{self.number}"

    @property
    def role(self) -> str:
        """The part, with `*` for an expert's number, so that it is the same in every layer."""
        return _EXPERT.sub("*", self.part)


def layer_of(name: str) -> Layer | None:
    """Return the layer at the first level of a name that is a number; None if no level is."""
    found = _LAYER.fullmatch(name)
    if found is None:
        return None
    stack, number, part = found.groups()
    return Layer(stack, int(number), part)


def split_after_first_index(label: str) -> tuple[str, str] | None:
    """Split a label into a heading and the rest; None if it has no index.

    A collapsed `{0..3}.` counts as an index. So does `block2.`, but not `conv2.` in `conv2.weight`.
    """
    found = _FIRST_INDEX.fullmatch(label)
    if found is None:
        return None
    return found[1], found[2]


def leading_wrappers(name: str) -> str:
    """Return the wrappers' levels that a name starts with, such as `module._orig_mod.`."""
    found = _WRAPPED.match(name)
    if found is None:
        return ""
    return found[0]


def wrappers_in(name: str) -> list[str]:
    """Return each wrapper's level that a name has, at any depth."""
    levels = "".join(_WRAPPED.findall(name)).split(".")[:-1]
    return [f"{level}." for level in levels]


def without_wrappers(name: str) -> str:
    """Return a name as the bare model has it."""
    return _WRAPPED.sub("", name)


def is_embedding(name: str) -> bool:
    """Return whether it names a table with a row for each token, position, speaker or the like."""
    return re.fullmatch(_TABLE, name) is not None


def is_token_embedding(name: str) -> bool:
    """Return whether it names a table, and nothing says that its rows are not for tokens."""
    table = re.fullmatch(_TABLE, name)
    return table is not None and not re.search(_NOT_OF_TOKENS, table[1])


def is_surely_token_embedding(name: str) -> bool:
    """Return whether it is a name that only token embeddings have."""
    return re.fullmatch(_OF_TOKENS, name) is not None


def is_output_head(name: str) -> bool:
    """Return whether it surely names the matrix that scores each token."""
    return re.fullmatch(_HEAD, name) is not None


def may_be_output_head(name: str) -> bool:
    """Return whether some heads have this name. Other layers may too, so the shape must tell."""
    return is_output_head(name) or re.fullmatch(_PERHAPS_HEAD, name) is not None


def has_row_for_each_token(name: str) -> bool:
    """Return whether it names a token embedding or an output head."""
    return is_token_embedding(name) or is_output_head(name)
