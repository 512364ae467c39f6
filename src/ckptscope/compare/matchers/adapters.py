"""Pairs two adapters that were saved in different conventions."""

from collections.abc import Callable, Mapping

from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.pairs import judged
from ckptscope.compare.transforms import Naming
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.formats.declaration import ConventionName
from ckptscope.model.adapters.adapter import Update
from ckptscope.model.adapters.placing import flat_name
from ckptscope.model.conventions.gguf_converter import interleaving, is_interleaved, name_map
from ckptscope.model.settings.gguf import ARCHITECTURE


def pair_adapters(pairing: Pairing, measurer: Measurer | None) -> None:
    a, b = pairing.a.model.adapter, pairing.b.model.adapter
    if not (a and b) or a.convention is b.convention:
        return
    gguf = next(
        (
            side
            for side in (pairing.a, pairing.b)
            if side.format.convention is ConventionName.LLAMA_CPP
        ),
        None,
    )
    key_of: Callable[[str], object] = flat_name
    if gguf:
        rename = name_map(str(gguf.manifest.metadata.get(ARCHITECTURE)), gguf.keys())
        key_of = lambda name: rename(name) or name  # noqa: E731
    theirs = {key_of(f"{update.module}.weight"): update for update in b.updates}
    head_sizes: dict[Shape, Step | None] = {}
    for mine in a.updates:
        if (other := theirs.get(key := key_of(f"{mine.module}.weight"))) and (
            halves := _halves(pairing, mine, other)
        ):
            down, up = halves
            if gguf and measurer and is_interleaved(str(key), gguf.manifest.metadata):
                up = _interleaved(up, gguf is pairing.b, head_sizes, measurer)
            pairing.take([down, up])
            if mine.scale == other.scale:  # kohya stores its alphas, and the others state theirs
                for left, half in ((pairing.left_a, mine.down), (pairing.left_b, other.down)):
                    left.pop(f"{half.name.partition('.lora')[0]}.alpha", None)


def _halves(pairing: Pairing, mine: Update, other: Update) -> list[Match]:
    def operand(left: Mapping[str, Operand], half: Tensor) -> Operand:
        return (
            left[half.name].becoming(half, StepKind.TRANSPOSE) if half.assembly else left[half.name]
        )

    pairs = ((mine.down, other.down), (mine.up, other.up))
    if not all(x.name in pairing.left_a and y.name in pairing.left_b for x, y in pairs):
        return []
    return [
        Match(operand(pairing.left_a, x), operand(pairing.left_b, y), (Naming.ADAPTER_NAME,))
        for x, y in pairs
    ]


def _interleaved(
    match: Match, b_is_gguf: bool, known: dict[Shape, Step | None], measurer: Measurer
) -> Match:
    """A GGUF adapter doesn't state its heads, so one matrix of each shape tries every count."""

    def permuted(step: Step | None) -> Match:
        steps = (step,) if step else ()
        return (
            match._replace(a=match.a.then(*steps))
            if b_is_gguf
            else match._replace(b=match.b.then(*steps))
        )

    shape = match.a.shape
    if shape not in known:
        steps = list(
            filter(None, (interleaving(shape, heads) for heads in range(1, shape[0] // 4 + 1)))
        )
        errors = [pair.badness for pair in judged(list(map(permuted, steps)), measurer)]
        if len(set(errors)) <= 1 < len(errors):  # zeros, which say nothing
            return match
        known[shape] = steps[errors.index(min(errors))] if steps else None
    return permuted(known[shape])
