"""What ggml's own reader refuses in a GGUF that we can read."""

from collections.abc import Iterator
from itertools import pairwise

from ckptscope.core.findings import Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.gguf.types import DEFAULT_ALIGNMENT

_LONGEST_NAME = 63  # bytes
_MOST_DIMENSIONS = 4
_HINT = "write it again with llama.cpp's converter; only a fork with other limits loads it"


def check_loadable(contents: Contents) -> Outcome:
    alignment = contents.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    tensors = contents.tensors
    faults = {
        f"a name of over {_LONGEST_NAME} bytes": [
            t.name for t in tensors if len(t.name.encode()) > _LONGEST_NAME
        ],
        f"more than {_MOST_DIMENSIONS} dimensions": [
            t.name for t in tensors if len(t.shape) > _MOST_DIMENSIONS
        ],
    }
    reasons: dict[str, list[str]] = {}
    if contents.details.get("version") == 1:
        reasons["it is of GGUF version 1"] = []
    if type(alignment) is int and alignment > 0:
        if alignment.bit_count() != 1:
            reasons[f"its alignment, {alignment}, is no power of two"] = []
        if not any(item.is_damage for item in contents.findings):
            faults["data that doesn't directly follow the tensor before"] = list(
                _misplaced(contents, alignment)
            )
    for fault, names in faults.items():
        if names:
            reasons[f"{fault} in {plural(len(names), 'tensor')} ({some_of(names)})"] = names
    findings = [
        finding("loader-refuses", f"{contents.label}: ggml will refuse it: {reason}", _HINT, names)
        for reason, names in reasons.items()
    ]
    return Outcome(["ggml's limits on names, dimensions and layout"], findings)


def _misplaced(contents: Contents, alignment: int) -> Iterator[str]:
    """ggml wants the data in the table's order, with no gap beyond the padding."""
    if contents.details.get("gap_before_data"):
        yield contents.tensors[0].name
    for before, tensor in pairwise(contents.tensors):
        if _is_in_one_file(before, tensor) and before.storage and tensor.storage:
            end = before.storage.offset + before.storage.size
            if tensor.storage.offset != end + -end % alignment:
                yield tensor.name


def _is_in_one_file(a: Tensor, b: Tensor) -> bool:
    return a.storages[0].address == b.storages[0].address
