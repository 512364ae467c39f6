"""Finds what a save added to the names of a model's tensors: a wrapper's prefix, or a LoRA."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import Fit
from ckptscope.architectures.opinions import Judge
from ckptscope.core.formatting import clip, plural
from ckptscope.core.rules import Failed
from ckptscope.model.names import WRAPPERS

_MAKERS = {**WRAPPERS, "base_model.model.": "peft"}
_DEEPEST_PREFIX = 4  # levels
_INNER_WRAPPER = re.compile("|".join(re.escape(level) for level in WRAPPERS if level[0] == "_"))
_LORA_LEVEL = re.compile(r"(?<=\.)(base_layer|original_module)\.")
_LORA_TENSOR = re.compile(r"\.(lora_(A|B|embedding_[AB]|magnitude_vector)|modules_to_save)\.")


class Renaming(NamedTuple):
    """A cause that lies in names alone.

    Attributes:
        fault: What to tell the user.
        names: Each tensor's name without that cause. One that the cause added has none.
        prefix: What is taken off the names, if the cause is a prefix.
    """

    fault: Failed
    names: Mapping[str, str]
    prefix: str = ""


class Renamed(NamedTuple):
    """The causes that lie in names, and the tensors and their fit once those are fixed."""

    faults: list[Failed]
    stored: Shapes
    fit: Fit
    prefixes: tuple[str, ...] = ()  # for each fault, the prefix that it is about, if any


def with_names_fixed(judge: Judge, stored: Shapes, bad: Fit) -> Renamed:
    """Take each renaming that gives the model tensors that it lacked."""
    state = Renamed([], stored, bad)
    for find in (_without_prefix, _without_inner_wrappers, _without_lora, _without_prefix):
        if state.fit.missing and state.fit.unused:
            state = _best(judge, state, find)
    return state


def _best(judge: Judge, state: Renamed, find: Callable[[Renamed], Iterator[Renaming]]) -> Renamed:
    best = state
    for fault, names, prefix in find(state):
        stored = {new: state.stored[old] for old, new in names.items()}
        try:
            result = judge.fit(stored)
        except (NotKnownError, RefusedError):
            continue
        if _lacking(result) < _lacking(best.fit):
            best = Renamed([*state.faults, fault], stored, result, (*state.prefixes, prefix))
    return best


def _lacking(result: Fit) -> int:
    return len(result.faulty) - len(result.misshapen)


def _common_prefixes(state: Renamed) -> list[str]:
    """Return each run of levels that most names start with, a wrapper's first."""
    prefixes = []
    for depth in range(1, _DEEPEST_PREFIX + 1):
        starts = Counter(".".join(name.split(".")[:depth]) + "." for name in state.fit.unused)
        ((prefix, count),) = starts.most_common(1)
        if 2 * count > len(state.stored):
            prefixes.append(prefix)
    return sorted(prefixes, key=lambda prefix: not prefix.endswith(tuple(_MAKERS)))


def _without_prefix(state: Renamed) -> Iterator[Renaming]:
    for prefix in _common_prefixes(state):
        prefixed = [name for name in state.stored if name.startswith(prefix)]
        whose = "every name starts"
        if len(prefixed) < len(state.stored):
            whose = f"{len(prefixed):,} of its {len(state.stored):,} names start"
        message = (
            f"{whose} with `{clip(prefix)}`{_made_by(prefix)}, so the loader finds none of them"
        )
        remedy = "`ckptscope convert --strip-prefix` removes it"
        names = {name: name.removeprefix(prefix) for name in state.stored}
        yield Renaming(Failed(message, prefixed, remedy=remedy), names, prefix)


def _without_inner_wrappers(state: Renamed) -> Iterator[Renaming]:
    matches = {name: found[0] for name in state.stored if (found := _INNER_WRAPPER.search(name))}
    if matches:
        level = next(iter(matches.values()))
        count = plural(len(matches), "name has", "names have")
        message = f"{count} `{level}`{_made_by(level)}, so the loader finds none of them"
        fault = Failed(message, matches, remedy="`ckptscope convert --map` can rename them")
        yield Renaming(fault, {name: _INNER_WRAPPER.sub("", name) for name in state.stored})


def _without_lora(state: Renamed) -> Iterator[Renaming]:
    if wrapped := [name for name in state.stored if _LORA_LEVEL.search(name)]:
        count = plural(len(wrapped), "tensor is", "tensors are")
        message = (
            f"it was saved with a LoRA unmerged: {count} inside peft's wrappers, "
            f"such as {clip(wrapped[0])}, where the loader doesn't look"
        )
        remedy = "call merge_and_unload() on the peft model, and save what it returns"
        kept = (name for name in state.stored if not _LORA_TENSOR.search(name))
        names = {name: _LORA_LEVEL.sub("", name) for name in kept}
        yield Renaming(Failed(message, wrapped, remedy=remedy), names)


def _made_by(levels: str) -> str:
    makers = [maker for level, maker in _MAKERS.items() if f".{level}" in f".{levels}"]
    if not makers:
        return ""
    return f", which {' and '.join(makers)} {'adds' if len(makers) == 1 else 'add'}"
