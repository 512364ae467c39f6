"""The records of a checkpoint's quantized weights, whatever their scheme.

Every listing imports these, so they are named tuples.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Tensor

ReadScalars = Callable[[Tensor], list[float] | None]

_FOR_ACTIVATIONS = re.compile(r"(input|act)[^./]*$")  # in the last level of a name


class Quantized(NamedTuple):
    """A weight that is stored as codes, with scales and other state beside them.

    Attributes:
        name: The one that it has as floats.
        scheme: Such as `GPTQ` or `NVFP4`.
        bits: The width of a code, or None where that can't be told.
        grouping: Which weights share a scale, in words.
        packed: The tensor that holds the codes.
        companions: Its scales, zero points and other state.
        scales: Those companions that multiply it, as numbers.
        parameters: How many weights it has, or None where that can't be told.
        decoder: Gives it as a lazy tensor of floats. Raises MissingScaleError if it is damaged,
            and any other UndecodableError if its layout is not known.
        family: Its decoder, as `methods.toml` names it; empty for a layout that has none.
        unread_options: What is stated for a weight that is refused.
        is_lost: Whether only its scales are there. One of them is then given as `packed`.
        is_always_decoded: As in a GGUF, whose stored types are read as floats too.
    """

    name: str
    scheme: str
    bits: int | None
    grouping: str | None
    packed: Tensor
    companions: tuple[Tensor, ...]
    scales: tuple[Tensor, ...]
    parameters: int | None
    decoder: Callable[[], Tensor]
    family: str = ""
    unread_options: Mapping[str, Any] = {}
    is_lost: bool = False
    is_always_decoded: bool = False

    @property
    def label(self) -> str:
        """The scheme, with its bits where its name doesn't give them."""
        if self.bits is None or str(self.bits) in self.scheme:
            return self.scheme
        return f"{self.scheme} {self.bits}-bit"

    @property
    def weight_companions(self) -> list[Tensor]:
        """The companions that have a part in its values, and don't just describe its input."""
        return [
            part
            for part in self.companions
            if part.graph or not _FOR_ACTIVATIONS.search(part.name.removeprefix(self.name))
        ]

    def decoded(self) -> Tensor:
        """Return the weight as floats. Where it can't be decoded, reading that tensor says why."""
        from ckptscope.model import derive

        try:
            tensor = self.decoder()
        except UndecodableError as error:
            tensor = derive.unknowable(self.packed, error.message, error.hint)
        return tensor._replace(name=self.name)

    def fault(self) -> UndecodableError | None:
        """Return why it can't be decoded, as far as the headers tell."""
        try:
            self.decoder()
        except UndecodableError as error:
            return error
        return None


class Quantization(NamedTuple):
    """How a checkpoint is quantized.

    Attributes:
        weights: Its quantized weights.
        state: The names of all tensors that only describe such weights, or activations.
        unknown: What keeps the model as a whole from being dequantized.
    """

    weights: Sequence[Quantized]
    state: frozenset[str]
    unknown: str | None = None


NO_QUANTIZATION = Quantization([], frozenset())


def present(*parts: Tensor | None) -> tuple[Tensor, ...]:
    """Return those of a weight's parts that are there."""
    return tuple(part for part in parts if part is not None)


def always_decoded(quantization: Quantization) -> dict[str, Quantized]:
    """Return, by name, the weights whose values are never to be given without their scale."""
    return {weight.name: weight for weight in quantization.weights if weight.is_always_decoded}


def how_to_decode(weights: Iterable[Quantized]) -> str:
    """Return the hint for a command that leaves these weights as they are stored."""
    if any(weight.fault() for weight in weights):
        return "`ckptscope check` says why they can't all be decoded"
    return "--dequantize decodes them"


class SchemeUse(NamedTuple):
    """The weights of a checkpoint that are quantized alike."""

    scheme: str
    bits: int | None
    grouping: str | None
    tensors: int


def schemes_among(weights: Iterable[Quantized]) -> list[SchemeUse]:
    """Return each way in which these weights are quantized, the most used first."""
    counts = Counter((weight.scheme, weight.bits, weight.grouping) for weight in weights)
    return [SchemeUse(*kind, count) for kind, count in counts.most_common()]
