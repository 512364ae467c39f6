"""Records how transformers renames, fuses and splits tensors when it loads and saves them."""

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# What each operation does to shapes, and the attributes that say how.
_OPERATIONS = {
    loading.MergeModulelist: ("stack", "dim"),
    loading.SplitModulelist: ("unstack", "dim"),
    loading.Concatenate: ("concatenate", "dim"),
    loading.Chunk: ("chunk", "dim", "num_shards_attribute"),
    loading.Split: ("split", "dim"),
    loading.Transpose: ("transpose", "dim0", "dim1", "check_dims"),
    loading.Interleave: ("reorder",),
    loading.PermuteForRope: ("reorder",),
}
_KINDS = {
    loading.WeightRenaming: "rename",
    loading.PrefixChange: "rename on load",
    loading.GroupWeightRename: "rename together",
    loading.WeightConverter: "convert",
}


def conversions_for(keys):
    """Return the conversions for each of some class names and model types that has any."""
    found = {key: get_checkpoint_conversion_mapping(key) for key in keys}
    return {key: list(map(_row, own)) for key, own in found.items() if own is not None}


def _row(transform):
    """Return a conversion's kind, what it does on load, and what it does on save."""
    kind = _KINDS.get(type(transform), "unknown")
    if kind in ("unknown", "rename on load"):
        return [kind, _direction(transform)]
    try:
        return [kind, _direction(transform), _direction(transform.reverse_transform())]
    except (NotImplementedError, ValueError):
        return [kind, _direction(transform)]


def _direction(transform):
    operations = []
    for operation in getattr(transform, "operations", ()):
        name, *attributes = _OPERATIONS.get(type(operation), ("unknown",))
        operations.append([name, *(getattr(operation, own) for own in attributes)])
    return [_listed(transform.source_patterns), _listed(transform.target_patterns), *operations]


def _listed(patterns):
    return patterns[0] if len(patterns) == 1 else list(patterns)
