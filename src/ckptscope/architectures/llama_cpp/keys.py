"""Checks that a header's keys have the types in which llama.cpp reads them."""

import json
import math
from collections.abc import Iterable, Mapping

from ckptscope.architectures.llama_cpp.header import Fault, Header, Kind, Verdict
from ckptscope.architectures.llama_cpp.tables import Key
from ckptscope.core.formatting import clip, plural, some_of

_ARRAYS_OF_COUNTS = ("uint32[]", "int32[]", "bool[]")
_MOST_SHOWN = 5


def judge_keys(header: Header, keys: Mapping[str, Key]) -> Verdict:
    """Find the keys that are absent though required, or have the wrong type or length."""
    verdict = Verdict([], [])
    absent = []
    wrong_types: dict[tuple[str, str], list[str]] = {}
    for name, reading in keys.items():
        key = header.full_key(name)
        if key not in header.values:
            if reading.required:
                absent.append(key)
            continue
        stored = header.types[key]
        if stored == reading.type:
            if stored == "float32" and not 0 <= header.values[key] < math.inf:
                verdict.doubts.append(f"{key} is {header.values[key]}")
        elif stored.endswith("[]") and reading.array != "refused":
            _judge_array(header, key, reading, verdict)
        elif reading.always_read and not reading.type.endswith("[]"):
            wrong_types.setdefault((stored, reading.type), []).append(key)
        else:
            verdict.doubts.append(f"{key} is stored as {stored}, not as {reading.type}")

    if absent:
        noun = "key" if len(absent) == 1 else "keys"
        message = f"it lacks the {noun} {some_of(absent, _MOST_SHOWN)}"
        verdict.faults.append(Fault(Kind.KEY, message))
    for (stored, wanted), names in wrong_types.items():
        message = f"{some_of(names, _MOST_SHOWN)} must be stored as {wanted}, not as {stored}"
        verdict.faults.append(Fault(Kind.KEY, message))
    return verdict


def _judge_array(header: Header, key: str, reading: Key, verdict: Verdict) -> None:
    """Judge an array that stands for a number."""
    if reading.array == "ignored":
        return
    items = header.values[key]
    length: object = reading.array
    source = "llama.cpp"
    if reading.array == "per layer":
        source = header.full_key("block_count")
        length = header.values.get(source)
    if type(length) is int and len(items) != length and reading.always_read:
        message = f"{key} has {plural(len(items), 'item')}, but {source} calls for {length:,}"
        verdict.faults.append(Fault(Kind.KEY, message))
        return
    are_counts = reading.type in ("uint32", "int32") and header.types[key] in _ARRAYS_OF_COUNTS
    if len(items) != length or not are_counts or min(items, default=0) < 0:
        verdict.doubts.append(f"{key} is an array of an unusual kind")


def keys_text(header: Header, names: Iterable[str]) -> str:
    """Return those of some keys that the file has, as in `llama.block_count = 32`."""
    stated = [key for key in map(header.full_key, names) if key in header.values]
    texts = (f"{key} = {clip(json.dumps(header.values[key]), 40)}" for key in stated[:_MOST_SHOWN])
    return ", ".join(texts)
