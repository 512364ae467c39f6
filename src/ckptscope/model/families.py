"""Names the family of a diffusion model or of a LoRA, by the marks in `families.toml`."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.model.model import Model

# Where trainers say what they trained. Some write a default there, so it can't decide alone.
_STATING_KEYS = ("ss_base_model_version", "modelspec.architecture")
_LONGEST_NAME = 300  # no layer of these families has a longer one


class _Layer(NamedTuple):
    """A matrix of a model, or one that a LoRA updates."""

    name: str
    outputs: int
    inputs: int


class _Mark(NamedTuple):
    """Some layers of a family, and the sizes that they may have. Without sizes, any fit."""

    layer: str
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()
    proves: bool = False

    def allows(self, layer: _Layer) -> bool:
        """Return whether a layer has these sizes."""
        sides = ((layer.inputs, self.inputs), (layer.outputs, self.outputs))
        return all(size in allowed for size, allowed in sides if allowed)


class _Family(NamedTuple):
    """One entry of `families.toml`. That file describes the fields."""

    name: str
    marks: Sequence[_Mark]
    stated: str | None = None
    rivals: str | None = None
    never: str | None = None


def family_of(model: Model) -> str | None:
    """Return the one family that a checkpoint's header shows; None if it leaves doubt."""
    layers = _layers_of(model)
    metadata = model.contents.metadata
    statement = " ".join(str(metadata.get(key, "")).lower() for key in _STATING_KEYS)
    proved, stated = set(), set()
    for family in _families():
        marks = _marks_found(family, layers)
        if not marks or _is_found(family.rivals, [statement]):
            continue
        if any(mark.proves for mark in marks):
            proved.add(family.name)
        if _is_found(family.stated, [statement]):
            stated.add(family.name)
    names = proved or stated
    return names.pop() if len(names) == 1 else None


def _layers_of(model: Model) -> list[_Layer]:
    if model.adapter:
        shapes = {update.module: update.sides for update in model.adapter.updates}
    else:
        shapes = {
            name.removesuffix(".weight"): (shape[0], shape[1])
            for name, shape in model.weight_shapes.items()
            if shape and len(shape) > 1
        }
    return [
        _Layer(name.replace(".", "_"), *sides)
        for name, sides in shapes.items()
        if len(name) <= _LONGEST_NAME
    ]


def _marks_found(family: _Family, layers: Sequence[_Layer]) -> list[_Mark]:
    """Return the marks of a family that some layers have; none if a layer rules it out."""
    found = []
    for mark in family.marks:
        pattern = re.compile(mark.layer)
        marked = [layer for layer in layers if pattern.search(layer.name)]
        if not all(map(mark.allows, marked)):
            return []
        if marked:
            found.append(mark)
    if found and _is_found(family.never, (layer.name for layer in layers)):
        return []
    return found


def _is_found(pattern: str | None, texts: Iterable[str]) -> bool:
    return pattern is not None and any(map(re.compile(pattern).search, texts))


@cache
def _families() -> list[_Family]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return [_family(entry) for entry in table["family"]]


def _family(entry: Mapping[str, Any]) -> _Family:
    marks = [_Mark(**mark) for mark in entry["marks"]]
    return _Family(**entry)._replace(marks=marks)
