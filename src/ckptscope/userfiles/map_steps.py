"""Parses and applies the steps that may end a line of a name map, such as `| transpose`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from math import prod

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, did_you_mean, plural
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.shapes import Rearrangement, Shape, permutation, reshaping, transposition
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive


@dataclass(frozen=True)
class _Syntax:
    fewest_numbers: int
    most_numbers: int
    example: str


_SYNTAX = {
    StepKind.SPLIT: _Syntax(1, 1000, "split 0 64,16,16"),
    StepKind.CONCAT: _Syntax(1, 1000, "concat 0"),
    StepKind.COPY: _Syntax(0, 0, "copy"),
    StepKind.TRANSPOSE: _Syntax(0, 0, "transpose"),
    StepKind.PERMUTE: _Syntax(1, MAX_RANK, "permute 0,2,3,1"),
    StepKind.SQUEEZE: _Syntax(0, 1, "squeeze 2"),
    StepKind.UNSQUEEZE: _Syntax(1, 1, "unsqueeze 0"),
    StepKind.RESHAPE: _Syntax(1, MAX_RANK, "reshape 64,-1"),
    StepKind.SLICE: _Syntax(2, 3, "slice 0 0:32000"),
    StepKind.PAD: _Syntax(2, 2, "pad 0 32064"),
}
_PART = re.compile(r"@\s*([0-9]{1,4})\s*$")
_ARGUMENT = re.compile(r"[^\s,()\[\]]+")
_SLICE = re.compile(r"(\S+) ([^\s:]*) ?: ?([^\s:]*)")
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def parse_step(text: str, where: str) -> Step:
    """Return the step that some text spells. `where` is its place in the map, for messages."""
    part = _PART.search(text)
    word, _, rest = " ".join(_PART.sub("", text).split()).partition(" ")
    if word.lower() not in _SYNTAX:
        hint = did_you_mean(word, _SYNTAX, "steps")
        raise UsageError(f"{where}: {clip(word, 40)!r} is not a step", hint)

    kind = StepKind(word.lower())
    syntax = _SYNTAX[kind]
    arguments = _ARGUMENT.findall(rest)
    if kind is StepKind.SLICE:
        arguments = _slice_arguments(rest)
    is_right_count = syntax.fewest_numbers <= len(arguments) <= syntax.most_numbers
    if not (is_right_count and all(map(_NUMBER.fullmatch, arguments))):
        message = f"{where}: {clip(text.strip(), 60)!r} is not a whole step"
        raise UsageError(message, f"write it as in `{syntax.example}`")

    numbers = tuple(map(int, arguments))
    if part is None:
        return Step(kind, numbers=numbers)
    return Step(kind, numbers=numbers, part=int(part[1]))


def _slice_arguments(text: str) -> list[str]:
    """Return the axis, the start and any stop in `0 8:16`; nothing if it has another form."""
    found = _SLICE.fullmatch(text)
    if found is None:
        return []
    axis, start, stop = found.groups()
    return list(filter(None, [axis, start or "0", stop]))


def apply_step(step: Step, tensors: Sequence[Tensor], name_count: int = 1) -> list[Tensor]:
    """Return what a map's step makes of a line's tensors.

    Args:
        step: One that `parse_step` could have returned.
        tensors: What the line's earlier steps gave.
        name_count: How many new names the line has.

    Raises:
        ValueError: The step doesn't fit the tensors. The message says why.
    """
    if step.part is not None:
        _require(step.part < len(tensors), f"parts count from 0, and there are {len(tensors)}")
        changed = apply_step(step._replace(part=None), [tensors[step.part]])
        return [*tensors[: step.part], *changed, *tensors[step.part + 1 :]]

    names_each = name_count // len(tensors)
    match step.kind:
        case StepKind.CONCAT:
            return [_concatenated(tensors, *step.numbers)]
        case StepKind.SPLIT:
            parts = (_split(tensor, step.numbers, names_each) for tensor in tensors)
            return list(chain.from_iterable(parts))
        case StepKind.COPY:
            _require(names_each > 0, "the line has fewer new names than tensors")
            copies = ([tensor] * names_each for tensor in tensors)
            return list(chain.from_iterable(copies))
        case StepKind.SLICE:
            return [_sliced(tensor, *step.numbers) for tensor in tensors]
        case StepKind.PAD:
            return [_padded(tensor, *step.numbers) for tensor in tensors]
    return [
        derive.rearranged(tensor, rearrangement_of(step, tensor.value_shape)) for tensor in tensors
    ]


def rearrangement_of(step: Step, shape: Shape) -> Rearrangement:
    """Return where a step that only moves elements puts those of a tensor of this shape."""
    sizes = list(shape)
    match step.kind:
        case StepKind.TRANSPOSE:
            _require(len(shape) == 2, "it needs a matrix; `permute` takes any other")
            return transposition(shape)
        case StepKind.PERMUTE:
            axes = [_axis(number, len(shape)) for number in step.numbers]
            _require(sorted(axes) == list(range(len(shape))), "it must name each axis once")
            return permutation(shape, axes)
        case StepKind.SQUEEZE if step.numbers:
            removed = sizes.pop(_axis(step.numbers[0], len(shape)))
            _require(removed == 1, "that axis is longer than 1")
        case StepKind.SQUEEZE:
            sizes = [size for size in shape if size != 1]
        case StepKind.UNSQUEEZE:
            _require(len(shape) < MAX_RANK, "it has too many axes already")
            sizes.insert(_axis(step.numbers[0], len(shape) + 1), 1)
        case _:
            sizes = _new_sizes(step.numbers, prod(shape))
    return reshaping(tuple(sizes))


def _new_sizes(numbers: Sequence[int], elements: int) -> list[int]:
    """Return a reshape's sizes, with the one that is -1 worked out."""
    sizes = list(numbers)
    if -1 in sizes:
        stated = prod(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = elements // max(stated, 1)
    fits = min(sizes) >= 0 and prod(sizes) == elements
    _require(fits, f"it has {plural(elements, 'element')}")
    return sizes


def _split(tensor: Tensor, numbers: tuple[int, ...], count: int) -> list[Tensor]:
    axis = _axis(numbers[0], len(tensor.value_shape))
    size = tensor.value_shape[axis]
    lengths = numbers[1:]
    misfit = "don't add up to"
    if not lengths:
        lengths = tuple(size // count for _ in range(count))
        misfit = "can't be equal, with"
    covers_axis = sum(lengths) == size and min(lengths, default=0) > 0
    _require(covers_axis, f"{len(lengths)} parts {misfit} {size:,} along that axis")

    starts = accumulate(lengths, initial=0)
    return [
        derive.narrowed(tensor, axis, start, length)
        for start, length in zip(starts, lengths, strict=False)
    ]


def _sliced(tensor: Tensor, number: int, start: int, stop: int | None = None) -> Tensor:
    axis = _axis(number, len(tensor.value_shape))
    size = tensor.value_shape[axis]
    _require(max(abs(start), abs(stop or 0)) <= size, f"that axis is only {size:,} long")
    kept = range(size)[start:stop]
    _require(len(kept) > 0, "it keeps nothing")
    return derive.narrowed(tensor, axis, kept.start, len(kept))


def _padded(tensor: Tensor, number: int, length: int) -> Tensor:
    axis = _axis(number, len(tensor.value_shape))
    size = tensor.value_shape[axis]
    _require(length >= size, f"it takes the new length, and that axis is {size:,} long already")
    _require(tensor.dtype != "float8_e8m0fnu", f"{tensor.dtype} has no zero")
    return derive.padded(tensor, axis, length)


def _concatenated(tensors: Sequence[Tensor], number: int, *lengths: int) -> Tensor:
    shapes = [tensor.value_shape for tensor in tensors]
    axis = _axis(number, len(shapes[0]))
    other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    _require(len(other_axes) == 1, "their other axes differ")
    found = tuple(shape[axis] for shape in shapes)
    _require(not lengths or lengths == found, "they have other lengths along that axis")

    dtypes = {derive.value_dtype(tensor) for tensor in tensors}
    are_floats = all(dtype.kind is Kind.FLOAT for dtype in dtypes)
    _require(len(dtypes) == 1 or are_floats, "their dtypes differ")
    return derive.concatenated(tensors, axis)


def _axis(number: int, rank: int) -> int:
    _require(-rank <= number < rank, f"there is no axis {number}")
    return number % rank


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
