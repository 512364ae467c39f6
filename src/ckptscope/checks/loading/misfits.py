"""Puts tensors that don't fit a model into words: each fault once, however many layers have it."""

import json
from collections.abc import Collection, Iterable, Sequence

from ckptscope.architectures.culprits import Culprit
from ckptscope.architectures.fitting import Misshapen
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.model.name_lists import collapsed_names

_MOST_CULPRITS = 2


def labels_of(names: Sequence[str], others: Iterable[str]) -> list[str]:
    """Return short labels for some tensors, such as `model.layers.{2..3}.*`.

    Args:
        names: Theirs.
        others: Those of the tensors that are not among them. A module with none is named whole.
    """
    shared = {start for name in others for start in _modules_around(name)}
    modules: dict[str, list[str]] = {}
    for name in names:
        outermost = next((own for own in _modules_around(name) if own not in shared), name)
        modules.setdefault(outermost, []).append(name)
    labels = [f"{module}*" if len(own) > 1 else own[0] for module, own in modules.items()]
    return collapsed_names(labels)


def _modules_around(name: str) -> list[str]:
    return [name[: at + 1] for at, character in enumerate(name) if character == "."]


def is_of_pooler(name: str) -> bool:
    """Return whether a tensor is one of a pooler's, which many sound models are saved without."""
    return "pooler" in name.split(".")


def listed(labels: Collection[str]) -> str:
    """Return some labels with the verb that follows them."""
    return f"{some_of(labels)} {'is' if len(labels) == 1 else 'are'}"


def misshapen_text(misshapen: Sequence[Misshapen], source: str) -> str:
    """Describe the first family of misshapen tensors, and count the rest."""
    first = misshapen[0]
    alike = [own.name for own in misshapen if own[1:] == first[1:]]
    label, *other_labels = collapsed_names(alike)
    if first.needed is None:
        text = f"{clip(label)} is more than {source} has room for"
    else:
        found, needed = shape_text(first.found), shape_text(first.needed)
        text = f"{clip(label)} is {found}, and {source} implies {needed}"
    if len(alike) < len(misshapen) or other_labels:
        text += f" ({plural(len(misshapen), 'tensor')} in all)"
    return text


def are_flat(misshapen: Sequence[Misshapen]) -> bool:
    """Return whether the misshapen tensors are vectors, and some of them should be matrices."""
    has_matrix = any(len(own.needed or ()) > 1 for own in misshapen)
    return has_matrix and all(len(own.found) == 1 for own in misshapen)


def are_transposed(misshapen: Sequence[Misshapen]) -> bool:
    """Return whether each misshapen tensor has its last two axes the other way round."""
    return all(own.needed == (*own.found[:-2], *own.found[:-3:-1]) for own in misshapen)


def culprits_text(culprits: Sequence[Culprit], source: str) -> str:
    """Say which value of a setting the weights fit, and which one the config has."""
    return "; or ".join(_culprit_text(own, source) for own in culprits[:_MOST_CULPRITS])


def _culprit_text(culprit: Culprit, source: str) -> str:
    value = clip(json.dumps(culprit.value), 40)
    has = f"has {value}" if culprit.is_stated else f"leaves it out, which makes it {value}"
    return f"the weights fit {culprit.key} = {json.dumps(culprit.fitting)}, and {source} {has}"
