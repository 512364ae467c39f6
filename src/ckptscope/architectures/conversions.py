"""Follows how transformers renames, fuses and splits tensors, by their names and shapes alone.

A conversion in the tables is its kind, then what it does on load, then what it does on save. Each
of those two is its source patterns, its targets, and the operations on the tensors that match.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.operations import bounded_range
from ckptscope.architectures.skeleton import Submodel
from ckptscope.architectures.tables import common
from ckptscope.core.formatting import natural_order
from ckptscope.core.shapes import Shape

Parts = list[list[Shape]]  # the shapes that matched each source pattern, in the patterns' order


class ConversionError(Exception):
    """Some tensors can't be fused or split as the loader wants to."""


class Match(NamedTuple):
    """A name that a conversion applies to.

    Attributes:
        name: The new one. For a conversion with several targets, it is the first target's.
        source: The position of the pattern that matched.
    """

    name: str
    source: int


class Conversion:
    """One renaming or one fusion, in one direction.

    Args:
        kind: As the tables have it.
        direction: The sources, the targets and the operations.
        scopes: The starts of the names that it applies to, of which the first that fits is taken.
    """

    def __init__(self, kind: str, direction: Sequence[Any], scopes: Sequence[str]) -> None:
        sources, targets, *self.operations = direction
        self.kind = kind
        self.sources: list[str] = [sources] if isinstance(sources, str) else sources
        self.targets: list[str] = [targets] if isinstance(targets, str) else targets
        self._scopes = scopes
        self._patterns = sorted(enumerate(self.sources), key=lambda pair: -len(pair[1]))
        self._regex = re.compile("|".join(f"(?P<s{n}>{_as_regex(p)})" for n, p in self._patterns))
        self._has_seen_first = False

    def match(self, name: str) -> Match | None:
        """Return what becomes of a name, or None if this doesn't apply to it."""
        for scope in self._scopes:
            if name.startswith(scope):
                found = self._regex.search(name[len(scope) :])
                return found and self._renamed(scope, found)
        return None

    def _renamed(self, scope: str, found: re.Match[str]) -> Match | None:
        if self.kind == "unknown":
            raise NotKnownError("transformers renames its tensors in a way that the tables lack")
        source = int(str(found.lastgroup)[1:])
        target = self.targets[0]
        if self.kind == "rename together":  # the others are renamed only once the first was seen
            self._has_seen_first |= source == 0
            if not self._has_seen_first:
                return None
            target = self.targets[source]
        first_group = self._regex.groupindex[f"s{source}"]
        target = re.sub(r"\\(\d)", lambda digit: found[first_group + int(digit[1])], target)
        return Match(scope + found.string.replace(found[0], target, 1), source)

    def target_names(self, name: str) -> list[str]:
        """Return the name for each of its targets, given the first's."""
        return [name.replace(self.targets[0], target) for target in self.targets]

    def convert(
        self, name: str, parts: Parts, shape_of: Callable[[str], Shape | None], config: Any
    ) -> Iterator[tuple[str, Shape]]:
        """Yield the name and the shape of each tensor that it makes of some.

        Args:
            name: The first target's.
            parts: The shapes of the sources.
            shape_of: Returns the shape that the model has under a name.
            config: The model's.

        Raises:
            ConversionError: The sources don't fit each other.
        """
        names = self.target_names(name)
        try:
            for operation in self.operations:
                parts = _operate(operation, parts, [shape_of(own) for own in names], config)
        except IndexError:
            raise ConversionError from None
        if len(parts) != len(names):
            raise ConversionError
        for own, shapes in zip(names, parts, strict=True):
            for number, shape in enumerate(shapes if "*" in own else shapes[:1]):
                yield own.replace("*", str(number)), shape


def _as_regex(pattern: str) -> str:
    """Return a source pattern as a regular expression, which ends where a word does."""
    ending = r"(?!\w)" if pattern[-1].isalnum() else ""
    return pattern.replace("*.", r".*\.") + ending


def _operate(
    operation: Sequence[Any], parts: Parts, wanted: list[Shape | None], config: Any
) -> Parts:
    first = parts[0][0]
    match operation:
        case ["reorder"]:
            return parts
        case ["stack", axis]:
            return [[_stacked(shapes, axis)] for shapes in parts]
        case ["unstack", axis]:
            return [
                [_resized(shape, axis, None)] * len(bounded_range(shape[axis]))
                for shape, *_ in parts
            ]
        case ["concatenate", axis]:
            return [[_concatenated([shape for shapes in parts for shape in shapes], axis)]]
        case ["chunk", axis, None]:
            return [[chunk] for chunk in _chunks(first, axis, len(wanted))]
        case ["chunk", axis, setting]:
            return [_chunks(first, axis, config.text.attribute(setting))]
        case ["split", axis] if None not in wanted:
            sizes = [shape[axis] for shape in wanted if shape]
            if sum(sizes) != first[axis]:
                raise ConversionError
            return [[_resized(first, axis, size)] for size in sizes]
        case ["transpose", a, b, unless_right]:
            swapped = list(first)
            swapped[a], swapped[b] = first[b], first[a]
            return [[first if unless_right and first == wanted[0] else tuple(swapped)]]
    raise NotKnownError("transformers converts its tensors in a way that the tables lack")


def _resized(shape: Shape, axis: int, size: int | None) -> Shape:
    """Return a shape with another size along an axis, or without that axis."""
    sizes = list(shape)
    if size is None:
        del sizes[axis]
    else:
        sizes[axis] = size
    return tuple(sizes)


def _stacked(shapes: list[Shape], axis: int) -> Shape:
    if len(set(shapes)) != 1:
        raise ConversionError
    return (*shapes[0][:axis], len(shapes), *shapes[0][axis:])


def _concatenated(shapes: list[Shape], axis: int) -> Shape:
    if len({_resized(shape, axis, 0) for shape in shapes}) != 1:
        raise ConversionError
    return _resized(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _chunks(shape: Shape, axis: int, count: int) -> list[Shape]:
    length = shape[axis]
    step = max(1, -(-length // max(1, count)))
    return [_resized(shape, axis, min(step, length - start)) for start in range(0, length, step)]


class Conversions(NamedTuple):
    """All of a model's, in one direction, in the order in which they are tried."""

    renames: list[Conversion]
    fusions: list[Conversion]

    def in_order(self, names: Iterable[str]) -> Iterable[str]:
        """Return names in the loader's order, where one renaming depends on an earlier one."""
        if any(rename.kind == "rename together" for rename in self.renames):
            return sorted(names, key=natural_order)
        return names

    def renamed(self, name: str) -> str:
        """Return a name after each renaming in turn."""
        for rename in self.renames:
            if match := rename.match(name):
                name = match.name
        return name

    def fusion_of(self, name: str) -> tuple[Conversion, Match] | None:
        """Return the first fusion or split that applies to a name."""
        for fusion in self.fusions:
            if match := fusion.match(name):
                return fusion, match
        return None


def on_load(submodels: Sequence[Submodel], base_prefix: str) -> Conversions:
    """Return the conversions from a file's names to the modules'."""
    rows = list(_rows_of(submodels, base_prefix))
    rows += [(row, [""]) for row in common("transformers")["legacy_conversions"]]
    return _divided([Conversion(row[0], row[1], scopes) for row, scopes in rows])


def on_save(submodels: Sequence[Submodel], base_prefix: str) -> Conversions:
    """Return the conversions from the modules' names to those that a new file has."""
    conversions = []
    for (kind, _, *saving), scopes in reversed(list(_rows_of(submodels, base_prefix))):
        if saving:
            conversions.append(Conversion(kind, saving[0], scopes))
        elif kind != "rename on load":
            raise NotKnownError("transformers saves its tensors in a way that the tables lack")
    return _divided(conversions)


def _divided(conversions: list[Conversion]) -> Conversions:
    renames = [own for own in conversions if own.kind != "convert"]
    return Conversions(renames, [own for own in conversions if own.kind == "convert"])


def _rows_of(submodels: Sequence[Submodel], base_prefix: str) -> Iterator[tuple[Any, list[str]]]:
    """Yield each conversion with its scopes. A submodel skips those of an enclosing model."""
    taken: list[tuple[str, str]] = []
    for model in submodels:
        around = {key for path, key in taken if model.path.startswith(path)}
        key, rows = model.class_name, model.conversions.get(model.class_name)
        if rows is None:
            key = model.config.get("model_type")
            rows = _conversions_of_type(model).get(key)
        if rows is None or key in around or model.class_name in around:
            continue
        taken += [(model.path, key), (model.path, model.class_name)]
        scopes = [""]
        if model.path:
            inner = model.path.removeprefix(base_prefix).removeprefix(".")
            scopes = [f"{base_prefix}.{inner}" if base_prefix else inner, inner]
        yield from ((row, scopes) for row in rows)


def _conversions_of_type(model: Submodel) -> Mapping[str, Any]:
    conversions: Mapping[str, Any] = model.config.entry.get("conversions", {})
    return conversions
