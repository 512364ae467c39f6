"""Looks for the one setting, or the other class, with which a file's tensors would fit."""

import copy
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import Fit, fit
from ckptscope.architectures.lookup import Stated, full_config

_MOST_TENSORS_TRIED = 300_000  # over all the trials for one file, so that each answer stays quick
_MOST_SHAPES = 2  # of the misshapen, from which a setting's value is worked out
_INDEX = re.compile(r"(?<![^.])(\d{1,6})\.")
_LABELS = "num_labels"

Path = tuple[str, ...]


class Culprit(NamedTuple):
    """A setting with another value, at which the tensors fit.

    Attributes:
        key: Its path in the file, such as `text_config.head_dim`.
        value: The one that it has.
        is_stated: Whether that value is the file's, rather than the class's default.
        fitting: The value that the tensors fit.
    """

    key: str
    value: Any
    is_stated: bool
    fitting: Any


def culprits(architecture: Architecture, stated: Stated, stored: Shapes, bad: Fit) -> list[Culprit]:
    """Return each setting that by itself explains all that is missing, misshapen or left over."""
    clues = _Clues(bad, stored)
    trials = (
        (path, value, other)
        for path, value in _settings_read(architecture.config, stated, ())
        for other in clues.other_values(value)
    )
    found: dict[Path, Culprit] = {}
    for path, value, other in islice(
        trials, _MOST_TENSORS_TRIED // (len(architecture.tensors) + 1)
    ):
        if path not in found and _fits_with(architecture, _with(stated, path, other), stored, bad):
            found[path] = _culprit(stated, path, value, other)
    # A setting that is absent may only follow from one that is there.
    return [own for own in found.values() if own.is_stated] or list(found.values())


def fitting_class(architecture: Architecture, stored: Shapes) -> Architecture | None:
    """Return the model of another class that the tensors fit, with the fewest of them unused."""
    fitting = []
    for name in architecture.config.entry.get("classes", ()):
        try:
            other = Architecture(architecture.config, name)
            result = fit(other, stored)
        except (NotKnownError, RefusedError):
            continue
        if not (result.is_faulty or result.unknown or _in_layers(result.unused)):
            fitting.append((len(result.unused), name, other))
    return min(fitting)[-1] if fitting else None


def _settings_read(config: Config, stated: Stated, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each setting that the class asked for."""
    spellings = {own: alias for alias, own in config.aliases.items() if alias in stated}
    for name in sorted(config.reads, key=lambda name: (name not in stated, name)):
        value = config.values.get(name)
        if not isinstance(value, Config):
            if not name.startswith("_"):
                yield (*path, spellings.get(name, name)), value
        elif isinstance(stated.get(name), dict):
            yield from _settings_read(value, stated[name], (*path, name))


class _Clues:
    """What the tensors that don't fit suggest of a setting's value."""

    def __init__(self, bad: Fit, stored: Shapes) -> None:
        shapes = dict.fromkeys((own.found, own.needed) for own in bad.misshapen)
        self._sizes = [
            (found, needed)
            for found_shape, needed_shape in islice(shapes, _MOST_SHAPES)
            for found, needed in zip(found_shape, needed_shape or (), strict=False)
            if found != needed and needed
        ]
        self._has_other_names = bool(bad.missing or bad.unused)
        absent = [own.name for own in bad.misshapen if own.needed is None]
        lists = _lengths_of_lists([*bad.missing, *bad.unused, *absent])
        lengths = _lengths_of_lists(list(stored))
        self._lengths = sorted({lengths[own] for own in lists if own in lengths})

    def other_values(self, value: Any) -> list[Any]:
        """Return the values that are worth trying for a setting."""
        if isinstance(value, bool):
            return [not value] if self._has_other_names or self._sizes else []
        if type(value) is not int:
            return []
        numbers: list[int | Fraction] = [*self._lengths]
        for found, needed in self._sizes:
            numbers += [Fraction(value * found, needed), value + found - needed]
            # One part of a fused matrix is wrong, such as the keys among queries, keys and values.
            numbers += [Fraction(value, 2), value * 2]
        whole = (int(number) for number in numbers if number > 0 and number == int(number))
        return [number for number in dict.fromkeys(whole) if number != value]


def _lengths_of_lists(names: list[str]) -> dict[str, int]:
    """Return how many items each numbered list has, by its name with `*` for outer numbers."""
    lengths: dict[str, int] = {}
    for name in names:
        *pieces, _ = _INDEX.split(name)
        for position in range(1, len(pieces), 2):
            own = "*.".join(pieces[:position:2])
            lengths[own] = max(lengths.get(own, 0), int(pieces[position]) + 1)
    return lengths


def _with(stated: Stated, path: Path, value: Any) -> dict[str, Any]:
    changed = copy.deepcopy(dict(stated))
    _table_holding(changed, path)[path[-1]] = value
    return changed


def _table_holding(stated: Any, path: Path) -> Any:
    """Return the config, or the nested part of it, that has the last key of a path."""
    for part in path[:-1]:
        stated = stated[part]
    return stated


def _fits_with(architecture: Architecture, stated: Stated, stored: Shapes, bad: Fit) -> bool:
    """Return whether the tensors fit another config, and no more of them are left over."""
    try:
        other = Architecture(full_config(stated), architecture.class_name)
        if other.tensors == architecture.tensors and other.ties == architecture.ties:
            return False
        if any(_is_unchanged(name, architecture, other) for name in bad.faulty):
            return False
        result = fit(other, stored)
    except (NotKnownError, RefusedError):
        return False
    if bad.is_faulty:
        return not result.is_faulty and set(result.unused) <= set(bad.unused)
    return not (result.is_faulty or _in_layers(result.unused)) and result.unused != bad.unused


def _is_unchanged(name: str, before: Architecture, after: Architecture) -> bool:
    is_tied = name in after.tied
    return before.tensors.get(name) == after.tensors.get(name) and not is_tied


def _in_layers(names: list[str]) -> bool:
    return any(map(_INDEX.search, names))


def _culprit(stated: Stated, path: Path, value: Any, fitting: Any) -> Culprit:
    table = _table_holding(stated, path)
    if path[-1] == _LABELS and _LABELS not in table and "id2label" in table:
        return Culprit(".".join([*path[:-1], "len(id2label)"]), value, True, fitting)
    return Culprit(".".join(path), table.get(path[-1], value), path[-1] in table, fitting)
