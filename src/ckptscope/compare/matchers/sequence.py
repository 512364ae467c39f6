"""Runs the matchers in their order, from the surest evidence to the weakest."""

from ckptscope.compare.causes.cause import Cause
from ckptscope.compare.matchers import names, prefixes
from ckptscope.compare.matchers.adapters import pair_adapters
from ckptscope.compare.matchers.anonymous import pair_anonymous
from ckptscope.compare.matchers.batch_norms import pair_fused_norms
from ckptscope.compare.matchers.classes import pair_by_class
from ckptscope.compare.matchers.ports import pair_ported, under_torch_names
from ckptscope.compare.matchers.ties import pair_ties
from ckptscope.compare.matchers.weight_norms import weight_norms_fused
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing, Side
from ckptscope.model.weights import Weight
from ckptscope.userfiles.renames import Renames


def pair_weights(pairing: Pairing, renames: Renames, measurer: Measurer | None) -> list[Cause]:
    """Pair all that names, conventions, ties and fusions can. Shape alone never makes a pair.

    Args:
        pairing: It is changed in place.
        renames: The user's name map, which may be empty.
        measurer: None if no values may be read.

    Returns:
        What had to be assumed, or was found wrong, on the way.
    """
    pair_adapters(pairing, measurer)
    with weight_norms_fused(pairing):
        _pair_by_name(pairing, renames)
    if measurer is None:
        return []
    with under_torch_names(pairing):
        causes = pair_fused_norms(pairing, measurer)
    pair_anonymous(pairing, measurer)  # last, or a fresh norm's zeros would pair with any others
    return causes


def _pair_by_name(pairing: Pairing, renames: Renames) -> None:
    in_graphs = [(direction, _in_graph(direction.own)) for direction in pairing.directions()]
    if renames:
        names.pair_by_map(pairing, renames)
    names.pair_equal_names(pairing)
    names.pair_converted(pairing)
    for direction, weights in in_graphs:
        names.pair_cleaned_names(direction, weights)
    pair_ported(pairing)
    prefixes.pair_by_prefix(pairing)
    prefixes.pair_without_wrappers(pairing)
    pair_by_class(pairing)
    pair_ties(pairing)


def _in_graph(side: Side) -> list[Weight]:
    return [weight for weight in side.unpaired.values() if weight.is_in_graph]
