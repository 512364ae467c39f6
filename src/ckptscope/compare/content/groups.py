"""Groups the weights of A and B that may hold the same values."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from ckptscope.compare.content.fingerprinter import Fingerprinter, casts_between
from ckptscope.core.dtypes import DType
from ckptscope.model import derive
from ckptscope.model.weights import Weight


@dataclass(eq=False)
class CandidateGroup:
    """Weights of both sides that nothing has distinguished so far."""

    a: list[Weight] = field(default_factory=list)
    b: list[Weight] = field(default_factory=list)

    @property
    def members(self) -> list[Weight]:
        """The weights of both sides."""
        return self.a + self.b

    @property
    def is_one_pair(self) -> bool:
        """Whether each side has exactly one weight in the group."""
        return len(self.a) == len(self.b) == 1


def candidate_groups(
    a: Sequence[Weight], b: Sequence[Weight], fingerprinter: Fingerprinter
) -> list[CandidateGroup]:
    """Return groups that each have weights of both sides. No weight is in two."""
    groups = []
    for (dtype_a, in_a), (dtype_b, in_b) in product(by_dtype(a).items(), by_dtype(b).items()):
        for dtype in casts_between(dtype_a, dtype_b):
            groups += _split_by_values(CandidateGroup(in_a, in_b), dtype, fingerprinter)
    return _join_overlapping(groups)


def by_dtype(weights: Iterable[Weight]) -> dict[DType, list[Weight]]:
    """Return the weights by the dtype that their values are read as."""
    found = defaultdict(list)
    for weight in weights:
        found[derive.value_dtype(weight.values)].append(weight)
    return found


def _split_by_values(
    whole: CandidateGroup, dtype: DType | None, fingerprinter: Fingerprinter
) -> list[CandidateGroup]:
    """Split a group by fingerprints, and where those leave a choice, by digests of all values."""
    fingerprints = {
        weight: fingerprinter.fingerprint(weight.values, dtype) for weight in whole.members
    }
    found = _split(whole, fingerprints)
    groups = [group for group in found if group.is_one_pair]
    crowded = [group for group in found if not group.is_one_pair]

    members = [weight for group in crowded for weight in group.members]
    digests = fingerprinter.digests([weight.values for weight in members], dtype)
    digest_of = dict(zip(members, digests, strict=True))
    for group in crowded:
        groups += _split(group, digest_of)
    return groups


def _split(whole: CandidateGroup, keys: Mapping[Weight, Hashable | None]) -> list[CandidateGroup]:
    by_key: dict[Hashable | None, CandidateGroup] = defaultdict(CandidateGroup)
    for weight in whole.a:
        by_key[keys[weight]].a.append(weight)
    for weight in whole.b:
        by_key[keys[weight]].b.append(weight)
    by_key.pop(None, None)
    return [group for group in by_key.values() if group.a and group.b]


def _join_overlapping(groups: Iterable[CandidateGroup]) -> list[CandidateGroup]:
    """Join the groups that share a weight.

    A tensor of ones is in a group for each dtype that the other side has such a tensor in.
    """
    group_of: dict[Weight, CandidateGroup] = {}
    for group in groups:
        earlier = (group_of[weight] for weight in group.members if weight in group_of)
        parts = [*dict.fromkeys(earlier), group]
        in_a = dict.fromkeys(weight for part in parts for weight in part.a)
        in_b = dict.fromkeys(weight for part in parts for weight in part.b)
        joined = CandidateGroup(list(in_a), list(in_b))
        group_of.update(dict.fromkeys(joined.members, joined))
    return list(dict.fromkeys(group_of.values()))
