"""Finds a model's stacks of layers, and divides its tensors among the parts of its config."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ckptscope.core.tensors import Tensor
from ckptscope.model.names import layer_of
from ckptscope.model.settings.record import Settings

_LAYERS = re.compile(r"(?!.*(conv|fpn|pan)_\w+\.$)(.*[._])?(layers?|h|blocks?|blk|resblocks)\.")
# Words in a tensor's name that tell which part of a model it belongs to.
_WORDS = {
    "text": ("text", "language", "llm"),
    "vision": ("vision", "visual", "image"),
    "audio": ("audio", "speech"),
}


@dataclass(frozen=True)
class Stack:
    """A numbered list of layers, such as `model.layers.`."""

    prefix: str
    layers: dict[int, dict[str, Tensor]]  # each layer's tensors, by the rest of their names

    @property
    def words(self) -> set[str]:
        """The words in its prefix."""
        return set(re.split(r"[._]", self.prefix))

    def tensors(self, part: re.Pattern[str]) -> list[Tensor]:
        """Return the tensors of every layer whose part of the name matches."""
        parts = {name for layer in self.layers.values() for name in layer}
        wanted = sorted(filter(part.fullmatch, parts))
        return [layer[name] for layer in self.layers.values() for name in wanted if name in layer]


def stacks_of(tensors: Iterable[Tensor]) -> list[Stack]:
    """Return the numbered lists that are called layers or blocks. No other list is a stack."""
    by_prefix: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        if layer := layer_of(tensor.name):
            by_prefix[layer.stack][layer.number][layer.part] = tensor
    return [
        Stack(prefix, dict(sorted(layers.items())))
        for prefix, layers in by_prefix.items()
        if _LAYERS.fullmatch(prefix) and _has_linear_layers(layers)
    ]


def _has_linear_layers(layers: Mapping[int, Mapping[str, Tensor]]) -> bool:
    """Return whether a list has linear layers.

    One of convolutions or of codebooks is not what a config's count of layers is about.
    """
    parts = [item for layer in layers.values() for item in layer.items()]
    if all(len(tensor.shape) < 2 for _, tensor in parts):  # flattened, as FSDP leaves them
        return True
    return any(len(tensor.shape) == 2 and "codebook" not in part for part, tensor in parts)


def divide(
    settings: Settings, tensors: Sequence[Tensor], path: str = ""
) -> Iterator[tuple[str, Settings, Sequence[Tensor]]]:
    """Yield each part of a config: its path there, its settings and its tensors.

    A tensor goes to the part that its name mentions. The language model also gets the others.
    """
    if not settings.parts:
        yield path, settings, tensors
        return
    by_part = _tensors_by_part(settings.parts, tensors)
    unclaimed = by_part[None]
    language_model = _language_model_key(settings)
    for key, part in settings.parts.items():
        own = by_part[key]
        if key == language_model:
            own = own + unclaimed
        yield from divide(part, own, f"{path}{key}.")
    if language_model is None:
        yield path, settings, unclaimed


def _language_model_key(settings: Settings) -> str | None:
    """Return the key of the part that is the language model, or holds it."""
    for key, part in settings.parts.items():
        if part.text is settings.text:
            return key
    return None


def _tensors_by_part(
    keys: Iterable[str], tensors: Sequence[Tensor]
) -> dict[str | None, list[Tensor]]:
    """Group tensors by the part that their names mention before any number, or under None."""
    patterns = {key: _mention_pattern(key) for key in keys}

    @cache
    def first_mentioned(start: str) -> str | None:
        mentions = []
        for key, pattern in patterns.items():
            if found := pattern.search(start):
                mentions.append((found.start(), -len(found[0]), key))  # the longer word wins a tie
        if not mentions:
            return None
        _, _, key = min(mentions)
        return key

    by_part: dict[str | None, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        start = re.split(r"\.\d", tensor.name, maxsplit=1)[0]
        by_part[first_mentioned(start)].append(tensor)
    return by_part


def _mention_pattern(key: str) -> re.Pattern[str]:
    """Return a pattern for the words by which names mention a part, such as `vision_config`."""
    word = key.removesuffix("_config")
    synonyms = "|".join(map(re.escape, _WORDS.get(word, (word,))))
    return re.compile(rf"(?<![a-z])({synonyms})(?![a-z])")
