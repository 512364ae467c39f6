"""Finds and removes the levels that training wrappers add to a model's names."""

import re

# Each level, and what adds it.
WRAPPERS = {
    "module.": "DistributedDataParallel",
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FullyShardedDataParallel",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "_forward_module.": "Lightning Fabric",
}
# One or more of them, as whole levels of a name.
_WRAPPED = re.compile(f"(?<![^.])(?:{'|'.join(map(re.escape, WRAPPERS))})+")


def leading_wrappers(name: str) -> str:
    """Return the wrappers' levels that a name starts with, such as `module._orig_mod.`."""
    found = _WRAPPED.match(name)
    return found[0] if found else ""


def wrappers_in(name: str) -> list[str]:
    """Return each wrapper's level that a name has, at any depth."""
    levels = "".join(_WRAPPED.findall(name)).split(".")[:-1]
    return [f"{level}." for level in levels]


def without_wrappers(name: str) -> str:
    """Return a name as the bare model has it."""
    return _WRAPPED.sub("", name)
