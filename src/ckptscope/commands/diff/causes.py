"""Says why two checkpoints differ, where the evidence shows it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.commands.diff import llama_cpp
from ckptscope.commands.diff.measuring import measure
from ckptscope.commands.diff.moves import moved
from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.commands.diff.pairing import TIED
from ckptscope.commands.diff.pairs import Pair, judge
from ckptscope.model.dtypes import DType
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import plural, some_of
from ckptscope.semantics.folding import fold
from ckptscope.sources.session import Session

_VOCABULARY = re.compile(
    r"embed_tokens|wte|token_embd|word_emb|tok_emb|lm_head|shared\.|(^|\.)emb\w*\.weight$"
)


class Side(NamedTuple):
    """The evidence as seen from A or from B, which is `a` in each of the matches."""

    letter: str
    other_letter: str
    matches: list[Match]
    own_unpaired: Sequence[Operand]
    other_unpaired: Sequence[Operand]


class Evidence(NamedTuple):
    a: Manifest
    b: Manifest
    pairs: Sequence[Pair]
    only_a: Sequence[Operand]
    only_b: Sequence[Operand]
    session: Session

    @property
    def changed(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.status == "changed" and pair.distance]

    @property
    def sides(self) -> tuple[Side, Side]:
        matches = [pair.match for pair in self.pairs]
        return (
            Side("A", "B", matches, self.only_a, self.only_b),
            Side("B", "A", [match.flipped() for match in matches], self.only_b, self.only_a),
        )


def explain(evidence: Evidence) -> list[str]:
    causes = (
        _prefixes, _resized, _ties, _extra_layers, _renamed, _casts, _non_finite, _few_elements,
        _swaps, _missing_permutation, _folded_norms, _folded_weights, _unknown_architecture,
    )  # fmt: skip
    return [text for cause in causes for text in cause(evidence)]


def _prefixes(evidence: Evidence) -> Iterator[str]:
    removals = Counter(
        tuple(how for how in pair.match.how if how.startswith("remove")) for pair in evidence.pairs
    )
    for how, count in removals.items():
        if how:
            every = count == len(evidence.pairs) and not (evidence.only_a or evidence.only_b)
            removed = " and ".join(
                step.removeprefix("remove ").replace(" from ", " is removed from ") for step in how
            )
            yield f"{'all ' * every}{count:,} match once {removed}"


def _resized(evidence: Evidence) -> Iterator[str]:
    by_change: dict[tuple[int, int] | None, list[Match]] = defaultdict(list)
    for match in (pair.match for pair in evidence.pairs if pair.status == "shape"):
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
            and _VOCABULARY.search(m.a.key)
            and "pos" not in m.a.key
            and (m.a.shape[0], m.b.shape[0]) == change
            for m in matches
        )
        what = "the vocabulary" if rows_of_tokens else "a dimension"
        yield f"{what} {'grew' if new > old else 'shrank'} from {old:,} to {new:,} ({names})"


def _ties(evidence: Evidence) -> Iterator[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for mine, theirs, oriented, _, _ in evidence.sides:
        partners = {match.a.name: match.b for match in oriented if TIED not in match.how}
        taken = {partner.name for partner in partners.values()}
        owners = {match.a.tensor.alias_of for match in oriented}
        for a, b, how in oriented:
            twin = partners.get(a.tensor.alias_of or "")
            if TIED in how and a.name not in partners and b.name in taken:
                stored = "tied" if a.tensor.alias_of or a.name in owners else "stored on its own"
                found[f"{stored} in {mine}, stored once in {theirs}"].append(a.key)
            elif twin and (twin.tensor.alias_of or twin.name) != (b.tensor.alias_of or b.name):
                found[f"tied in {mine}, stored twice in {theirs}"].append(a.key)
    yield from (f"{what}: {some_of(names)}" for what, names in found.items())


def _extra_layers(evidence: Evidence) -> Iterator[str]:
    """Layers of a stack that both have, with a number that the other side never uses."""
    for side, _, oriented, mine, theirs in evidence.sides:
        paired = {_layer(match.a): _layer(match.b) for match in oriented if mine}
        their_stacks = {own[0]: other and other[0] for own, other in paired.items() if own}
        unpaired = set(map(_layer, theirs))
        extra = [
            stack + number
            for stack, number in dict.fromkeys(filter(None, map(_layer, mine)))
            if (stack, number) not in paired
            and stack in their_stacks
            and (their_stacks[stack], number) not in unpaired
        ]
        if extra:
            names = some_of([item.label for item in fold(extra)])
            yield f"{side} has {plural(len(extra), 'more layer')}: {names}"


def _layer(operand: Operand) -> tuple[str, str] | None:
    """The name up to its first number, and that number."""
    found = re.match(r"(|.*?\.)(\d+)\.", operand.key)
    return (found[1], found[2]) if found else None


def _renamed(evidence: Evidence) -> Iterator[str]:
    shapes_a, shapes_b = (
        Counter(operand.shape for operand in only) for only in (evidence.only_a, evidence.only_b)
    )
    if shapes_a and shapes_a == shapes_b:
        yield "the unpaired tensors' shapes match; if they were renamed, --map pairs them"


def _casts(evidence: Evidence) -> Iterator[str]:
    casts: dict[tuple[DType, DType], list[int]] = defaultdict(list)
    for match, _, cast, distance in evidence.pairs:
        if cast and distance:
            casts[match.a.tensor.dtype, match.b.tensor.dtype].append(distance.differing)
    for (a, b), differing in casts.items():
        how = f"A equals B rounded to {a}" if a.bits < b.bits else f"B equals A rounded to {b}"
        how = how if any(differing) else "no value changed"
        yield f"a cast from {a} to {b} in {plural(len(differing), 'tensor')}: {how}"


def _non_finite(evidence: Evidence) -> Iterator[str]:
    for side, at in (("A", 0), ("B", 2)):
        counts = {
            getattr(pair, side.lower()): pair.distance.non_finite[at : at + 2]
            for pair in evidence.pairs
            if pair.distance and any(pair.distance.non_finite[at : at + 2])
        }
        if counts:
            nan, inf = map(sum, zip(*counts.values(), strict=True))
            yield f"{side} has {nan:,} NaN and {inf:,} Inf, in {some_of(counts)}"


def _few_elements(evidence: Evidence) -> Iterator[str]:
    changed = evidence.changed
    count = sum(pair.distance.differing for pair in changed if pair.distance)
    if 0 < count <= 100 and 100 * count < sum(pair.match.a.tensor.elements for pair in changed):
        names = some_of([pair.a for pair in changed])
        yield f"only {plural(count, 'element differs', 'elements differ')}, in {names}"


def _swaps(evidence: Evidence) -> Iterator[str]:
    moves = moved(evidence.pairs, evidence.session)
    for place, origin in moves:
        if (origin, place) not in moves:
            yield f"B's {place} holds the values of A's {origin}"
        elif place < origin:
            yield f"{place} and {origin} are swapped in B"


def _missing_permutation(evidence: Evidence) -> Iterator[str]:
    suspects = [
        pair
        for pair in evidence.changed
        if llama_cpp.PERMUTATION in pair.transforms and pair.badness > 0.5
    ]
    bare = [
        Match(pair.match.a._replace(steps=()), pair.match.b._replace(steps=())) for pair in suspects
    ]
    retried = map(judge, bare, measure(bare, evidence.session))
    if names := [
        old.a for old, new in zip(suspects, retried, strict=True) if new.badness < old.badness / 2
    ]:
        yield f"the converter's Q/K permutation is missing: {some_of(names, 2)} match without it"


def _folded_norms(evidence: Evidence) -> Iterator[str]:
    for manifest, only in ((evidence.a, evidence.only_a), (evidence.b, evidence.only_b)):
        norms = {
            t.name.removesuffix("running_var")
            for t in manifest.tensors
            if t.name.endswith("running_var")
        }
        lost = [operand for operand in only if operand.key.removesuffix("weight") in norms]
        convolutions = [pair for pair in evidence.changed if len(pair.match.a.shape) > 2]
        if lost and convolutions and "onnx" in (evidence.a.format, evidence.b.format):
            yield (
                f"the graph lacks {plural(len(lost), 'batch norm')}, which exporters fold into "
                f"convolutions: that can explain at most {min(len(lost), len(convolutions)):,} of "
                f"the {len(convolutions):,} whose weights changed"
            )


def _folded_weights(evidence: Evidence) -> Iterator[str]:
    for graph, only in ((evidence.b, evidence.only_a), (evidence.a, evidence.only_b)):
        sources = {name for t in graph.tensors if t.graph for name in t.graph.folded_from}
        if names := [operand.key for operand in only if operand.key in sources]:
            yield (
                f"the exporter folded {plural(len(names), 'weight')} into other constants, which "
                f"can't be undone: {some_of(names, 2)}"
            )


def _unknown_architecture(evidence: Evidence) -> Iterator[str]:
    converted = [side for side in (evidence.a, evidence.b) if side.format == "gguf"]
    if len(converted) == 1 and any(pair.status != "same" for pair in evidence.pairs):
        architecture = converted[0].details.get("architecture", "an unnamed architecture")
        if architecture not in llama_cpp.RULES and any(
            "GGUF name" in p.match.how for p in evidence.pairs
        ):
            yield (
                f"there is no rule for all of how {architecture} is converted, "
                "so a large error may be a layout change"
            )
