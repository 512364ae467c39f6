"""Distinguishes a model for llama.cpp from the other things that a GGUF may hold."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.model.settings.gguf import ARCHITECTURE

CONVERT_AGAIN = "convert the model again, with a current llama.cpp"
ONLY_A_VOCABULARY = "it is a vocabulary, not a model"
# llama.cpp reads each of these beside a model, and by other code.
_COMPANIONS_BY_TYPE = {
    "adapter": "an adapter",
    "mmproj": "a multimodal projector",
    "imatrix": "an importance matrix",
}
_COMPANIONS_BY_ARCHITECTURE = {
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
}
_OWN_NAME = re.compile(r"((enc|dec)\.)?blk\.\d+\.|token_embd\.weight$")
_TOWER_NAMES = ("v.", "a.", "mm.")
# llama.cpp's converter writes several of these, so one that is lost doesn't disguise its file.
_TOKENIZER_KEYS = tuple(
    f"tokenizer.ggml.{name}" for name in ("model", "pre", "merges", "scores", "token_type")
)


def why_not_a_model(contents: Contents) -> str | None:
    """Return the reason, if a GGUF is one of llama.cpp's files that are not models."""
    metadata = contents.metadata
    companion = _COMPANIONS_BY_TYPE.get(str(metadata.get("general.type")))
    companion = companion or _COMPANIONS_BY_ARCHITECTURE.get(str(metadata.get(ARCHITECTURE)))
    if companion:
        return f"it is {companion}, not a model"
    return ONLY_A_VOCABULARY if is_vocabulary(contents) else None


def is_vocabulary(contents: Contents) -> bool:
    """Return whether a GGUF has a tokenizer, and no tensors."""
    return not contents.tensors and describes_tokenizer(contents)


def why_for_another_runtime(contents: Contents) -> str | None:
    """Return the reason, if a GGUF's tensors show that it was written for another program."""
    names = [tensor.name for tensor in contents.tensors]
    if not names or why_not_a_model(contents):
        return None
    if not any(map(_OWN_NAME.match, names)):
        return "its tensors don't have llama.cpp's names"

    # llama.cpp keeps these in a file of their own, which is its multimodal projector.
    architecture = contents.metadata.get(ARCHITECTURE)
    tower_keys = (f"{architecture}.vision.", f"{architecture}.audio.")
    has_tower = any(name.startswith(_TOWER_NAMES) for name in names)
    if has_tower and any(key.startswith(tower_keys) for key in contents.metadata):
        return "it holds its vision or audio model too, as files for Ollama's own engine do"
    return None


def describes_tokenizer(contents: Contents) -> bool:
    """Return whether a GGUF says how to tokenize, as all from llama.cpp's converter do."""
    return any(key in contents.metadata for key in _TOKENIZER_KEYS)
