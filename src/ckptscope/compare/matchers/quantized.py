"""Finds the quantized weights that both sides store alike, and that so need no decoding."""

from collections.abc import Iterator
from operator import attrgetter

from ckptscope.compare.measuring import Measurer, TensorPair
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.onnx import clean_name
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan.equality import are_stored_alike
from ckptscope.values.store import with_parts

# In a file of weights, a graph's integers and their scales look like these schemes.
_LOOK_ALIKES_OF_A_COPY = ("FP8", "int8")


def stored_alike(a: Checkpoint, b: Checkpoint, measurer: Measurer | None) -> set[str]:
    """Return the names of those weights' codes. With a measurer, their bytes must be equal too."""
    copied = {*_copied_from_graph(a, b), *_copied_from_graph(b, a)}
    alike = _with_one_layout(a, b)
    if measurer is None:
        return copied | alike.keys()

    parts_by_name = {
        name: list(zip(_parts(in_a), _parts(in_b), strict=True))
        for name, (in_a, in_b) in alike.items()
        if _recipes(in_a) == _recipes(in_b)  # their configs may differ
    }
    all_parts = [pair for parts in parts_by_name.values() for pair in parts]
    differing = _differing(all_parts, measurer)
    return copied | {name for name, parts in parts_by_name.items() if differing.isdisjoint(parts)}


def _with_one_layout(a: Checkpoint, b: Checkpoint) -> dict[str, tuple[Quantized, Quantized]]:
    in_b = {weight.packed.name.removeprefix(b.prefix): weight for weight in b.quantized}
    alike = {}
    for weight in a.quantized:
        name = weight.packed.name.removeprefix(a.prefix)
        if name in in_b and _layout(weight, a.prefix) == _layout(in_b[name], b.prefix):
            alike[name] = (weight, in_b[name])
    return alike


def _differing(pairs: list[TensorPair], measurer: Measurer) -> set[TensorPair]:
    """Return the pairs whose bytes differ.

    What has no raw bytes, such as a graph's scalars, is compared by value later.
    """
    are_equal = measurer.have_equal_bytes(pairs)
    unequal = (pair for pair, is_equal in zip(pairs, are_equal, strict=True) if not is_equal)
    return {pair for pair in unequal if are_stored_alike(*pair)}


def _copied_from_graph(graph: Checkpoint, copy: Checkpoint) -> Iterator[str]:
    """Yield both names of the integers that `convert` copied from a graph, without its nodes."""
    is_from_graph = graph.model.convention.is_exported and not copy.model.convention.is_exported
    if not (is_from_graph and graph.quantized):
        return
    integers = {
        tensor.name
        for tensor in copy.manifest.tensors
        if tensor.dtype.bits <= 8 or not tensor.dtype.holds_reals
    }
    integers -= {
        weight.packed.name
        for weight in copy.quantized
        if weight.scheme not in _LOOK_ALIKES_OF_A_COPY
    }
    for weight in graph.quantized:
        written_name = clean_name(weight.packed.label)
        if written_name in integers:
            yield weight.packed.name
            yield written_name


def _parts(weight: Quantized) -> tuple[Tensor, ...]:
    return weight.packed, *sorted(weight.companions, key=attrgetter("name"))


def _layout(weight: Quantized, prefix: str) -> object:
    """Return what must be equal for equal bytes to mean equal values, unknown options too."""
    parts = [(part.name.removeprefix(prefix), part.dtype, part.shape) for part in _parts(weight)]
    return weight.label, weight.unread_options, parts


def _recipes(weight: Quantized) -> list[object]:
    assemblies = (part.assembly for part in with_parts([weight.decoded()]))
    return [assembly.recipe for assembly in assemblies if isinstance(assembly, Derived)]
