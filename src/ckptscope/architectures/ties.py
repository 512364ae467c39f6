"""Works out which of a model's tensors are one, and which names its loader ignores."""

import re
from collections.abc import Iterator, Mapping
from itertools import cycle

from ckptscope.architectures.errors import RefusedError
from ckptscope.architectures.skeleton import Skeleton, Submodel

_PLAIN_WEIGHT = re.compile(r"[\w.]+weight")


def ties_of(skeleton: Skeleton) -> dict[str, str]:
    """Return the tensor that each tied one is the same as.

    Raises:
        RefusedError: The config ties a tensor that the model doesn't have.
    """
    ties: dict[str, str] = {}
    for model in reporting_models(skeleton):
        for target, source in _expanded(model, skeleton):
            ties[model.path + target] = model.path + source
    return {target: _origin(target, ties) for target in ties}


def patterns_of(skeleton: Skeleton, fact: str) -> list[str]:
    """Return the patterns that the models list under `may_lack` or under `ignores`."""
    models = reporting_models(skeleton)
    return [pattern for model in models for pattern in model.facts.get(fact) or ()]


def reporting_models(skeleton: Skeleton) -> Iterator[Submodel]:
    """Yield the models whose facts the loader reads: the outermost, and any child of these."""
    paths = set()
    for model in skeleton.submodels:
        parent = "".join(f"{level}." for level in model.path.split(".")[:-2])
        if not model.path or parent in paths:
            paths.add(model.path)
            yield model


def _expanded(model: Submodel, skeleton: Skeleton) -> Iterator[tuple[str, str]]:
    """Yield a model's ties by name. Each side is a name, or a pattern for the start of several."""
    ties: Mapping[str, str] = model.facts.get("ties") or {}
    if not ties:
        return
    inside = (name for name in skeleton.tensors if name.startswith(model.path))
    names = sorted(name.removeprefix(model.path) for name in inside)
    for target, source in ties.items():
        targets, sources = _matching(target, names), _matching(source, names)
        if not (targets and sources) or len(targets) % len(sources):
            raise RefusedError(f"it ties {target} to {source}, which this model can't")
        yield from zip(targets, cycle(sources))


def _matching(pattern: str, names: list[str]) -> list[str]:
    if _PLAIN_WEIGHT.fullmatch(pattern) and pattern in names:
        return [pattern]
    return list(filter(re.compile(pattern).match, names))


def _origin(name: str, ties: Mapping[str, str]) -> str:
    seen = {name}
    while ties.get(name, name) not in seen:
        name = ties[name]
        seen.add(name)
    return name
