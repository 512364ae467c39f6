"""The names that a graph's tensors get in a file of weights."""

import re
from collections import Counter
from collections.abc import Sequence

from ckptscope.core.tensors import Tensor

_RESERVED = "__metadata__"


def clean(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z_-]+", ".", name).strip(".") or "tensor"


def stored_name(tensor: Tensor) -> str:
    """Without the `#2` that tells apart a graph's namesakes."""
    return re.sub(r"#\d+$", "", tensor.name) if tensor.graph else tensor.name


def told_apart(
    names: Sequence[str], is_changed: Sequence[bool], in_order: bool = False
) -> list[str]:
    """The second use of a name gets `.1`. Unless `in_order`, unchanged names go first."""
    result, taken = list(names), {_RESERVED}
    wanted = set() if in_order else set(names)
    uses: Counter[str] = Counter()
    for at in sorted(range(len(names)), key=lambda at: not in_order and is_changed[at]):
        while result[at] in taken or (result[at] != names[at] and result[at] in wanted):
            uses[names[at]] += 1
            result[at] = f"{names[at]}.{uses[names[at]]}"
        taken.add(result[at])
    return result
