"""Where a name lies in a stack of repeated layers."""

import re
from typing import NamedTuple

_NUMBER = r"\d{1,9}"
_LAYER = re.compile(rf"(|.*?\.)({_NUMBER})\.(.+)", re.S)
_FIRST_INDEX = re.compile(r"(.*?[\d}]\.)([^.].*)", re.S)
_EXPERT = re.compile(rf"(?<=experts\.){_NUMBER}")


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
