"""The steps that may end a line of a name map, such as `| split 0` and `| transpose`."""

import re
from collections.abc import Sequence
from enum import StrEnum
from itertools import accumulate
from math import prod
from typing import NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, did_you_mean, plural
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.shapes import (
    LayoutChange,
    Rearrangement,
    Shape,
    excerpt,
    permutation,
    transposition,
)
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive


class Verb(StrEnum):
    SPLIT = "split"
    CONCAT = "concat"
    COPY = "copy"
    TRANSPOSE = "transpose"
    PERMUTE = "permute"
    SQUEEZE = "squeeze"
    UNSQUEEZE = "unsqueeze"
    RESHAPE = "reshape"


# For each verb, the fewest and the most numbers that it takes, and an example.
_FORMS = {
    Verb.SPLIT: (1, 1000, "split 0 64,16,16"),
    Verb.CONCAT: (1, 1, "concat 0"),
    Verb.COPY: (0, 0, "copy"),
    Verb.TRANSPOSE: (0, 0, "transpose"),
    Verb.PERMUTE: (1, MAX_RANK, "permute 0,2,3,1"),
    Verb.SQUEEZE: (0, 1, "squeeze 2"),
    Verb.UNSQUEEZE: (1, 1, "unsqueeze 0"),
    Verb.RESHAPE: (1, MAX_RANK, "reshape 64,-1"),
}


class MapStep(NamedTuple):
    verb: Verb
    numbers: tuple[int, ...] = ()
    part: int | None = None  # of a line's several tensors, the only one that it is for

    def __str__(self) -> str:
        lists = [self.numbers[:1], self.numbers[1:]] if self.verb is Verb.SPLIT else [self.numbers]
        words = [self.verb, *(",".join(map(str, numbers)) for numbers in lists if numbers)]
        return " ".join(words) + ("" if self.part is None else f" @{self.part}")

    def apply(self, tensors: Sequence[Tensor], names: int) -> list[Tensor]:
        """`names` is how many the line ends in. Raises ValueError, saying why, on a misfit."""
        if self.part is not None:
            _require(self.part < len(tensors), f"parts count from 0, and there are {len(tensors)}")
            changed = self._replace(part=None).apply([tensors[self.part]], 1)
            return [*tensors[: self.part], *changed, *tensors[self.part + 1 :]]
        if self.verb is Verb.CONCAT:
            return [_concatenated(tensors, self.numbers[0])]
        if self.verb is Verb.SPLIT:
            return [
                part
                for tensor in tensors
                for part in _split(tensor, self.numbers, names // len(tensors))
            ]
        if self.verb is Verb.COPY:
            return [tensor for tensor in tensors for _ in range(names // len(tensors))]
        return [
            derive.rearranged(tensor, self._rearrangement(tensor.value_shape)) for tensor in tensors
        ]

    def _rearrangement(self, shape: Shape) -> Rearrangement:
        sizes, numbers = list(shape), self.numbers
        match self.verb:
            case Verb.TRANSPOSE:
                _require(len(shape) == 2, "it needs a matrix; `permute` takes any other")
                return transposition(shape)
            case Verb.PERMUTE:
                axes = [_axis(number, len(shape)) for number in numbers]
                _require(sorted(axes) == list(range(len(shape))), "it must name each axis once")
                return permutation(shape, axes)
            case Verb.SQUEEZE if numbers:
                _require(
                    sizes.pop(_axis(numbers[0], len(shape))) == 1, "that axis is longer than 1"
                )
                return excerpt(LayoutChange.SQUEEZE, tuple(sizes))
            case Verb.SQUEEZE:
                return excerpt(LayoutChange.SQUEEZE, tuple(size for size in shape if size != 1))
            case Verb.UNSQUEEZE:
                _require(len(shape) < MAX_RANK, "it has too many axes already")
                sizes.insert(_axis(numbers[0], len(shape) + 1), 1)
                return excerpt(LayoutChange.UNSQUEEZE, tuple(sizes))
        known = prod(size for size in numbers if size != -1)
        sizes = [prod(shape) // (known or 1) if size == -1 else size for size in numbers]
        fits = numbers.count(-1) <= 1 and min(sizes) >= 0 and prod(sizes) == prod(shape)
        _require(fits, f"it has {plural(prod(shape), 'element')}")
        return excerpt(LayoutChange.RESHAPE, tuple(sizes))


def parse_step(text: str, where: str) -> MapStep:
    part = re.search(r"@\s*([0-9]{1,4})\s*$", text)
    word, _, rest = " ".join(text[: part and part.start()].split()).partition(" ")
    if word.lower() not in _FORMS:
        raise UsageError(
            f"{where}: {clip(word, 40)!r} is no step", did_you_mean(word, _FORMS, "steps")
        )
    verb, items = Verb(word.lower()), re.findall(r"[^\s,()\[\]]+", rest)
    fewest, most, example = _FORMS[verb]
    if not (
        fewest <= len(items) <= most and all(re.fullmatch(r"-?[0-9]{1,18}", item) for item in items)
    ):
        raise UsageError(
            f"{where}: {clip(text.strip(), 60)!r} is not a whole step",
            f"write it as in `{example}`",
        )
    return MapStep(verb, tuple(map(int, items)), part and int(part[1]))


def _split(tensor: Tensor, numbers: tuple[int, ...], count: int) -> list[Tensor]:
    axis = _axis(numbers[0], len(tensor.value_shape))
    size = tensor.value_shape[axis]
    lengths = numbers[1:] or (size // (count or 1),) * count
    _require(len(lengths) == count, f"it makes {len(lengths)} parts, for {plural(count, 'name')}")
    how = "don't add up to" if numbers[1:] else "can't be equal, with"
    _require(
        sum(lengths) == size and min(lengths, default=0) > 0,
        f"{count} parts {how} {size:,} along that axis",
    )
    starts = accumulate(lengths, initial=0)
    return [
        derive.narrowed(tensor, axis, start, length)
        for start, length in zip(starts, lengths, strict=False)
    ]


def _concatenated(tensors: Sequence[Tensor], number: int) -> Tensor:
    axis = _axis(number, len(tensors[0].value_shape))
    others = {
        (len(t.value_shape), t.value_shape[:axis], t.value_shape[axis + 1 :]) for t in tensors
    }
    _require(len(others) == 1, "their other axes differ")
    dtypes = {derive.value_dtype(tensor) for tensor in tensors}
    _require(
        len(dtypes) == 1 or all(dtype.kind is Kind.FLOAT for dtype in dtypes), "their dtypes differ"
    )
    return derive.concatenated(tensors, axis)


def _axis(number: int, rank: int) -> int:
    _require(-rank <= number < rank, f"there is no axis {number}")
    return number % rank


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
