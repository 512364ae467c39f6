"""Repeated layers as one row each."""

import re
from collections import Counter, defaultdict
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Role, Tensor, elements_in
from ckptscope.model.collapsing import NameFamily, Pattern, Ranges, as_ranges, collapse_names

PLUMBING = "(graph plumbing)"


class Group(NamedTuple):
    pattern: str  # with `{i}` for each index
    label: str  # with the ranges filled in
    indexes: list[Ranges]
    members: list[Tensor]
    elements: int
    parameters: int

    @property
    def variants(self) -> Counter[tuple[str, tuple[int, ...]]]:
        """How many members have each dtype and shape."""
        return Counter(map(attrgetter("dtype", "shape"), self.members))

    @property
    def numbers(self) -> list[tuple[str, ...]] | None:
        """Each member's digits in each gap. None for names that only look like a pattern."""
        pattern = re.compile(r"(\d+)".join(map(re.escape, self.pattern.split("{i}"))))
        found = [
            item.groups() for tensor in self.members if (item := pattern.fullmatch(tensor.label))
        ]
        return found if len(found) == len(self.members) else None

    @property
    def indexes_by_variant(self) -> dict[tuple[str, tuple[int, ...]], list[Ranges]]:
        """For each dtype and shape, the numbers that its members have in each gap."""
        if len(variants := self.variants) == 1 or not (numbers := self.numbers):
            return dict.fromkeys(variants, self.indexes)
        rows = defaultdict(list)
        for tensor, digits in zip(self.members, numbers, strict=True):
            rows[str(tensor.dtype), tensor.shape].append(digits)
        return {
            variant: [as_ranges(set(map(int, gap))) for gap in zip(*found, strict=True)]
            for variant, found in rows.items()
        }

    @property
    def combinations(self) -> int:
        """How many members there would be, were no combination of the indexes missing."""
        return prod(sum(last - first + 1 for first, last in ranges) for ranges in self.indexes)

    @property
    def inferred(self) -> bool:
        return any(tensor.recovered_name for tensor in self.members)

    def to_json(self) -> dict[str, Any]:
        indexes = self.indexes_by_variant
        return {
            "pattern": self.pattern,
            "count": len(self.members),
            "elements": self.elements,
            "parameters": self.parameters,
            "indexes": [list(map(list, ranges)) for ranges in self.indexes],
            "variants": [
                {
                    "dtype": dtype,
                    "shape": list(shape),
                    "count": count,
                    "indexes": [list(map(list, ranges)) for ranges in indexes[dtype, shape]],
                }
                for (dtype, shape), count in self.variants.items()
            ],
            "inferred": self.inferred,
            "uncertain": any(tensor.name_doubt for tensor in self.members),
        }


def collapse(manifest: Manifest) -> list[Group]:
    """In the file's order. A graph's plumbing, however it is named, is one group at the end."""
    tensors, plumbing = manifest.tensors, []
    if tensors and tensors[0].graph:
        plumbing = [tensor for tensor in tensors if tensor.role is Role.PLUMBING]
        tensors = tuple(tensor for tensor in tensors if tensor.role is not Role.PLUMBING)

    def group(found: NameFamily, members: list[Tensor]) -> Group:
        elements = elements_in(members)
        parameters = sum(map(manifest.parameters_of, members)) if manifest.recounts else elements
        label = members[0].label if len(members) == 1 and members is not plumbing else found.label
        return Group(str(found.pattern), label, found.indexes, members, elements, parameters)

    groups = [
        group(found, [tensors[at] for at in found.members])
        for found in collapse_names(
            [tensor.label if tensor.graph else tensor.name for tensor in tensors]
        )
    ]
    if plumbing:
        groups.append(group(NameFamily(Pattern((PLUMBING,)), [], []), plumbing))
    return groups
