"""`--write-map`: the name map that turns A into B, from the pairs that were found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptscope.compare.content.axis_orders import steps_of_parts
from ckptscope.compare.content.matcher import Ambiguity
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.compare.verdicts import Unpaired
from ckptscope.core.dtypes import Kind
from ckptscope.core.steps import Step, StepKind
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.name_lists import names_text
from ckptscope.userfiles.map_writing import can_write, map_text
from ckptscope.userfiles.renames import Link

# A map can't express these steps, so `convert` needs a flag for each.
_FLAGS = {
    StepKind.FUSE_WEIGHT_NORM: "--fold weight-norm",
    StepKind.DEQUANTIZE: "--dequantize",
    StepKind.APPLY_ADAPTER: "--adapter",
}


@dataclass(frozen=True)
class FoundMap:
    """What a comparison by content found, to be written as a name map."""

    a: Checkpoint
    b: Checkpoint
    pairs: Sequence[ComparedPair]
    unpaired: Unpaired
    ambiguous: Sequence[Ambiguity]

    def text(self, suffix: str) -> str:
        """Return the map in the syntax of a file with this suffix, with comments on the rest."""
        links = [link for _, link in self._links if link]
        links += [link for group in self.ambiguous for link in group.links if can_write(link)]
        lines = _with_copies(list(dict.fromkeys(links)))
        return map_text(lines, self._names_to_leave(), self._comments(), suffix)

    @cached_property
    def _links(self) -> list[tuple[ComparedPair, Link | None]]:
        """Each pair of one shape, with its line of the map, if a map can express it."""
        links = []
        for pair in self.pairs:
            if pair.status is not Status.SHAPE:
                link = _link_of(pair.match)
                links.append((pair, link if link and can_write(link) else None))
        return links

    @cached_property
    def _inexpressible(self) -> list[str]:
        return sorted({pair.a.name for pair, link in self._links if link is None})

    def _names_to_leave(self) -> list[str]:
        """Return the names in A that no line's wildcards may match."""
        names = list(self._inexpressible)
        names += [weight.name for weight in (*self.unpaired.a, *self.unpaired.ignored)]
        names += [pair.a.name for pair in self.pairs if pair.status is Status.SHAPE]
        # `convert` tries a graph's stored names too.
        names += [pair.a.stored.name for pair in self.pairs if pair.a.is_in_graph]
        return names

    def _comments(self) -> Iterator[str]:
        yield f"From {self.a.manifest.path} to {self.b.manifest.path}"
        if self._inexpressible and self.a.model.convention.is_converted:
            yield "For a GGUF, `ckptscope convert --names transformers` needs no map"
        if flags := self._convert_flags():
            yield f"Convert with {' '.join(flags)}"

        changed = [pair.a.name for pair in self.pairs if not pair.is_same]
        in_order = [name for group in self.ambiguous if group.links for name in group.a]
        lists = {
            "No map can express these": self._inexpressible,
            "Only in A, and left as they are": [weight.name for weight in self.unpaired.a],
            "Only in B": [weight.name for weight in self.unpaired.b],
            "Paired by name, with other values": changed,
            "Equal to each other, and paired in order": in_order,
        }
        for title, names in lists.items():
            if names:
                yield f"{title}: {names_text(names, 8)}"

    def _convert_flags(self) -> list[str]:
        steps = [step for pair in self.pairs for step in pair.a.steps]
        kinds = {step.kind for step in steps}
        flags = [flag for kind, flag in _FLAGS.items() if kind in kinds]
        epsilons = {step.epsilon for step in steps if step.epsilon is not None}
        flags += [f"--fold batch-norm --epsilon {epsilon:g}" for epsilon in sorted(epsilons)]
        if self.a.manifest.state_key:
            flags.append(f"--state-key {self.a.manifest.state_key}")
        casts = {pair.b.dtype for pair in self.pairs if pair.is_cast}
        float_casts = [dtype for dtype in casts if dtype.kind is Kind.FLOAT]
        if len(float_casts) == 1:
            flags.append(f"--dtype {float_casts[0]}")
        return flags


def _link_of(match: Match) -> Link | None:
    """Return the line that makes B's weight from A's; None if that takes more than a line."""
    a, b = match.a, match.b
    if PairedBy.CONVENTION in match.reasons and (a.baseline or b.baseline or not match.link):
        return None  # a norm was folded in, which `convert` does only under PyTorch's names
    if match.link:
        return match.link
    if a.is_named_by_map or b.is_named_by_map:  # by the steps of a map that doesn't lead to B's
        return None
    if PairedBy.GGUF_NAME in match.reasons and (a.layout_steps or b.layout_steps):
        return None
    # Recovered parameters come in torch's layout. Pairing turns any other matrix that it must.
    is_recovered = b.stored.graph and b.stored.graph.recovered
    if b.layout_steps and not is_recovered and len(b.shape) == 2:
        return Link((a.name,), (b.name,), (Step(StepKind.TRANSPOSE),))
    return Link((a.name,), (b.name,))


def _with_copies(links: Sequence[Link]) -> list[Link]:
    """Return one line for each tensor that B repeats. Of those that A repeats, map the first."""
    first_for_each: dict[tuple[str, ...], Link] = {}
    for link in links:
        first_for_each.setdefault(link.new, link)
    by_source: dict[tuple[str, ...], list[Link]] = defaultdict(list)
    for link in first_for_each.values():
        by_source[link.old].append(link)
    return [_as_one_line(copies) for copies in by_source.values()]


def _as_one_line(copies: Sequence[Link]) -> Link:
    are_one_to_one = all(len(link.old) == len(link.new) == 1 for link in copies)
    if len(copies) == 1 or not are_one_to_one:
        return copies[0]
    steps = (Step(StepKind.COPY), *steps_of_parts([link.steps for link in copies]))
    return Link(copies[0].old, tuple(link.new[0] for link in copies), steps)
