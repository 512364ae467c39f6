"""Pairs weights by their names: equal ones, a name map's, a converter's, and cleaned ones."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairing import Direction, Pairing
from ckptscope.core.tensors import Role
from ckptscope.model.conventions.onnx import clean_name, name_in_graph, unique_names
from ckptscope.model.weights import Weight
from ckptscope.userfiles.renames import Link, Renames


def pair_equal_names(pairing: Pairing) -> None:
    """Pair the weights that have one name on both sides."""
    in_a, in_b = pairing.a.unpaired, pairing.b.unpaired
    pairing.take(Match(weight, in_b[name]) for name, weight in in_a.items() if name in in_b)


def pair_by_map(pairing: Pairing, renames: Renames) -> None:
    """Pair weights by a map, which may be from A to B or from B to A: the way that pairs more."""
    renames = renames.lenient()  # `{i-2}` has no number for layer 0, which then has no partner
    direction = max(pairing.directions(), key=lambda way: _count_mapped(way, renames))
    own, other = direction.own.unpaired, direction.other.unpaired

    renamed = []
    for weight in own.values():
        new_name = renames.apply(weight.name) or renames.apply(weight.stored.name)
        if new_name and new_name in other:
            renamed.append(Match(weight, other[new_name], (PairedBy.NAME_MAP,)))
    made = _take_steps(own, renames)
    direction.take(renamed)

    for weight, link in made:
        if weight.name in other:
            from_a_to_b = link if direction.is_forwards else None
            match = Match(weight, other.pop(weight.name), (PairedBy.NAME_MAP,), from_a_to_b)
            pairing.matches += direction.oriented([match])
        elif weight.name in own:
            own[f"{weight.name} (mapped)"] = weight
        else:
            own[weight.name] = weight


def _count_mapped(direction: Direction, renames: Renames) -> int:
    """Return how many of the other side's names the map gives for this side's."""
    count = 0
    for weight in direction.own.unpaired.values():
        found = renames.find(weight.name) or renames.find(weight.stored.name)
        if found:
            new_names = found.new_names()
            count += sum(name in direction.other.unpaired for name in new_names)
    return count


def _take_steps(weights: dict[str, Weight], renames: Renames) -> list[tuple[Weight, Link]]:
    """Return what the map's lines with steps make, and remove the weights that they use up."""
    made = []
    for result in renames.stepped({name: weight.values for name, weight in weights.items()}):
        first = weights[result.link.old[0]]
        weight = first.with_values(result.tensor, *result.link.steps).renamed_by_map(result.name)
        made.append((weight, result.link))
    for _, link in made:
        for name in link.old:
            weights.pop(name, None)
    return made


def pair_converted(pairing: Pairing) -> None:
    """Pair a model's weights with those that the other side's converter makes of them."""
    if pairing.a.model.convention is pairing.b.model.convention:
        return
    for direction in pairing.directions():
        if direction.other.model.convention.is_converted:
            _pair_with_converted(direction)


def _pair_with_converted(direction: Direction) -> None:
    originals, converted = direction.own.unpaired, direction.other.unpaired
    counterparts = direction.other.model.convention.counterparts(
        {name: weight.shape for name, weight in originals.items()},
        {name: weight.shape for name, weight in converted.items()},
        direction.other.checkpoint.manifest.metadata,
    )
    matches = [
        Match(
            originals[pair.original].rearranged(*pair.original_steps),
            converted[pair.converted].rearranged(*pair.converted_steps),
            (PairedBy.GGUF_NAME,),
        )
        for pair in counterparts
    ]
    # A stack of which only some experts have a partner also stays among the unpaired.
    covered: Counter[str] = Counter()
    for match in matches:
        covered[match.b.name] += prod(match.b.shape)
    partly_covered = {
        name: converted[name]
        for name, elements in covered.items()
        if elements < prod(converted[name].shape)
    }
    direction.take(matches)
    converted.update(partly_covered)


def pair_cleaned_names(direction: Direction, in_graph: Sequence[Weight]) -> None:
    """Pair a graph's weights by the names that `convert` gives them, with or without plumbing.

    Args:
        direction: From the graph.
        in_graph: All of its weights, paired or not, since each may make another's name unique.
    """
    own, other = direction.own.unpaired, direction.other.unpaired
    without_plumbing = [weight for weight in in_graph if weight.stored.role is not Role.PLUMBING]
    for written in (without_plumbing, in_graph):
        matches = []
        for weight, name in zip(written, _written_names(written), strict=True):
            partner = other.get(name)
            if weight.name in own and partner and not partner.is_in_graph:
                matches.append(Match(weight, partner, (PairedBy.CLEANED_NAME,)))
        direction.take(matches)


def _written_names(weights: Sequence[Weight]) -> list[str]:
    names, is_changed = [], []
    for weight in weights:
        stored_name = name_in_graph(weight.stored)
        is_recovered = weight.name != weight.stored.name
        name = clean_name(weight.name if is_recovered else stored_name)
        names.append(name)
        is_changed.append(name != stored_name)
    return unique_names(names, is_changed)
