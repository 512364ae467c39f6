"""Compares a header's tensors with those that llama.cpp asks for."""

from collections.abc import Iterator
from itertools import dropwhile
from math import prod
from typing import NamedTuple

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.llama_cpp.evaluation import Evaluator, Slot
from ckptscope.core.shapes import Shape

_MOST_REPAIRS = 40  # that are tried on the whole model


class Comparison(NamedTuple):
    """How a header's tensors differ from those that are asked for.

    Attributes:
        used: Those that exist and that the model computes with.
        missing: Those that are required and absent.
        misshapen: Those of `used` that have another shape than the one beside them here.
        unused: The names of those that nothing asks for.
    """

    used: list[Slot]
    missing: list[Slot]
    misshapen: list[tuple[Slot, Shape]]
    unused: list[str]

    @property
    def fits(self) -> bool:
        """Whether there is no difference."""
        return not (self.missing or self.misshapen or self.unused)


class Repair(NamedTuple):
    """A value of one key with which all tensors fit."""

    key: str
    value: int


def compare_tensors(evaluator: Evaluator) -> Comparison:
    """Return how the evaluator's header differs from what its entry asks for."""
    stored = evaluator.header.tensors
    used, missing, misshapen = [], [], []
    unused = dict.fromkeys(stored)
    for template in evaluator.entry.tensors:
        for slot in evaluator.slots(template):
            unused.pop(slot.name, None)
            if slot.name not in stored:
                if not evaluator.value(slot.rule.optional, slot.layer):
                    missing.append(slot)
            elif not evaluator.value(slot.rule.skipped, slot.layer):
                used.append(slot)
                expected = evaluator.shape(slot)
                if not _is_same(expected, stored[slot.name].shape):
                    misshapen.append((slot, expected))
    return Comparison(used, missing, misshapen, list(unused))


def find_repair(evaluator: Evaluator, comparison: Comparison) -> Repair | None:
    """Return the one key, if there is one, whose change alone would make all tensors fit."""
    header, entry = evaluator.header, evaluator.entry
    attempts = 0
    for repair in dict.fromkeys(_likely_repairs(evaluator, comparison)):
        trial = evaluator.on(header.with_key(repair.key, repair.value, "uint32"))
        try:
            # One tensor rules out nearly every value, at a small part of the cost.
            if not all(_fits(trial, slot) for slot, _ in comparison.misshapen[:1]):
                continue
            attempts += 1
            if attempts > _MOST_REPAIRS:
                return None
            if trial.value("layer_span") > len(header.tensors):
                continue
            if all(map(trial.is_met, entry.refusals)) and compare_tensors(trial).fits:
                return repair
        except (NotKnownError, RefusedError):
            continue
    return None


def _likely_repairs(evaluator: Evaluator, comparison: Comparison) -> Iterator[Repair]:
    header = evaluator.header
    if not comparison.misshapen:
        parts = (part for name in header.tensors for part in name.split("."))
        layers = {int(part) for part in parts if part.isdecimal() and len(part) < 4}
        yield Repair("block_count", len(layers))
        # The experts' tensors are stacked along the outermost dimension.
        stacked = (header.tensors[name].shape for name in comparison.unused)
        yield from (Repair("expert_count", shape[0]) for shape in stacked if len(shape) == 3)
        return

    slot, _ = comparison.misshapen[0]
    sizes = header.tensors[slot.name].shape
    for key in evaluator.keys_behind(*slot.rule.shape, layer=slot.layer):
        is_number = not isinstance(header.values.get(header.full_key(key)), list)
        if key in evaluator.entry.keys and is_number:
            values = {*_divisors(prod(sizes[:1])), *_divisors(prod(sizes[-1:])), *sizes}
            values |= {2 * size for size in sizes} | set(range(1, 129))
            yield from (Repair(key, value) for value in sorted(values))


def _divisors(size: int) -> Iterator[int]:
    for small in range(1, 1025):
        if size and size % small == 0:
            yield from (small, size // small)


def _fits(evaluator: Evaluator, slot: Slot) -> bool:
    return _is_same(evaluator.shape(slot), evaluator.header.tensors[slot.name].shape)


def _is_same(first: Shape, second: Shape) -> bool:
    """Compare shapes as ggml does, for which every tensor has four dimensions."""
    if first == second:
        return True
    return list(dropwhile((1).__eq__, first)) == list(dropwhile((1).__eq__, second))
