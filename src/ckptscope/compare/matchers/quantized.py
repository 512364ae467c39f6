"""Quantized weights that both sides store alike, and that need no decoding."""

from collections.abc import Iterator
from operator import attrgetter

from ckptscope.compare.measuring import Measurer
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.formats.declaration import ConventionName
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.onnx import clean_name
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan.equality import are_stored_alike
from ckptscope.values.store import with_parts


def stored_alike(a: Checkpoint, b: Checkpoint, measurer: Measurer | None) -> set[str]:
    """Their packed tensors' names. With a measurer, their bytes must be equal too."""
    theirs = {weight.packed.name.removeprefix(b.prefix): weight for weight in b.quantized}
    settled = {*_copied_from_graph(a, b), *_copied_from_graph(b, a)}
    pending: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for mine in a.quantized:
        name = mine.packed.name.removeprefix(a.prefix)
        other = theirs.get(name)
        if other is None or _layout(mine, a.prefix) != _layout(other, b.prefix):
            continue
        if measurer is None:
            settled.add(name)
        elif _recipes(mine.decoded()) == _recipes(other.decoded()):  # configs may differ
            pending[name] = list(zip(_parts(mine), _parts(other), strict=True))
    pairs = [pair for parts in pending.values() for pair in parts]
    equal = dict(zip(pairs, measurer.have_equal_bytes(pairs), strict=True)) if measurer else {}
    # What has no raw bytes, such as a graph's scalars, is compared by value later.
    differs = {pair for pair, is_equal in equal.items() if not is_equal and are_stored_alike(*pair)}
    return settled | {name for name, parts in pending.items() if differs.isdisjoint(parts)}


def _copied_from_graph(graph: Checkpoint, other: Checkpoint) -> Iterator[str]:
    """`convert` copies a graph's integers and scales, which only the graph joined."""
    if (
        graph.format.convention is ConventionName.ONNX
        and other.format.convention is not ConventionName.ONNX
        and graph.quantized
    ):
        integers = {
            t.name for t in other.manifest.tensors if t.dtype.bits <= 8 or not t.dtype.holds_reals
        }
        integers -= {
            weight.packed.name for weight in other.quantized if weight.scheme not in ("FP8", "int8")
        }
        for packed in (weight.packed for weight in graph.quantized):
            if clean_name(packed.label) in integers:
                yield from (packed.name, clean_name(packed.label))


def _parts(weight: Quantized) -> tuple[Tensor, ...]:
    return weight.packed, *sorted(weight.companions, key=attrgetter("name"))


def _layout(weight: Quantized, prefix: str) -> object:
    """Equal bytes prove nothing under options that differ, and that we can't read."""
    parts = [(part.name.removeprefix(prefix), part.dtype, part.shape) for part in _parts(weight)]
    return weight.label, weight.unread_options, parts


def _recipes(decoded: Tensor) -> list[object]:
    return [
        part.assembly.recipe for part in with_parts([decoded]) if isinstance(part.assembly, Derived)
    ]
