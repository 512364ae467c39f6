"""DeepSpeed's ZeRO-3, whose model files hold only placeholders."""

from collections.abc import Mapping
from math import prod
from typing import Any

from ckptscope.core.formatting import plural
from ckptscope.core.limits import MAX_RANK


def describe_zero_3(metadata: Mapping[str, Any]) -> str | None:
    """For the metadata of a `model_states` file whose tensors are empty: where the weights are."""
    groups = metadata.get("param_shapes")
    if "ds_version" not in metadata or not isinstance(groups, list | dict):
        return None
    tables = [
        *(groups if isinstance(groups, list) else [groups]),
        metadata.get("frozen_param_shapes"),
    ]
    shapes = [shape for table in tables if isinstance(table, dict) for shape in table.values()]
    known = [
        shape
        for shape in shapes
        if isinstance(shape, list) and len(shape) <= MAX_RANK and all(type(n) is int for n in shape)
    ]
    ranks = metadata.get("dp_world_size")
    over = f" over {plural(ranks, 'rank')}" if type(ranks) is int else ""
    return (
        f"this is DeepSpeed ZeRO-3{over}, with {plural(sum(map(prod, known)), 'parameter')}, "
        "and the weights are in the optim_states files"
    )
