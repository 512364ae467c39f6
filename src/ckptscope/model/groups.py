"""Groups a checkpoint's tensors so that each weight of its repeated layers is one row."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from ckptscope.core.documents import Json
from ckptscope.core.manifest import Manifest
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Role, Tensor, elements_in, labels_of
from ckptscope.model.collapsing import Pattern, Ranges, as_ranges, collapse_names, combinations_of

PLUMBING = "(graph plumbing)"

Variant = tuple[str, Shape]  # a dtype and a shape


class Group(NamedTuple):
    """Tensors whose names differ only in their indexes, such as one weight of every layer."""

    pattern: str  # with `{i}` for each index
    label: str  # with the ranges filled in
    indexes: list[Ranges]
    members: list[Tensor]
    elements: int
    parameters: int

    @property
    def variants(self) -> Counter[Variant]:
        """How many members have each dtype and shape."""
        return Counter(map(attrgetter("dtype", "shape"), self.members))

    @property
    def numbers(self) -> list[tuple[str, ...]] | None:
        """Each member's digits in each gap. None for names that only look like a pattern."""
        expression = Pattern(tuple(self.pattern.split("{i}"))).expression
        numbers = []
        for label in labels_of(self.members):
            found = expression.fullmatch(label)
            if found is None:
                return None
            numbers.append(found.groups())
        return numbers

    @property
    def indexes_by_variant(self) -> dict[Variant, list[Ranges]]:
        """For each dtype and shape, the numbers that its members have in each gap."""
        variants = self.variants
        numbers = self.numbers if len(variants) > 1 else None
        if not numbers:
            return dict.fromkeys(variants, self.indexes)
        by_variant = defaultdict(list)
        for tensor, digits in zip(self.members, numbers, strict=True):
            by_variant[str(tensor.dtype), tensor.shape].append(digits)
        return {variant: _ranges_by_gap(rows) for variant, rows in by_variant.items()}

    @property
    def combinations(self) -> int:
        """How many members it would have with every combination of the indexes."""
        return combinations_of(self.indexes)

    @property
    def inferred(self) -> bool:
        """Whether any member's name was recovered from a graph."""
        return any(tensor.recovered_name for tensor in self.members)

    def to_json(self) -> Json:
        """Return it as `inspect --json` lists it."""
        indexes = self.indexes_by_variant
        variants = [
            {
                "dtype": dtype,
                "shape": list(shape),
                "count": count,
                "indexes": _indexes_json(indexes[dtype, shape]),
            }
            for (dtype, shape), count in self.variants.items()
        ]
        return {
            "pattern": self.pattern,
            "count": len(self.members),
            "elements": self.elements,
            "parameters": self.parameters,
            "indexes": _indexes_json(self.indexes),
            "variants": variants,
            "inferred": self.inferred,
            "uncertain": any(tensor.name_doubt for tensor in self.members),
        }


def _ranges_by_gap(rows: list[tuple[str, ...]]) -> list[Ranges]:
    """Return the numbers in each gap, given a row of digits for each name."""
    return [as_ranges(set(map(int, column))) for column in zip(*rows, strict=True)]


def _indexes_json(indexes: list[Ranges]) -> list[list[list[int]]]:
    return [list(map(list, ranges)) for ranges in indexes]


def collapse(manifest: Manifest) -> list[Group]:
    """Return a manifest's tensors in groups, in the file's order.

    A graph's plumbing, however it is named, is one group at the end.
    """
    tensors: Sequence[Tensor] = manifest.tensors
    plumbing = []
    if tensors and tensors[0].is_in_graph:
        plumbing = [tensor for tensor in tensors if tensor.role is Role.PLUMBING]
        tensors = [tensor for tensor in tensors if tensor.role is not Role.PLUMBING]

    groups = []
    labels = labels_of(tensors)
    for family in collapse_names(labels):
        members = [tensors[at] for at in family.members]
        label = family.label_among(labels)
        groups.append(_group(str(family.pattern), label, family.indexes, members, manifest))
    if plumbing:
        groups.append(_group(PLUMBING, PLUMBING, [], plumbing, manifest))
    return groups


def _group(
    pattern: str, label: str, indexes: list[Ranges], members: list[Tensor], manifest: Manifest
) -> Group:
    elements = parameters = elements_in(members)
    if manifest.recounts:
        parameters = sum(map(manifest.parameters_of, members))
    return Group(pattern, label, indexes, members, elements, parameters)
