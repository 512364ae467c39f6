"""A comparison's tensors as plain data: one by one, collapsed over layers, and by quantization."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import hypot, inf
from operator import attrgetter
from typing import NamedTuple

from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.core.documents import Json
from ckptscope.core.dtypes import DType
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.model.collapsing import collapse_names
from ckptscope.model.heat import EQUAL
from ckptscope.model.name_lists import rows_of_names
from ckptscope.model.quantization.coarseness import scheme_of
from ckptscope.model.roles import is_counter
from ckptscope.model.weights import Weight
from ckptscope.scan.distance import Distance


@dataclass(frozen=True, slots=True)
class Pair:
    """A tensor of A and its partner in B.

    Attributes:
        a: The stored name in A.
        b: The stored name in B.
        name: The weight's name in A's model, which may be a recovered or a float one.
        label_b: The name under which B's tensor is listed.
        status: How they compare.
        is_tolerated: Whether they differ by no more than the tolerance, or as `allow` accepts.
        is_counter: Whether they count steps or batches.
        expected_rel_l2: The error that their quantization usually gives, if that is known.
        is_as_expected: Whether theirs is within what it may give; None if that is not known.
        transforms: What was done to the stored tensors to compare them, in words.
        distance: How far apart they are; None if their values were not compared.
        sort_error: The relative L2, which is least for equal ones and infinite if unmeasurable.
        dtype_a, dtype_b: As they are stored.
        shape_a, shape_b: As they were compared.
        scheme_a, scheme_b: The quantization of each, if it has one.
    """

    a: str
    b: str
    name: str
    label_b: str
    status: Status
    is_tolerated: bool
    is_counter: bool
    expected_rel_l2: float | None
    is_as_expected: bool | None
    transforms: list[str]
    distance: Distance | None
    sort_error: float
    dtype_a: DType
    dtype_b: DType
    shape_a: Shape
    shape_b: Shape
    scheme_a: str | None
    scheme_b: str | None

    @classmethod
    def of(cls, pair: ComparedPair, tolerance: float, prefix_b: str) -> "Pair":
        """Return the plain data of a compared pair. B's tensors are listed without `prefix_b`."""
        a, b = pair.a, pair.b
        label_b = b.stored.label
        if b.quantized:  # which is listed as its codes
            label_b = b.quantized.packed.label.removeprefix(prefix_b)
        return cls(
            a=a.stored.name,
            b=b.stored.name,
            name=a.name,
            label_b=label_b,
            status=pair.status,
            is_tolerated=not pair.is_same and pair.is_within(tolerance),
            is_counter=is_counter(b.stored),
            expected_rel_l2=pair.expected.rel_l2 if pair.expected else None,
            is_as_expected=pair.is_as_expected,
            transforms=pair.transforms,
            distance=pair.distance,
            sort_error=pair.sort_error,
            dtype_a=a.stored.dtype,
            dtype_b=b.stored.dtype,
            shape_a=a.shape,
            shape_b=b.shape,
            scheme_a=scheme_of(a),
            scheme_b=scheme_of(b),
        )

    @property
    def rel_l2(self) -> float | None:
        """‖b − a‖ / ‖a‖; None where that is undefined, or wasn't measured."""
        return self.distance.rel_l2 if self.distance else None

    @property
    def cosine(self) -> float | None:
        """The cosine of the angle between them; None as for `rel_l2`."""
        return self.distance.cosine if self.distance else None

    @property
    def max_abs(self) -> float | None:
        """The largest difference of one element; None as for `rel_l2`."""
        return self.distance.max_abs if self.distance else None

    @property
    def is_broken(self) -> bool:
        """Whether one side has a NaN or an Inf that the other lacks."""
        if self.distance is None:
            return False
        return bool(self.distance.incomparable) and any(self.distance.non_finite)

    def to_json(self) -> Json:
        """Return its part of what `--json` prints."""
        differing = non_finite = None
        if self.distance:
            differing = self.distance.differing
            if any(self.distance.non_finite):
                non_finite = self.distance.non_finite._asdict()
        return {
            "a": self.a,
            "b": self.b,
            "status": self.status,
            "transforms": self.transforms,
            "rel_l2": self.rel_l2,
            "expected_rel_l2": self.expected_rel_l2,
            "as_expected": self.is_as_expected,
            "cosine": self.cosine,
            "max_abs": self.max_abs,
            "differing": differing,
            "non_finite": non_finite,
            "dtype_a": self.dtype_a,
            "dtype_b": self.dtype_b,
            "shape_a": list(self.shape_a),
            "shape_b": list(self.shape_b),
        }


class TensorError(NamedTuple):
    """How far a tensor is from its partner, in a form that `overall_error` can combine.

    Attributes:
        rel_l2: The relative L2. It is `EQUAL` for equal tensors, and infinite where there is none.
        length: Its partner's L2 norm, where their values differ.
        apart: The L2 norm of their difference; infinite if that can't be measured.
        is_counter: Whether it counts steps or batches.
        why_unmeasured: What is said in place of an infinite `rel_l2`.
    """

    rel_l2: float
    length: float = 0.0
    apart: float = inf
    is_counter: bool = False
    why_unmeasured: str = "not measurable"

    @classmethod
    def of(cls, pair: Pair) -> "TensorError":
        """Return the error of a pair."""
        distance = pair.distance
        if pair.status is Status.SAME:
            return cls(EQUAL)
        if pair.status is Status.SHAPE:
            return cls(inf, why_unmeasured=f"was {shape_text(pair.shape_a)}")
        if distance is None:
            return cls(inf, why_unmeasured="not compared")
        if pair.is_broken:
            is_in_b = distance.non_finite.nan_b or distance.non_finite.inf_b
            return cls(inf, why_unmeasured="has NaN or Inf" if is_in_b else "had NaN or Inf")
        if distance.incomparable:
            return cls(inf)
        error = cls(pair.sort_error, distance.lengths.a, distance.lengths.apart, pair.is_counter)
        if not error.length:
            return error._replace(why_unmeasured="was all zeros")
        return error


def overall_error(changed: Sequence[TensorError]) -> float:
    """Return the relative L2 of some tensors that changed, taken as one."""
    length = hypot(*(error.length for error in changed))
    if not length:
        return inf
    return hypot(*(error.apart for error in changed)) / length


@dataclass(frozen=True)
class UnpairedTensor:
    """A stored tensor that has no partner.

    Attributes:
        name: The stored one.
        label: The one under which it is listed.
        shown_as: The label, or for a computed weight, that weight's name.
        shape: As it is stored, or as it was computed.
    """

    name: str
    label: str
    shown_as: str
    shape: Shape


@dataclass(frozen=True)
class PairRow:
    """The pairs of one role in several layers."""

    label: str
    pairs: list[Pair]
    worst: Pair

    @classmethod
    def of(cls, label: str, pairs: list[Pair]) -> "PairRow":
        """Return the row of these pairs."""
        return cls(label, pairs, max(pairs, key=attrgetter("sort_error")))


@dataclass(frozen=True)
class UnpairedRow:
    """The unpaired tensors of one role in several layers."""

    label: str
    tensors: int
    shapes: list[Shape]


@dataclass(frozen=True)
class QuantizationCost:
    """The error of one scheme.

    Attributes:
        dtype: The scheme, or the change of scheme.
        tensors: How many it changed.
        rel_l2: The error of all of them as one.
        worst: The largest error of one.
        expected: The error that they should have as one; None if that is not known.
        unexpected: The names in B of those whose error is more than the scheme explains.
    """

    dtype: str
    tensors: int
    rel_l2: float | None
    worst: float | None
    expected: float | None
    unexpected: list[str]


def unpaired_tensors(weights: Iterable[Weight]) -> list[UnpairedTensor]:
    """Return each stored tensor behind these weights, once."""
    tensors = {}
    for weight in weights:
        stored, values = weight.stored, weight.without_layout_steps().values
        shown_as = stored.label if values is stored else weight.name
        tensors[stored.name] = UnpairedTensor(stored.name, stored.label, shown_as, values.shape)
    return list(tensors.values())


def pair_rows(pairs: Sequence[Pair], is_wanted: Callable[[Pair], bool]) -> list[PairRow]:
    """Return the wanted pairs with their layers collapsed, the worst first.

    A label that also covers a pair that is not wanted starts with `some of`.
    """
    if not any(map(is_wanted, pairs)):
        return []
    rows = []
    names = [pair.name for pair in pairs]
    for role in collapse_names(names):
        wanted = [pairs[at] for at in role.members if is_wanted(pairs[at])]
        if len(wanted) == len(role.members):
            rows.append(PairRow.of(role.label_among(names), wanted))
            continue
        for label, positions in rows_of_names([pair.name for pair in wanted]):
            rows.append(PairRow.of(label, [wanted[at] for at in positions]))
    return sorted(rows, key=lambda row: -row.worst.sort_error)


def unpaired_rows(tensors: Sequence[UnpairedTensor]) -> list[UnpairedRow]:
    """Return the tensors with their layers collapsed."""
    rows = []
    for label, positions in rows_of_names([tensor.shown_as for tensor in tensors]):
        shapes = dict.fromkeys(tensors[at].shape for at in positions)
        rows.append(UnpairedRow(label, len(positions), list(shapes)))
    return rows


def quantization_costs(pairs: Sequence[Pair]) -> list[QuantizationCost]:
    """Return the error of each scheme, or of each change of scheme, the worst first."""
    by_scheme: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        schemes = dict.fromkeys(scheme for scheme in (pair.scheme_a, pair.scheme_b) if scheme)
        if schemes and pair.distance and pair.distance.differing:
            by_scheme[" to ".join(schemes)].append(pair)
    costs = [_cost(scheme, own) for scheme, own in by_scheme.items()]
    return sorted(costs, key=lambda cost: -(cost.worst or 0))


def _cost(scheme: str, pairs: Sequence[Pair]) -> QuantizationCost:
    distances = [pair.distance for pair in pairs if pair.distance]
    errors = [pair.rel_l2 for pair in pairs if pair.rel_l2 is not None]
    return QuantizationCost(
        dtype=scheme,
        tensors=len(pairs),
        rel_l2=reduce(Distance.merged, distances).rel_l2,
        worst=max(errors, default=None),
        expected=_expected_overall(pairs),
        unexpected=[pair.b for pair in pairs if pair.is_as_expected is False],
    )


def _expected_overall(pairs: Sequence[Pair]) -> float | None:
    """Return the expected error of some pairs as one, in which a long tensor counts for more."""
    lengths, errors = [], []
    for pair in pairs:
        if pair.distance is None or pair.expected_rel_l2 is None:
            return None
        lengths.append(pair.distance.lengths.a)
        errors.append(pair.distance.lengths.a * pair.expected_rel_l2)
    if not any(lengths):
        return None
    return hypot(*errors) / hypot(*lengths)
