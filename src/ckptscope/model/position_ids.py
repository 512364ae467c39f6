"""Finds stored position ids that no longer count up by one, as after a merge or a cast."""

from math import isfinite
from typing import NamedTuple

from ckptscope.core.dtypes import DType
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Tensor

# In transformers, the ids of this name always count up. Others may be scaled, or lie on a grid.
_ALWAYS_COUNTING = "embeddings.position_ids"
_LEAST_RECOGNISED = 16  # ids, needed to distinguish counting from another pattern
_MOST_ROUNDING = 0.125  # of a value, in the coarsest float type


class BrokenIds(NamedTuple):
    """Position ids that a loader would take for other positions.

    Attributes:
        name: The tensor's.
        dtype: The type that it is stored in.
        expected: The ids that it should hold.
        wrong: The value that stands in place of each wrong id.
    """

    name: str
    dtype: DType
    expected: range
    wrong: dict[int, float]

    @property
    def description(self) -> str:
        """The fault, as a sentence that starts with the tensor's name."""
        state = f"no longer {self.expected[0]:,} to {self.expected[-1]:,}"
        if self.dtype.holds_reals:
            state = f"{self.dtype} and {state}"
        wanted, found = next(iter(self.wrong.items()))
        example = f"{wanted} is stored as {found:.9g}"
        if isfinite(found) and found != int(found):
            example += f", which loads as {int(found)}"
        count = f"{len(self.wrong):,} of its {len(self.expected):,} ids"
        return f"{clip(self.name)} is {state}: a merge or a cast spoiled {count} ({example})"

    @property
    def remedy(self) -> str:
        """How to reset the ids."""
        ids = f"torch.arange({self.expected.start}, {self.expected.stop})"
        return f"reset it to {ids} in its shape, as int64, and leave it out of merges and casts"


def are_position_ids(tensor: Tensor) -> bool:
    """Return whether a tensor is one row of position ids, by its name and shape."""
    is_named = tensor.name.rpartition(".")[2] == "position_ids"
    return is_named and tensor.elements > 1 and tensor.shape[-1] == tensor.elements


def broken_ids(tensor: Tensor, ids: list[float]) -> BrokenIds | None:
    """Return what is wrong with a tensor's position ids, or None if a loader gets the right ones.

    A loader copies them into integers, which drops any fraction. They may start above 0.
    """
    first = 0
    if isfinite(ids[0]):
        first = max(0, round(ids[0]))
    expected = range(first, first + len(ids))
    pairs = list(zip(expected, ids, strict=True))
    wrong = {wanted: found for wanted, found in pairs if not wanted <= found < wanted + 1}
    is_nearly_counting = len(ids) >= _LEAST_RECOGNISED and all(
        abs(found - wanted) <= 1 + _MOST_ROUNDING * wanted for wanted, found in pairs
    )
    if wrong and (is_nearly_counting or tensor.name.endswith(_ALWAYS_COUNTING)):
        return BrokenIds(tensor.name, tensor.dtype, expected, wrong)
    return None
