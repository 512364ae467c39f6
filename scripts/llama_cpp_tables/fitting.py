"""Finds formulas that give observed truths and sizes, from candidates' values in the same rows."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.bool_]  # a truth for each row
Sizes = NDArray[np.int64]
Fit = Callable[[Rows], str | None]


def grouped(formula: str) -> str:
    """Return a formula in brackets, unless it is one term."""
    depth = 0
    for character in formula:
        depth += (character == "(") - (character == ")")
        if character == " " and not depth:
            return f"({formula})"
    return formula


def negated(formula: str) -> str:
    """Return the opposite of a truth."""
    if formula in ("True", "False"):
        return str(formula == "False")
    rest = formula.removeprefix("not ")
    if rest != formula and grouped(rest) == rest:
        return rest
    return f"not {grouped(formula)}"


def fit_truth(target: Rows, rows: Rows, facts: Mapping[str, Rows]) -> str | None:
    """Return a formula of facts that equals `target` in `rows`."""
    literals = {}
    for fact, values in facts.items():  # of two that fit, the earlier is taken
        literals |= {fact: values, negated(fact): ~values}

    def simple(part: Rows) -> str | None:
        if not (target & part).any():
            return "False"
        if terms := _conjunction(target, part, literals):
            return _joined(" and ", terms)
        if terms := _conjunction(~target, part, literals):
            return _joined(" or ", [negated(term) for term in terms])
        return None

    return simple(rows) or _split(simple, rows, facts)


def _joined(connective: str, terms: list[str]) -> str:
    is_compound = [" and " in term or " or " in term for term in terms]
    if len(terms) > 1:
        terms = [grouped(t) if c else t for t, c in zip(terms, is_compound, strict=True)]
    return connective.join(terms)


def _conjunction(target: Rows, rows: Rows, literals: Mapping[str, Rows]) -> list[str] | None:
    """Return literals that all hold just where `target` does."""
    wanted, unwanted = target & rows, ~target & rows
    necessary = {name: values for name, values in literals.items() if values[wanted].all()}
    terms = []
    while unwanted.any():
        left = {name: np.count_nonzero(values & unwanted) for name, values in necessary.items()}
        best = min(left, key=left.__getitem__, default=None)
        if best is None or left[best] == np.count_nonzero(unwanted):
            return None
        terms.append(best)
        unwanted = unwanted & necessary[best]
    return terms or ["True"]


def _split(simple: Fit, rows: Rows, facts: Mapping[str, Rows]) -> str | None:
    """Return the shortest choice, by one fact, between two simple formulas."""
    choices = []
    for fact, values in facts.items():
        where, elsewhere = rows & values, rows & ~values
        if not (where.any() and elsewhere.any()):
            continue
        if (first := simple(where)) and (second := simple(elsewhere)):
            choices.append(f"{grouped(first)} if {fact} else {grouped(second)}")
    return min(choices, key=len, default=None)


class SizeFitter:
    """Fits sizes with multiples of the candidates and their products, and with sums of two.

    Args:
        sizes: Each candidate's value in every row, with the preferred candidates first.
        facts: Those that may choose between two formulas.
    """

    def __init__(self, sizes: Mapping[str, Sizes], facts: Mapping[str, Rows]) -> None:
        distinct: dict[bytes, str] = {}
        for name, values in sizes.items():
            if len(set(values.tolist())) > 1:
                distinct.setdefault(values.tobytes(), name)
        terms = {name: sizes[name] for name in distinct.values()}
        for first, second in combinations_with_replacement(list(terms), 2):
            terms[f"{grouped(first)} * {grouped(second)}"] = sizes[first] * sizes[second]
        self._names = list(terms)
        self._facts = facts
        # A weighted sum stands for a whole column. It is linear, and wraps around harmlessly.
        self._matrix = np.array(list(terms.values()))
        self._weights = np.random.default_rng(0).integers(1, 1 << 62, self._matrix.shape[1])
        self._known: dict[bytes, str | None] = {}

    def fit(self, target: Sizes, rows: Rows) -> str | None:
        """Return a formula that equals `target` in `rows`."""

        def simple(part: Rows) -> str | None:
            return next(self._formulas(target, part), None)

        question = np.where(rows, target, -1).tobytes()
        if question not in self._known:
            self._known[question] = simple(rows) or _split(simple, rows, self._facts)
        return self._known[question]

    def _formulas(self, target: Sizes, rows: Rows) -> Iterator[str]:
        """Yield the formulas that fit, the simplest first."""
        observed = target[rows]
        if (observed == observed[0]).all():
            yield str(observed[0])
        weights = self._weights * rows
        sums = self._matrix @ weights
        wanted = np.array([target @ weights])
        for term in np.flatnonzero(sums == wanted):
            yield self._names[term]

        largest = np.flatnonzero(rows)[observed.argmax()]
        factors = target[largest] // np.maximum(self._matrix[:, largest], 1)
        for term in np.flatnonzero(sums * factors == wanted):
            yield self._multiple(factors[term], term)

        for first_factor, second_factor in ((1, 1), (1, 2), (2, 2)):
            rests = wanted - first_factor * sums
            for first in np.flatnonzero(np.isin(rests, second_factor * sums)):
                second = np.flatnonzero(second_factor * sums == rests[first])[0]
                left = self._multiple(first_factor, first)
                yield f"{left} + {self._multiple(second_factor, second)}"

    def _multiple(self, factor: int, term: int) -> str:
        name = self._names[term]
        if any(operator in name for operator in (" + ", " - ", " // ", " or ")):
            name = grouped(name)
        return name if factor == 1 else f"{factor} * {name}"
