"""Speeds up a pickled state dict, by recognising tensors whose opcodes repeat earlier ones.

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
    \(\( (?P<type> {_GET}{_GET})                           # "storage" and its class
    X(?P<key_length> .)\0\0\0 (?P<key> \d++) r(?P<key_slot> ....)
    (?P<size> {_GET}{_INT}) t {_PUT} Q                     # the storage's device and size
    (?P<shape> {_INT}{_SIZES}) (?:{_PUT})?+                # the offset and shape
    (?P<strides> {_SIZES}) (?:{_PUT})?+
    (?P<flags> [\x88\x89]{_GET}) \)R {_PUT} t {_PUT} R     # requires_grad, hooks, and the call
    (?:
        r(?P<tensor_slot> ....)
        X(?P<name_length> .)\0\0\0 (?P<name> [ -~]*) r(?P<name_slot> ....)  # of the next tensor
        h(?P<function_slot> .) (?=\(\()
    )?
    """.encode(),
    re.DOTALL | re.VERBOSE,
)


class RepeatMatcher:
    """The matcher for one pickle, which keeps that pickle's memo up to date."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._originals: dict[object, Record] = {}  # by their spellings
        # The last tensor that had no original: its spelling, its buffer, and where its call ends.
        self._awaited: tuple[object, bytes, int] = (None, b"", 0)

    def take(self, data: bytes, at: int, stack: list[Any]) -> int:
        """Do the work of the repeats that start at a MARK, and return the position after them."""
        memo = self._memo
        slot_number = int.from_bytes
        while found := _TENSOR.match(data, at):
            (
                storage_type, key_length, key, key_slot, size, shape, strides, flags,
                tensor_slot, name_length, name, name_slot, function_slot,
            ) = found.groups()  # fmt: skip
            spelling = (storage_type, size, shape, strides, flags)
            original = self._originals.get(spelling)
            if original is None or original.callee is not stack[-1] or key_length[0] != len(key):
                self._awaited = (spelling, data, _end_of_call(found))
                break
            repeat = Repeat(original, key.decode())
            stack[-1] = repeat
            memo[slot_number(key_slot, "little")] = repeat.key
            if name is None or name_length[0] != len(name):
                return _end_of_call(found)
            next_name = name.decode()
            memo[slot_number(tensor_slot, "little")] = repeat
            memo[slot_number(name_slot, "little")] = next_name
            stack += (next_name, memo[function_slot[0]])
            at = found.end()
        return at

    def offer(self, call: Record, data: bytes, end: int) -> None:
        """Make a call the original of its repeats, if it ends a tensor that had no original."""
        spelling, awaited_data, awaited_end = self._awaited
        is_awaited = end == awaited_end and data is awaited_data
        if is_awaited and call.name == "torch._utils._rebuild_tensor_v2":
            self._originals[spelling] = call


def _end_of_call(found: re.Match[bytes]) -> int:
    """Return the position after a matched tensor's REDUCE."""
    if found["tensor_slot"] is None:
        return found.end()
    return found.start("tensor_slot") - 1
