"""Finds the weights of a release that are its base's with their rows in another order."""

import numpy as np
from numpy.linalg import norm

from ckptscope.compare.matches import Match
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import ComparedPair, Status, compare_pairs
from ckptscope.compare.row_orders import Reordering, find_reorderings
from ckptscope.compare.weights import Request, compare_weights
from ckptscope.core.tensors import Role
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.scan.fingerprints import spread_positions
from ckptscope.sources.session import Session
from ckptscope.values.decode import open_values
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, to_numbers
from ckptscope.values.store import Store

_ALWAYS_COMPARED = 1 << 18  # elements; a larger weight is first sampled
_RUNS, _RUN_ELEMENTS = 128, 256
_FAR = 0.5  # a relative L2 that neither fine-tuning nor quantization usually gives


def reordered_weights(base: Checkpoint, release: Checkpoint, session: Session) -> list[Reordering]:
    """Return the reorderings. Of a large weight that was only trained, little is read.

    Raises:
        UsageError: There are no tensors to compare.
        UndecodableError, DamageError: Some values can't be read.
    """
    store = base.store | release.store
    by_headers = compare_weights(base, release, Request(), measurer=None).pairs
    matches = [pair.match for pair in by_headers if _is_comparable(pair)]
    suspects = [match for match in matches if _may_be_reordered(match, store)]
    measurer = Measurer(store, session)
    return find_reorderings(compare_pairs(suspects, measurer), measurer)


def _is_comparable(pair: ComparedPair) -> bool:
    return pair.status is Status.SAME and pair.a.role is Role.WEIGHT and pair.a.dtype.holds_reals


def _may_be_reordered(match: Match, store: Store) -> bool:
    """Return whether a weight is small, or is far from the base's in one of many short runs."""
    if match.a.values.elements <= _ALWAYS_COMPARED:
        return True
    a, b = open_values(match.a.values, store), open_values(match.b.values, store)
    for start in spread_positions(a.size - _RUN_ELEMENTS, _RUNS):
        old, new = _run(a, start), _run(b, start)
        with np.errstate(all="ignore"):
            if norm(new - old) > _FAR * norm(old):
                return True
    return False


def _run(values: Values, start: int) -> Array:
    bits = values.read(start, start + _RUN_ELEMENTS)
    return to_numbers(bits, values.dtype).real.astype(np.float64)
