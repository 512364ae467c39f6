"""Tensors that a pickle spells exactly as it did an earlier one, matched whole.

A state dict is mostly the same thirty opcodes for each tensor. They are interpreted once for each
dtype and layout, and a pattern finds the repeats.
"""

import re
from typing import Any

from ckptscope.formats.pytorch.records import Record, Repeat

_INT = r"(?: K. | M.. | J.... )"
_GET = r"(?: h. | j.... )"
_PUT = r"r...."
_SIZES = rf"(?: {_INT}{{1,3}}+ [\x85-\x87] | \) | \( {_INT}++ t )"
# What torch.save writes for a plain tensor, from the first MARK on. Of the memo's slots, only
# those of the storage's key, the tensor and the next name are captured: ties refer to no others.
_TENSOR = re.compile(
    rf"""
    \(\( ({_GET}{_GET})                                  # "storage" and its class
    X(.)\0\0\0 (\d++) r(....)                            # its key
    ({_GET}{_INT}) t {_PUT} Q                            # its device and size
    ({_INT}{_SIZES}) (?:{_PUT})?+ ({_SIZES}) (?:{_PUT})?+  # offset, shape and strides
    ([\x88\x89]{_GET}) \)R {_PUT} t {_PUT} R             # requires_grad, hooks, and the call
    (?: r(....) X(.)\0\0\0 ([ -~]*) r(....) h(.) (?=\(\() )?  # the next tensor's name and function
    """.encode(),
    re.DOTALL | re.VERBOSE,
)


class RepeatMatcher:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._originals: dict[object, Record] = {}
        self._awaited: tuple[object, bytes, int] = (None, b"", 0)  # a spelling, and where it ends

    def take(self, data: bytes, at: int, stack: list[Any]) -> int:
        """Does the work of the repeats that start at a MARK, and gives the position after them."""
        memo, slot = self._memo, int.from_bytes
        while found := _TENSOR.match(data, at):
            spelling = found.group(1, 5, 6, 7, 8)
            digits, key, key_slot, own_slot, letters, name, name_slot, callee = found.group(
                2, 3, 4, 9, 10, 11, 12, 13
            )
            model = self._originals.get(spelling)
            if model is None or model.callee is not stack[-1] or digits[0] != len(key):
                self._awaited = spelling, data, _end_of_call(found)
                break
            stack[-1] = repeat = Repeat(model, key.decode())
            memo[slot(key_slot, "little")] = repeat.key
            if name is None or letters[0] != len(name):
                return _end_of_call(found)
            memo[slot(own_slot, "little")] = repeat
            memo[slot(name_slot, "little")] = name = name.decode()
            stack += name, memo[callee[0]]
            at = found.end()
        return at

    def offer(self, call: Record, data: bytes, end: int) -> None:
        """The call that ends a tensor which had no model becomes the model of its repeats."""
        spelling, awaited_data, awaited_end = self._awaited
        is_awaited = end == awaited_end and data is awaited_data
        if is_awaited and call.name == "torch._utils._rebuild_tensor_v2":
            self._originals[spelling] = call


def _end_of_call(found: re.Match[bytes]) -> int:
    return found.end() if found[9] is None else found.start(9) - 1
