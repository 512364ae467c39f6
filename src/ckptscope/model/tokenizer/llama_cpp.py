"""What llama.cpp knows of tokenizers, and a GGUF doesn't say. The facts are in `llama_cpp.toml`."""

import tomllib
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_NO_PRE_TOKENIZER = "default"


class KnownByText(NamedTuple):
    """The tokens of a vocabulary that llama.cpp treats by their text, whatever their types.

    Attributes:
        whole: It never splits these.
        stops: It ends an answer at these.
        no_stops: It goes on after these, even if a key names them.
        plain: It takes these for ordinary text.
    """

    whole: list[str]
    stops: list[str]
    no_stops: list[str]
    plain: list[str]


class Stripping(NamedTuple):
    """What decides which whole tokens swallow the white space beside them."""

    model_name: str
    architecture: str
    pre_tokenizer: str

    def options_for(self, token: str) -> dict[str, bool]:
        """Return a token's `lstrip` and `rstrip`."""
        name = self.model_name.lower()
        has_jina_mask = self.pre_tokenizer.startswith("jina-v2-")
        if has_jina_mask or self.architecture in ("nomic-bert-moe", "jina-bert-v3"):
            return {"lstrip": token == "<mask>"}
        if "phi-3" in name or "phi3" in name:
            return {"rstrip": token not in ("<unk>", "<s>", "<|endoftext|>")}
        return {"lstrip": "modern-bert" in name and token == "[MASK]"}


def defaults_of(kind: str, pre_tokenizer: str) -> dict[str, Any]:
    """Return the special ids that a kind of tokenizer has by default, and which it adds."""
    defaults: dict[str, Any] = _facts()["kinds"].get(kind, {})
    if kind == "gpt2":
        return {**defaults, **splitting_of(pre_tokenizer).get("defaults", {})}
    return defaults


def space_marks() -> dict[str, str]:
    """Return what each kind of tokenizer writes before a word, for the space."""
    marks: dict[str, str] = _facts()["space_marks"]
    return marks


def splitting_of(pre_tokenizer: str) -> dict[str, Any]:
    """Return how a pre-tokenizer splits words, which is empty if that isn't known."""
    return splittings().get(pre_tokenizer or _NO_PRE_TOKENIZER, {})


@cache
def splittings() -> dict[str, dict[str, Any]]:
    """Return how each pre-tokenizer splits words, by name, with its patterns written out."""
    named_patterns = _facts()["patterns"]
    by_name: dict[str, dict[str, Any]] = {}
    for entry in _facts()["splittings"]:
        for key in entry.keys() & {"patterns", "stands_for"}:
            entry[key] = [named_patterns.get(pattern, pattern) for pattern in entry[key]]
        by_name |= dict.fromkeys(entry["names"], entry)
    return by_name


def tokens_known_by_text(vocabulary: Container[str]) -> KnownByText:
    """Return those of a vocabulary's tokens that llama.cpp knows by their text."""
    facts = _facts()["tokens"]
    stops = [text for text in facts["stops"] if text in vocabulary]
    whole = stops + [text for text in facts["whole"] if text in vocabulary]
    no_stops, plain = [], []
    for exception in facts["exceptions"]:
        token = exception["token"]
        if all(text in vocabulary for text in (token, *exception["beside"])):
            no_stops.append(token)
            if exception.get("is_plain"):
                plain.append(token)
    return KnownByText(whole, stops, no_stops, plain)


@cache
def _facts() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
