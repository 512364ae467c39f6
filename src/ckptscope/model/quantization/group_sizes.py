"""How many weights share a scale: as the config states, or as far as the shapes prove."""

from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.quantization.weight import LAYER_TABLES, QuantContext, wrong_shape

_WHOLE_ROW = -1


def input_group_size(stem: str, inputs: int, scales: Tensor, context: QuantContext) -> int:
    """Return the group size of a `qweight`, whose scales have a row for each group."""
    groups = scales.shape[0] if len(scales.shape) > 1 else 1
    sizes = set()
    for stated in _stated_sizes(stem, context):
        size = inputs if stated == _WHOLE_ROW else min(stated, inputs)
        if size > 0:
            sizes.add(size)
    if not sizes:
        return inferred_size(inputs, groups, scales)
    fitting = {size for size in sizes if -(-inputs // size) == groups}
    if len(fitting) > 1:
        raise UndecodableError("its groups could have either of two sizes that the config gives")
    return min(fitting or sizes)  # where none fits, the scales are found to have the wrong shape


def _stated_sizes(stem: str, context: QuantContext) -> set[int]:
    """Return the sizes that a module may have: its own, or any that is given to a pattern."""
    name = stem.removesuffix(".")
    for key in LAYER_TABLES:
        own = table_in(table_in(context.stated, key), name).get("group_size")
        if type(own) is int:
            return {own}
    usual = context.stated.get("group_size", context.stated.get("q_group_size"))
    if type(usual) is not int:
        return set()
    return {usual, *context.layers_values("group_size")}


def inferred_size(size: int, count: int, scale: Tensor) -> int:
    """Return the length of the `count` groups along an axis, where no config gives it.

    Groups divide an axis evenly, or are a power of two long and end in a partial one.
    """
    sides = set()
    if count and size:
        power = 1 << (-(-size // count) - 1).bit_length()
        candidates = (size // count, min(power, size))
        sides = {side for side in candidates if side and -(-size // side) == count}
    if not sides:
        raise wrong_shape(scale, f"one that fits {size:,} weights")
    if len(sides) > 1:
        raise UndecodableError(
            "its blocks could have either of two sizes", "put its config.json beside it"
        )
    return sides.pop()
