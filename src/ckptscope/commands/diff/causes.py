"""Says why two checkpoints differ, where the evidence shows it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import isclose
from typing import NamedTuple

from ckptscope.commands.diff.content.glances import Glances
from ckptscope.commands.diff.content.layouts import layouts
from ckptscope.commands.diff.measuring import Measurer
from ckptscope.commands.diff.moves import moved
from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.commands.diff.pairs import Pair, Status, judged
from ckptscope.commands.diff.transforms import Naming, PrefixRemoved
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.dtypes import DType
from ckptscope.model.layout import LayoutChange
from ckptscope.model.words import plural, some_of
from ckptscope.semantics import llama_cpp
from ckptscope.semantics.embeddings import has_row_for_each_token
from ckptscope.semantics.folding import fold, folded_names
from ckptscope.semantics.layers import layer_of


class Side(NamedTuple):
    """The differences as seen from A or from B, which is `a` in each of the matches."""

    letter: str
    other_letter: str
    matches: list[Match]
    own_unpaired: Sequence[Operand]
    other_unpaired: Sequence[Operand]


class Differences(NamedTuple):
    a: Checkpoint
    b: Checkpoint
    pairs: Sequence[Pair]
    only_a: Sequence[Operand]
    only_b: Sequence[Operand]
    measurer: Measurer | None  # None where no values may be read
    by_content: bool

    @property
    def changed(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.status is Status.CHANGED and pair.distance]

    @property
    def sides(self) -> tuple[Side, Side]:
        matches = [pair.match for pair in self.pairs]
        return (
            Side("A", "B", matches, self.only_a, self.only_b),
            Side("B", "A", [match.flipped() for match in matches], self.only_b, self.only_a),
        )


def explain(differences: Differences) -> list[str]:
    causes = (
        _adapter_against_model, _components, _undecodable, _prefixes, _resized, _other_layouts,
        _ties, _extra_layers, _renamed, _casts, _lossy_casts, _non_finite, _few_elements, _swaps,
        _missing_permutation, _folded_norms, _folded_weights, _unknown_architecture,
    )  # fmt: skip
    return [text for cause in causes for text in cause(differences)]


def _adapter_against_model(differences: Differences) -> Iterator[str]:
    a, b = differences.a, differences.b
    if bool(a.adapter) != bool(b.adapter):
        letter, lora, base = ("A", a, b) if a.adapter else ("B", b, a)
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


def _other_layouts(differences: Differences) -> Iterator[str]:
    """Pairs that hold the same values, along other axes."""

    def keeps_length(pair: Pair) -> bool:
        return pair.distance is None or (
            pair.badness > 0.1
            and isclose(pair.distance.lengths.a, pair.distance.lengths.b, rel_tol=0.05)
        )

    suspects = [
        pair.match
        for pair in differences.pairs
        if pair.status in (Status.CHANGED, Status.SHAPE)
        and keeps_length(pair)
        and any(layouts(pair.match.a.shape, pair.match.b.shape))
    ]
    if differences.measurer and suspects:
        names: dict[str, list[str]] = defaultdict(list)
        for match, steps in zip(
            suspects,
            Glances(differences.measurer).confirmed([match[:2] for match in suspects]),
            strict=True,
        ):
            if steps:
                names[" | ".join(map(str, steps))].append(match.a.key)
        for text, keys in names.items():
            yield (
                f"B has A's values after `{text}` in {plural(len(keys), 'tensor')} "
                f"({some_of(folded_names(keys), 2)}); --by-content allows for that"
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
            names = some_of([item.label for item in fold(extra)])
            yield f"{side} has {plural(len(extra), 'more layer')}: {names}"


def _layer(operand: Operand) -> tuple[str, int] | None:
    layer = layer_of(operand.key)
    return layer and (layer.stack, layer.number)


def _renamed(differences: Differences) -> Iterator[str]:
    shapes_a, shapes_b = (
        Counter(operand.shape for operand in only)
        for only in (differences.only_a, differences.only_b)
    )
    if differences.by_content or bool(differences.a.adapter) != bool(differences.b.adapter):
        return
    if shapes_a and shapes_a == shapes_b:
        yield (
            "the unpaired tensors' shapes match; if they were renamed, --by-content or --map "
            "pairs them"
        )
    elif 4 * min(shapes_a.total(), shapes_b.total()) > len(differences.pairs):
        yield "much is unpaired; --by-content pairs tensors by their values"


def _casts(differences: Differences) -> Iterator[str]:
    casts: dict[tuple[DType, DType], list[int]] = defaultdict(list)
    for match, _, cast, distance in differences.pairs:
        if cast and distance:
            casts[match.a.dtype, match.b.dtype].append(distance.differing)
    for (a, b), differing in casts.items():
        how = f"A equals B rounded to {a}" if a.bits < b.bits else f"B equals A rounded to {b}"
        how = how if any(differing) else "no value changed"
        yield f"a cast from {a} to {b} in {plural(len(differing), 'tensor')}: {how}"


def _lossy_casts(differences: Differences) -> Iterator[str]:
    lost: dict[str, list[str]] = defaultdict(list)
    for pair in differences.changed:
        a, b = pair.match.a.dtype, pair.match.b.dtype
        narrow = (
            a
            if a.bits < b.bits
            or (pair.distance and pair.distance.non_finite.inf_a > pair.distance.non_finite.inf_b)
            else b
        )
        if pair.underflowed:
            lost[f"too small for {narrow}, so the cast flushed them to zero"].append(pair.a)
        if pair.distance and pair.distance.overflowed:
            lost[f"too large for {narrow}, so the cast made them Inf or NaN"].append(pair.a)
    for what, names in lost.items():
        yield (
            f"values in {some_of(names)} are {what}; keep "
            f"{'it' if len(names) == 1 else 'these'} wider"
        )


def _non_finite(differences: Differences) -> Iterator[str]:
    found = [(pair, pair.distance.non_finite) for pair in differences.pairs if pair.distance]
    by_side = {
        "A": {
            pair.a: (counts.nan_a, counts.inf_a)
            for pair, counts in found
            if counts.nan_a or counts.inf_a
        },
        "B": {
            pair.b: (counts.nan_b, counts.inf_b)
            for pair, counts in found
            if counts.nan_b or counts.inf_b
        },
    }
    for side, by_name in by_side.items():
        if by_name:
            nan, inf = map(sum, zip(*by_name.values(), strict=True))
            yield f"{side} has {nan:,} NaN and {inf:,} Inf, in {some_of(by_name)}"


def _few_elements(differences: Differences) -> Iterator[str]:
    changed = differences.changed
    count = sum(pair.distance.differing for pair in changed if pair.distance)
    if 0 < count <= 100 and 100 * count < sum(pair.match.a.tensor.elements for pair in changed):
        names = some_of([pair.a for pair in changed])
        yield f"only {plural(count, 'element differs', 'elements differ')}, in {names}"


def _swaps(differences: Differences) -> Iterator[str]:
    moves = moved(differences.pairs, differences.measurer) if differences.measurer else []
    for place, origin in moves:
        if (origin, place) not in moves:
            yield f"B's {place} holds the values of A's {origin}"
        elif place < origin:
            yield f"{place} and {origin} are swapped in B"


def _missing_permutation(differences: Differences) -> Iterator[str]:
    suspects = [
        pair
        for pair in differences.changed
        if LayoutChange.PERMUTE_QK in pair.match.transforms and pair.badness > 0.5
    ]
    bare = [
        Match(pair.match.a._replace(steps=()), pair.match.b._replace(steps=())) for pair in suspects
    ]
    retried = judged(bare, differences.measurer)
    if names := [
        old.a for old, new in zip(suspects, retried, strict=True) if new.badness < old.badness / 2
    ]:
        yield f"the converter's Q/K permutation is missing: {some_of(names, 2)} match without it"


def _folded_norms(differences: Differences) -> Iterator[str]:
    for manifest, only in (
        (differences.a.manifest, differences.only_a),
        (differences.b.manifest, differences.only_b),
    ):
        norms = {
            t.name.removesuffix("running_var")
            for t in manifest.tensors
            if t.name.endswith("running_var")
        }
        lost = [operand for operand in only if operand.key.removesuffix("weight") in norms]
        convolutions = [pair for pair in differences.changed if len(pair.match.a.shape) > 2]
        if (
            lost
            and convolutions
            and any(side.format.holds_graph for side in (differences.a, differences.b))
        ):
            yield (
                f"the graph lacks {plural(len(lost), 'batch norm')}, which exporters fold into "
                f"convolutions: that can explain at most {min(len(lost), len(convolutions)):,} of "
                f"the {len(convolutions):,} whose weights changed"
            )


def _folded_weights(differences: Differences) -> Iterator[str]:
    for graph, only in ((differences.b, differences.only_a), (differences.a, differences.only_b)):
        sources = {name for t in graph.manifest.tensors if t.graph for name in t.graph.folded_from}
        if names := [operand.key for operand in only if operand.key in sources]:
            yield (
                f"the exporter folded {plural(len(names), 'weight')} into other constants, which "
                f"can't be undone: {some_of(names, 2)}"
            )


def _unknown_architecture(differences: Differences) -> Iterator[str]:
    converted = [side for side in (differences.a, differences.b) if side.format.is_llama_cpp]
    if len(converted) == 1 and any(pair.status is not Status.SAME for pair in differences.pairs):
        architecture = converted[0].manifest.details.get("architecture", "an unnamed architecture")
        if architecture not in llama_cpp.RULES and any(
            Naming.GGUF_NAME in p.match.how for p in differences.pairs
        ):
            yield (
                f"there is no rule for all of how {architecture} is converted, "
                "so a large error may be a layout change"
            )
