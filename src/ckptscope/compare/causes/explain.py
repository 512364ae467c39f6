"""Runs each search for a cause of what differs between two models, and gathers the causes."""

from ckptscope.compare.causes import converters, moves, quantization, structure, values
from ckptscope.compare.causes.cause import Cause
from ckptscope.compare.causes.differences import Differences

_SEARCHES = (
    structure.adapter_against_model,
    structure.differing_components,
    structure.differing_packing,
    structure.undecodable_weights,
    structure.removed_prefixes,
    structure.changed_shapes,
    structure.differing_ties,
    structure.extra_layers,
    structure.likely_renames,
    values.other_axis_orders,
    values.other_row_orders,
    values.lossy_casts,
    values.non_finite_values,
    values.few_changed_elements,
    values.broken_position_ids,
    moves.moved_weights,
    quantization.unexpected_errors,
    converters.missing_permutation,
    converters.unverified_fusions,
    converters.folded_constants,
    converters.unknown_architecture,
    values.casts,  # which lose nothing but rounding, and so must not come before a fault
)


def explain(differences: Differences) -> list[Cause]:
    """Return every cause that the evidence shows."""
    return [cause for search in _SEARCHES for cause in search(differences)]
