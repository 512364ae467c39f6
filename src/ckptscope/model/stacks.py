"""A model's stacks of layers, and the part of its config that describes each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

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


class Stack(NamedTuple):
    prefix: str
    layers: dict[int, dict[str, Tensor]]  # each layer's tensors, by the rest of their names

    @property
    def words(self) -> set[str]:
        return set(re.split(r"[._]", self.prefix))

    def tensors(self, part: re.Pattern[str]) -> list[Tensor]:
        """In every layer, those whose part of the name matches."""
        parts = {name for layer in self.layers.values() for name in layer}
        wanted = sorted(filter(part.fullmatch, parts))
        return [layer[name] for layer in self.layers.values() for name in wanted if name in layer]


def stacks_of(tensors: Iterable[Tensor]) -> list[Stack]:
    """Those that are called layers or blocks; any other numbered list is no stack."""
    found: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        if layer := layer_of(tensor.name):
            found[layer.stack][layer.number][layer.part] = tensor
    return [
        Stack(prefix, dict(sorted(layers.items())))
        for prefix, layers in found.items()
        if _LAYERS.fullmatch(prefix) and _has_linear_layers(layers)
    ]


def _has_linear_layers(layers: Mapping[int, Mapping[str, Tensor]]) -> bool:
    """A list of convolutions or of codebooks is not what a count of layers is about."""
    tensors = [item for layer in layers.values() for item in layer.items()]
    is_flat = all(len(tensor.shape) < 2 for _, tensor in tensors)  # as FSDP leaves them
    return is_flat or any(
        len(tensor.shape) == 2 and "codebook" not in part for part, tensor in tensors
    )


def divide(
    settings: Settings, tensors: Sequence[Tensor], path: str = ""
) -> Iterator[tuple[str, Settings, Sequence[Tensor]]]:
    """Each part of a config with its path there and its tensors, going by the words in their names.

    The language model also gets those that name no part.
    """
    owners = {key: _mentions(key) for key in settings.parts}
    owned: dict[str | None, list[Tensor]] = defaultdict(list)
    by_start: dict[str, str | None] = {}
    for tensor in tensors if owners else ():
        start = re.split(r"\.\d", tensor.name, maxsplit=1)[0]
        if start not in by_start:
            mentions = [
                (found.start(), -len(found[0]), key)
                for key, words in owners.items()
                if (found := words.search(start))
            ]
            by_start[start] = min(mentions)[2] if mentions else None
        owned[by_start[start]].append(tensor)
    rest = owned[None] if owners else tensors
    text = next((key for key, part in settings.parts.items() if part.text is settings.text), None)
    for key, part in settings.parts.items():
        yield from divide(
            part, [*owned[key], *rest] if key == text else owned[key], f"{path}{key}."
        )
    if text is None:
        yield path, settings, rest


def _mentions(key: str) -> re.Pattern[str]:
    word = key.removesuffix("_config")
    return re.compile(
        rf"(?<![a-z])({'|'.join(map(re.escape, _WORDS.get(word, (word,))))})(?![a-z])"
    )
