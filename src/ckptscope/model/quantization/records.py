"""Weights that are stored quantized, whatever the scheme."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Tensor

ReadScalars = Callable[[Tensor], list[float] | None]

_FOR_ACTIVATIONS = re.compile("input|act")


class Quantized(NamedTuple):
    name: str  # the one that it has as floats
    scheme: str
    bits: int | None
    grouping: str | None  # how many weights share a scale, in words
    packed: Tensor
    companions: tuple[Tensor, ...]  # scales, zero points and other state
    scales: tuple[Tensor, ...]  # those companions that multiply it, as numbers
    parameters: int | None  # None where that can't be told
    decoder: Callable[[], Tensor]  # raises UndecodableError, or its kind MissingScaleError
    family: str = ""  # its decoder, as methods.toml names it; empty for a layout that has none
    unread_options: Mapping[str, Any] = {}  # what is stated for a weight that is refused
    is_lost: bool = False  # only its scales are there, and one of them is given as `packed`
    is_always_decoded: bool = False  # as in a GGUF, whose stored types are read as floats too

    @property
    def label(self) -> str:
        """The scheme, with its bits where its name doesn't give them."""
        says_bits = self.bits is None or str(self.bits) in self.scheme
        return self.scheme if says_bits else f"{self.scheme} {self.bits}-bit"

    @property
    def weight_companions(self) -> list[Tensor]:
        """The companions that have a part in its values, as against describing its input."""
        return [
            part
            for part in self.companions
            if part.graph or not _FOR_ACTIVATIONS.search(part.name.rpartition(".")[2])
        ]

    def decoded(self) -> Tensor:
        """The weight as floats. Where it can't be decoded, reading that tensor says why."""
        from ckptscope.model import derive

        try:
            tensor = self.decoder()
        except UndecodableError as error:
            tensor = derive.unknowable(self.packed, error.message, error.hint)
        return tensor._replace(name=self.name)

    def fault(self) -> UndecodableError | None:
        """Why it can't be decoded, as far as the headers tell."""
        try:
            self.decoder()
        except UndecodableError as error:
            return error
        return None


class Quantization(NamedTuple):
    weights: Sequence[Quantized]
    state: frozenset[str]  # every tensor that only describes quantized weights or activations
    unknown: str | None = None  # what keeps the model as a whole from being dequantized


NO_QUANTIZATION = Quantization([], frozenset())
