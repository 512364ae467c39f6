"""Groups the tensors of A and B that may hold the same values."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice, product
from typing import NamedTuple

from ckptscope.compare.content.fingerprinter import Glances, casts_between
from ckptscope.compare.matches import Operand
from ckptscope.core.dtypes import DType
from ckptscope.model import derive


class Alike(NamedTuple):
    a: list[Operand]
    b: list[Operand]


def alike_groups(a: Sequence[Operand], b: Sequence[Operand], glances: Glances) -> list[Alike]:
    """Each has tensors of both sides, and no tensor is in two."""
    groups = []
    for (dtype_a, own), (dtype_b, theirs) in product(by_dtype(a).items(), by_dtype(b).items()):
        for dtype in casts_between(dtype_a, dtype_b):
            found = _grouped(
                Alike(own, theirs),
                [glances.fingerprint(item.values, dtype) for item in (*own, *theirs)],
            )
            crowded = [group for group in found if len(group.a) + len(group.b) > 2]
            digests = iter(
                glances.digests(
                    [item.values for group in crowded for item in (*group.a, *group.b)], dtype
                )
            )
            groups += [group for group in found if len(group.a) + len(group.b) == 2]
            groups += [
                part
                for group in crowded
                for part in _grouped(group, list(islice(digests, len(group.a) + len(group.b))))
            ]
    return _joined(groups)


def by_dtype(operands: Iterable[Operand]) -> dict[DType, list[Operand]]:
    found = defaultdict(list)
    for operand in operands:
        found[derive.value_dtype(operand.values)].append(operand)
    return found


def _grouped(operands: Alike, keys: Sequence[Hashable | None]) -> list[Alike]:
    """`keys` are those of A's tensors, then of B's."""
    found: dict[Hashable, Alike] = defaultdict(lambda: Alike([], []))
    for at, (operand, key) in enumerate(zip((*operands.a, *operands.b), keys, strict=True)):
        if key is not None:
            found[key][at >= len(operands.a)].append(operand)
    return [group for group in found.values() if group.a and group.b]


def _joined(groups: Iterable[Alike]) -> list[Alike]:
    """A tensor of ones is in a group for each dtype that the other side has such a tensor in."""
    homes: dict[tuple[int, str], Alike] = {}
    for group in groups:
        members = [(side, item) for side in (0, 1) for item in group[side]]
        earlier = {
            id(home): home for side, item in members if (home := homes.get((side, item.key)))
        }
        sides = [
            list(
                {
                    item.key: item for part in (*earlier.values(), group) for item in part[side]
                }.values()
            )
            for side in (0, 1)
        ]
        whole = Alike(*sides)
        homes |= {(side, item.key): whole for side in (0, 1) for item in whole[side]}
    return list({id(home): home for home in homes.values()}.values())
