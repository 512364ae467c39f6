"""Pairs the weights of a port to Flax, Keras or TFLite, by each framework's convention.

Each weight is given the name and the layout that it would have in PyTorch. Layers pair only if they
have the same names, but for a prefix and for how their levels are joined.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from ckptscope.compare.content.axis_orders import (
    Steps,
    steps_for,
    steps_of_parts,
    undone,
    weight_laid_out,
)
from ckptscope.compare.matchers.prefixes import best_prefixes
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairing import Direction, Pairing, Side
from ckptscope.core.shapes import narrowing
from ckptscope.core.steps import Step, StepKind
from ckptscope.model.conventions.flax import CONVENTION as FLAX
from ckptscope.model.conventions.pytorch import CONVENTION as PYTORCH
from ckptscope.model.conventions.pytorch import AxisOrder, Convention
from ckptscope.model.weights import Weight
from ckptscope.userfiles.renames import Link

_SEPARATORS = re.compile(r"[._/]+")
# The attention layers of torch, Flax and Keras each have their own name for the last projection.
_OUTPUT_PROJECTION = re.compile(r"(?<![^.])(out\.proj|attention\.output)(?=\.(weight|bias)$)")
_FUSED_PROJECTIONS = re.compile(r"(?P<layer>.*)in_proj_(?P<word>weight|bias)")
_PROJECTIONS = ("query", "key", "value")


class _Form(NamedTuple):
    """A weight, or one of the three projections in it, and how PyTorch may lay it out."""

    whole: Weight
    weight: Weight
    orders: Sequence[AxisOrder]
    part: int | None = None


class _Pair(NamedTuple):
    """Two forms of one name, and the steps that give each PyTorch's layout."""

    a: _Form
    b: _Form
    a_steps: Steps
    b_steps: Steps

    @property
    def steps(self) -> Steps:
        """Those that make B's from A's."""
        if self.a_steps == self.b_steps:
            return ()
        return (*self.a_steps, *undone(self.b_steps, self.b.weight.shape))

    def match(self, link: Link) -> Match:
        a, b = self.a.weight, self.b.weight
        if self.a_steps != self.b_steps:  # else they are quicker to compare as they are stored
            a, b = weight_laid_out(a, self.a_steps), weight_laid_out(b, self.b_steps)
        return Match(a, b, (PairedBy.CONVENTION,), link)


def pair_ported(pairing: Pairing) -> None:
    """Pair the weights that would have one name in PyTorch, if either side is a port."""
    if all(_convention_of(side).has_torch_names for side in (pairing.a, pairing.b)):
        return
    in_a, in_b = _forms_by_key(pairing.a), _forms_by_key(pairing.b)
    paired = len(pairing.matches)
    while prefixes := best_prefixes(in_a, in_b, paired):
        from_a, from_b = prefixes
        keys = {key: from_b + key.removeprefix(from_a) for key in in_a if key.startswith(from_a)}
        pairs = [_laid_out(in_a.pop(a), in_b.pop(b)) for a, b in keys.items() if b in in_b]
        _take(pairs, pairing)
        paired += len(pairs)


@contextmanager
def under_torch_names(pairing: Pairing) -> Iterator[None]:
    """Give a port's weights PyTorch's names for a while, since norms are known by those."""
    renamed = []
    for direction in pairing.directions():
        convention = _convention_of(direction.own)
        if convention.has_torch_names:
            continue
        weights = [*direction.own.unpaired.values(), *(match.a for match in direction.matches)]
        names = {own.name: convention.torch_form(own.name, own.shape).name for own in weights}
        if len(set(names.values())) == len(names):
            _rename(direction, names)
            renamed.append((direction, names))
    yield
    for direction, names in renamed:
        _rename(direction, {new: old for old, new in names.items()})


def _rename(direction: Direction, names: Mapping[str, str]) -> None:
    """Rename one side's weights, paired or not."""

    def renamed(weight: Weight) -> Weight:
        return weight.renamed(names.get(weight.name, weight.name))

    matches = (match.with_weights(renamed(match.a), match.b) for match in direction.matches)
    direction.pairing.matches = direction.oriented(matches)
    unpaired = map(renamed, direction.own.unpaired.values())
    direction.own.unpaired = {weight.name: weight for weight in unpaired}


def _convention_of(side: Side) -> Convention:
    """Return a side's convention. A pickle, a `.npz` or a safetensors file may hold a Flax tree."""
    convention = side.model.convention
    if convention is not PYTORCH:
        return convention
    names = [tensor.name for tensor in side.checkpoint.manifest.tensors]
    if any(name.endswith(".weight") for name in names):
        return PYTORCH
    has_kernels = any(name.endswith((".kernel", "/kernel")) for name in names)
    return FLAX if has_kernels else PYTORCH


def _forms_by_key(side: Side) -> dict[str, _Form]:
    """Return a side's unpaired weights by what is left of their names to compare."""
    convention = _convention_of(side)
    weights = [weight for weight in side.unpaired.values() if not weight.is_anonymous]
    scope = _model_scope(weights)
    keyed = [
        (_key_of(name, scope), form)
        for weight in weights
        for name, form in _forms_of(weight, convention)
    ]
    uses = Counter(key for key, _ in keyed)
    return {key: form for key, form in keyed if uses[key] == 1}


def _model_scope(weights: Sequence[Weight]) -> str:
    """Return the name that TensorFlow put before most weights, such as `tf_bert_model_1`."""
    scopes = Counter(own.name.partition("/")[0] for own in weights if "/" in own.name)
    return next((scope for scope, count in scopes.items() if 2 * count > len(weights)), "")


def _key_of(torch_name: str, scope: str) -> str:
    """Return a name with a dot between its words. The scope is one level, to drop as a prefix."""
    if torch_name.startswith(f"{scope}."):
        torch_name = _SEPARATORS.sub("", scope) + torch_name.removeprefix(scope)
    return _OUTPUT_PROJECTION.sub("out", _SEPARATORS.sub(".", torch_name))


def _forms_of(weight: Weight, convention: Convention) -> Iterator[tuple[str, _Form]]:
    """Yield a weight's name in PyTorch with its form; or that of each projection in it."""
    fused = _FUSED_PROJECTIONS.fullmatch(weight.name)
    if not (fused and weight.shape and weight.shape[0] % len(_PROJECTIONS) == 0):
        name, orders = convention.torch_form(weight.name, weight.shape)
        yield name, _Form(weight, weight, orders)
        return
    rows = weight.shape[0] // len(_PROJECTIONS)
    for number, projection in enumerate(_PROJECTIONS):
        third = narrowing(weight.shape, 0, number * rows, rows)
        part = weight.rearranged(Step(StepKind.SPLIT, rearrangement=third))
        name = f"{fused['layer']}{projection}.{fused['word']}"
        yield name, _Form(weight, part, [AxisOrder.as_it_is(part.shape)], number)


def _laid_out(a: _Form, b: _Form) -> _Pair:
    """Return a pair in the first layouts that give it one shape, or else in the usual ones."""
    choices = list(product(a.orders, b.orders))
    fitting = [(of_a, of_b) for of_a, of_b in choices if of_a.shape == of_b.shape]
    of_a, of_b = (fitting or choices)[0]
    return _Pair(a, b, steps_for(a.weight.shape, *of_a), steps_for(b.weight.shape, *of_b))


def _take(pairs: Sequence[_Pair], pairing: Pairing) -> None:
    """Take the pairs of whole weights, and those that cover all of a fused one."""
    groups: dict[Weight, list[_Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: pair.a.part or pair.b.part or 0):
        whole = pair.a.whole if pair.b.part is None else pair.b.whole
        groups.setdefault(whole, []).append(pair)
    for group in groups.values():
        if link := _link_of(group):
            pairing.matches += [pair.match(link) for pair in group]
            for side, names in ((pairing.a, link.old), (pairing.b, link.new)):
                side.ported |= {name: side.unpaired.pop(name) for name in names}


def _link_of(group: Sequence[_Pair]) -> Link | None:
    """Return the line of a map for one weight's pairs; None if a part of it has no partner."""
    are_parts = group[0].a.part is not None or group[0].b.part is not None
    if are_parts and len(group) < len(_PROJECTIONS):
        return None
    old = tuple(dict.fromkeys(pair.a.whole.name for pair in group))
    new = tuple(dict.fromkeys(pair.b.whole.name for pair in group))
    steps = steps_of_parts([pair.steps for pair in group])
    if len(new) > len(old):
        steps = (Step(StepKind.SPLIT, numbers=(0,)), *steps)
    elif len(old) > len(new):
        steps = (*steps, Step(StepKind.CONCAT, numbers=(0,)))
    return Link(old, new, steps)
