"""`--write-map`: the name map that turns A into B, from the pairs that were found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptscope.commands.diff.comparison import Comparison
from ckptscope.compare.content.axis_orders import for_parts
from ckptscope.compare.matches import Match
from ckptscope.compare.pairs import Status
from ckptscope.compare.transforms import BatchNormFolded, Naming
from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import some_of
from ckptscope.core.steps import Step, StepKind
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import declared
from ckptscope.model.collapsing import collapsed_names
from ckptscope.userfiles.map_writing import can_write, map_text
from ckptscope.userfiles.renames import Link

# A map can't say these, and `convert` needs a flag for them.
_FLAGS = {
    Naming.WEIGHT_NORM: "--fold weight-norm",
    Naming.DEQUANTIZE: "--dequantize",
    Naming.ADAPTER: "--adapter",
}


def found_map(comparison: Comparison, suffix: str) -> str:
    pairs = [pair for pair in comparison.pairs if pair.status is not Status.SHAPE]
    links = [
        *(_link(pair.match) for pair in pairs),
        *(link for group in comparison.ambiguous for link in group.links),
    ]
    beyond = {
        pair.match.a.key
        for pair, link in zip(pairs, links, strict=False)
        if link is None or not can_write(link)
    }
    written = _with_copies([link for link in dict.fromkeys(links) if link and can_write(link)])
    others = [
        *beyond,
        *(operand.key for operand in (*comparison.unpaired.a, *comparison.unpaired.ignored)),
    ]
    others += [pair.match.a.key for pair in comparison.pairs if pair.status is Status.SHAPE]
    # `convert` tries a graph's stored names too.
    others += [pair.a for pair in comparison.pairs if pair.match.a.tensor.graph]
    return map_text(written, others, _comments(comparison, sorted(beyond)), suffix)


def _link(match: Match) -> Link | None:
    a, b, how = match
    if a.link or b.link or (Naming.GGUF_NAME in how and (a.steps or b.steps)):
        return a.link
    # Recovered parameters come in torch's layout. Pairing turns any other matrix that it must.
    is_recovered = b.tensor.graph and b.tensor.graph.recovered
    is_turned = b.steps and not is_recovered and len(b.shape) == 2
    return Link((a.key,), (b.key,), (Step(StepKind.TRANSPOSE),) if is_turned else ())


def _with_copies(links: Sequence[Link]) -> list[Link]:
    """One line for a tensor that B repeats. Of those that only A repeats, the first is mapped."""
    by_old: dict[tuple[str, ...], list[Link]] = defaultdict(list)
    for link in {link.new: link for link in reversed(links)}.values():
        by_old[link.old].insert(0, link)
    return list(map(_as_one, by_old.values()))


def _as_one(links: Sequence[Link]) -> Link:
    if len(links) == 1 or any(len(link.old + link.new) > 2 for link in links):
        return links[0]
    steps = (Step(StepKind.COPY), *for_parts([link.steps for link in links]))
    return Link(links[0].old, tuple(link.new[0] for link in links), steps)


def _comments(comparison: Comparison, beyond: Sequence[str]) -> Iterator[str]:
    yield f"From {comparison.a.path} to {comparison.b.path}"
    flags = [
        flag
        for how, flag in _FLAGS.items()
        if any(how in pair.match.a.how for pair in comparison.pairs)
    ]
    transforms = {how for pair in comparison.pairs for how in pair.match.a.how}
    flags += [
        f"--fold batch-norm --epsilon {how.epsilon:g}"
        for how in transforms
        if isinstance(how, BatchNormFolded)
    ]
    flags += [f"--state-key {key}" for key in [comparison.a.state_key] if key]
    if beyond and declared(comparison.a.format).convention is ConventionName.LLAMA_CPP:
        yield "For a GGUF, `ckptscope convert --names transformers` needs no map"
    casts = {
        pair.match.b.dtype
        for pair in comparison.pairs
        if pair.cast and pair.match.b.dtype.kind is Kind.FLOAT
    }
    if flags := flags + [f"--dtype {dtype}" for dtype in casts if len(casts) == 1]:
        yield f"Convert with {' '.join(flags)}"
    remarks = {
        "No map can express these": beyond,
        "Only in A, and left as they are": [operand.key for operand in comparison.unpaired.a],
        "Only in B": [operand.key for operand in comparison.unpaired.b],
        "Paired by name, with other values": [
            pair.match.a.key for pair in comparison.pairs if pair.status is not Status.SAME
        ],
        "Equal to each other, and paired in order": [
            name for group in comparison.ambiguous if group.links for name in group.a
        ],
    }
    yield from (
        f"{what}: {some_of(collapsed_names(names), 8)}" for what, names in remarks.items() if names
    )
