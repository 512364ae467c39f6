"""The things that are done to a weight: by an exporter, a converter, a name map or ckptscope."""

from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.shapes import Rearrangement, Shape, reshaping, transposition


class StepKind(StrEnum):
    """What a step does. The values are the words that results show, and that name maps use."""

    RENAME = "rename"

    # These move elements.
    TRANSPOSE = "transpose"
    PERMUTE = "permute"
    RESHAPE = "reshape"
    FLATTEN = "flatten"
    SQUEEZE = "squeeze"
    UNSQUEEZE = "unsqueeze"
    SPLIT = "split"
    CONCAT = "concat"
    COPY = "copy"
    SLICE = "slice"
    PAD = "pad"
    TRIM_ROWS = "trim padding rows"
    PERMUTE_QK = "permute Q/K rows for rotary embedding"
    GROUP_QKV = "group Q, K and V rows"
    SPLIT_GATE_UP = "split fused gate and up"
    UNSTACK_EXPERTS = "unstack experts"
    UNSTACK_GATES = "unstack recurrent gates"
    REAL_PAIRS = "complex as real pairs"
    REARRANGE = "rearrange"  # several of the above at once

    # These change values.
    ADD_ONE = "add 1 to norm weights"
    NEGATIVE_EXP = "−exp of A_log"
    CAST = "cast"
    DEQUANTIZE = "dequantize"
    DENSIFY = "densify"
    AVERAGE = "average"
    APPLY_ADAPTER = "apply adapter"
    FUSE_WEIGHT_NORM = "fold weight norm"
    FUSE_BATCH_NORM = "fold batch norm"


# In a name map, the axis of these stands apart from their other numbers.
_AXIS_FIRST = (StepKind.SPLIT, StepKind.CONCAT, StepKind.SLICE, StepKind.PAD)


class Step(NamedTuple):
    """One thing that is done to a weight.

    Attributes:
        kind: What it does.
        detail: Its evidence or particulars in words, such as `from GPTQ 4-bit`.
        rearrangement: Where the elements go, for a step that was made for one tensor's shape.
        numbers: The axes or sizes that a name map gives it.
        part: Which of a map line's several tensors it is for, if only for one.
        epsilon: The epsilon that a batch norm was fused with.
    """

    kind: StepKind
    detail: str = ""
    rearrangement: Rearrangement | None = None
    numbers: tuple[int, ...] = ()
    part: int | None = None
    epsilon: float | None = None

    def __str__(self) -> str:
        """Return the step as a name map spells it, such as `split 0 64,16,16`."""
        lists = [self.numbers]
        if self.kind in _AXIS_FIRST:
            lists = [self.numbers[:1], self.numbers[1:]]
        words = [str(self.kind)]
        words += [",".join(map(str, numbers)) for numbers in lists if numbers]
        if self.kind is StepKind.SLICE:  # it has a start, and a stop unless it runs to the end
            start, _, stop = words[-1].partition(",")
            words[-1] = f"{start}:{stop}"
        if self.part is not None:
            words.append(f"@{self.part}")
        return " ".join(words)


def transpose_step(shape: Shape) -> Step:
    """Return the step that transposes a matrix of this shape."""
    return Step(StepKind.TRANSPOSE, rearrangement=transposition(shape))


def reshape_step(kind: StepKind, shape: Shape, offset: int = 0) -> Step:
    """Return a step that gives the elements from `offset` on a new shape, in their order."""
    return Step(kind, rearrangement=reshaping(shape, offset))
