"""Causes that names and shapes show."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.pairs import Status
from ckptscope.compare.transforms import Naming, PrefixRemoved
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.collapsing import collapse_names
from ckptscope.model.names import has_row_for_each_token, layer_of


def _adapter_against_model(differences: Differences) -> Iterator[str]:
    a, b = differences.a, differences.b
    if bool(a.model.adapter) != bool(b.model.adapter):
        letter, lora, base = ("A", a, b) if a.model.adapter else ("B", b, a)
        lora_path, base_path = lora.manifest.path, base.manifest.path
        yield (
            f"{letter} is an adapter: `ckptscope check {lora_path} --base {base_path}` says "
            "whether it fits, and `ckptscope diff BASE MERGED --adapter LORA` whether a merge "
            "was right"
        )


def _components(differences: Differences) -> Iterator[str]:
    components = {
        name: None
        for side in (differences.a, differences.b)
        for name in side.manifest.details.get("components", ())
    }
    keys = [
        *(pair.match.a.key for pair in differences.pairs if pair.status is not Status.SAME),
        *(item.key for item in (*differences.only_a, *differences.only_b)),
    ]
    counts = Counter(key.partition(".")[0] for key in keys)
    if components:
        yield " · ".join(
            f"{name}: {f'{counts[name]:,} differ' if counts[name] else 'equal'}"
            for name in components
        )


def _undecodable(differences: Differences) -> Iterator[str]:
    names: dict[tuple[str, str | None, str], list[str]] = defaultdict(list)
    for side in differences.sides:
        for operand in (*(match.a for match in side.matches), *side.own_unpaired):
            if operand.undecodable:
                names[side.letter, operand.scheme, operand.undecodable].append(operand.key)
    for (letter, scheme, reason), keys in names.items():
        which = f"{plural(len(keys), f'{scheme} weight')} of {letter} ({some_of(keys, 2)})"
        yield f"not checked: {which}: {reason}"


def _prefixes(differences: Differences) -> Iterator[str]:
    removals = Counter(
        tuple(how for how in pair.match.how if isinstance(how, PrefixRemoved))
        for pair in differences.pairs
    )
    for how, count in removals.items():
        if how:
            every = count == len(differences.pairs) and not (
                differences.only_a or differences.only_b
            )
            removed = " and ".join(f"`{step.prefix}` is removed from {step.side}" for step in how)
            yield f"{'all ' * every}{count:,} match once {removed}"


def _resized(differences: Differences) -> Iterator[str]:
    by_change: dict[tuple[int, int] | None, list[Match]] = defaultdict(list)
    for match in (pair.match for pair in differences.pairs if pair.status is Status.SHAPE):
        a, b = match.a.shape, match.b.shape
        if a == b[::-1]:
            by_change[None].append(match)
        elif len(a) == len(b) and sorted(a) != sorted(b):
            for resize in {sizes for sizes in zip(a, b, strict=True) if sizes[0] != sizes[1]}:
                by_change[resize].append(match)
    for change, matches in sorted(by_change.items(), key=lambda item: -len(item[1]))[:3]:
        names = some_of([match.a.key for match in matches], 2)
        if change is None:
            yield f"the axes are reversed in {plural(len(matches), 'tensor')} ({names})"
            continue
        old, new = change
        rows_of_tokens = any(
            len(m.a.shape) == 2
            and has_row_for_each_token(m.a.key)
            and (m.a.shape[0], m.b.shape[0]) == change
            for m in matches
        )
        what = "the vocabulary" if rows_of_tokens else "a dimension"
        yield f"{what} {'grew' if new > old else 'shrank'} from {old:,} to {new:,} ({names})"


def _ties(differences: Differences) -> Iterator[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for mine, theirs, oriented, _, _ in differences.sides:
        partners = {match.a.name: match.b for match in oriented if Naming.TIED not in match.how}
        taken = {partner.name for partner in partners.values()}
        owners = {match.a.tensor.alias_of for match in oriented}
        for a, b, how in oriented:
            twin = partners.get(a.tensor.alias_of or "")
            if Naming.TIED in how and a.name not in partners and b.name in taken:
                stored = "tied" if a.tensor.alias_of or a.name in owners else "stored on its own"
                found[f"{stored} in {mine}, stored once in {theirs}"].append(a.key)
            elif twin and (twin.tensor.alias_of or twin.name) != (b.tensor.alias_of or b.name):
                found[f"tied in {mine}, stored twice in {theirs}"].append(a.key)
    yield from (f"{what}: {some_of(names)}" for what, names in found.items())


def _extra_layers(differences: Differences) -> Iterator[str]:
    """Layers of a stack that both have, with a number that the other side never uses."""
    for side, _, oriented, mine, theirs in differences.sides:
        paired = {_layer(match.a): _layer(match.b) for match in oriented if mine}
        their_stacks = {own[0]: other and other[0] for own, other in paired.items() if own}
        unpaired = set(map(_layer, theirs))
        extra = [
            f"{stack}{number}"
            for stack, number in dict.fromkeys(filter(None, map(_layer, mine)))
            if (stack, number) not in paired
            and stack in their_stacks
            and (their_stacks[stack], number) not in unpaired
        ]
        if extra:
            names = some_of([item.label for item in collapse_names(extra)])
            yield f"{side} has {plural(len(extra), 'more layer')}: {names}"


def _renamed(differences: Differences) -> Iterator[str]:
    shapes_a, shapes_b = (
        Counter(operand.shape for operand in only)
        for only in (differences.only_a, differences.only_b)
    )
    if differences.by_content or bool(differences.a.model.adapter) != bool(
        differences.b.model.adapter
    ):
        return
    if shapes_a and shapes_a == shapes_b:
        yield (
            "the unpaired tensors' shapes match; if they were renamed, --by-content or --map "
            "pairs them"
        )
    elif 4 * min(shapes_a.total(), shapes_b.total()) > len(differences.pairs):
        yield "much is unpaired; --by-content pairs tensors by their values"


def _layer(operand: Operand) -> tuple[str, int] | None:
    layer = layer_of(operand.key)
    return layer and (layer.stack, layer.number)


CAUSES = (
    _adapter_against_model,
    _components,
    _undecodable,
    _prefixes,
    _resized,
    _ties,
    _extra_layers,
    _renamed,
)
