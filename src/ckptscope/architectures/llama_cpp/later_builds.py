"""Finds the signs that a GGUF was written for a later llama.cpp than the tables' own."""

import re
from collections.abc import Iterator

from ckptscope.architectures.llama_cpp.header import ARCHITECTURE, Header
from ckptscope.architectures.llama_cpp.tables import Common, Entry


def signs_of_a_later_build(header: Header, entry: Entry, common: Common) -> Iterator[str]:
    """Yield each key or kind of tensor in a file that only later builds read."""
    architecture = header.values[ARCHITECTURE]
    known = {*entry.keys, *map(_module, entry.tensors)}
    modules = set(map(_module, header.tensors))
    for name in (*common.later["any"], *common.later.get(architecture, ())):
        is_used = name in modules or header.values.get(header.full_key(name))
        if is_used and name not in known:
            yield name


def _module(name: str) -> str:
    """Return a tensor's name without its layer and its suffix, such as `ffn_up`."""
    return re.sub(r"^blk\.[^.]+\.|\.(weight|bias)$", "", name)
