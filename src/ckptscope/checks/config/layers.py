"""The number of layers, and whether each is whole."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ckptscope.checks.config.subject import Judgement, Subject
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.shapes import Shape
from ckptscope.model.collapsing import as_ranges, ranges_text
from ckptscope.model.roles import is_recomputed
from ckptscope.model.stacks import Stack

# Each setting that counts layers, and the word that their stack must have, if any.
_COUNTS = {
    "encoder_layers": "encoder", "num_encoder_layers": "encoder", "decoder_layers": "decoder",
    "num_decoder_layers": "decoder", "num_hidden_layers": None,
}  # fmt: skip
# Parts that a layer can't do without. Many others, such as position biases, only some layers have.
_ESSENTIAL = re.compile(
    r"(.*\.)?(\w*proj|fc\w*|c_(attn|fc)|dense\w*|query\w*|key|value|qkv|linear\d|\w_lin|lin\d|w[\dio_]+|[qkvo]"
    r"|\w*layer_?norm\w*|LayerNorm|ln_\d|\w*norm\d?|(attn|ffn)_\w+|gate|router)\.(weight|bias)"
)
_OPTIONAL = re.compile(r"downsample|indexer|sinks|\bgate\.bias")
_MOST_MISSING = 2  # a weight and its bias; more is another kind of layer
_SINGLES_OUT = re.compile(
    r"layer_(id|ind|period|offset|freq)|nextn|pattern|interval|every|_layers?_idx|cross|shared|skip|first_"
)
_SIDES = {"encoder", "decoder"}


def layer_counts(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    settings = subject.settings
    stated = {name: count for name in _COUNTS if (count := settings.number(name))}
    stated_sides = {_COUNTS[name] for name in stated} & _SIDES
    for name, count in stated.items() if not subject.is_exempt("layers") else ():
        side = _COUNTS[name]
        if side is None and stated_sides == _SIDES:  # as in BART, where it is the encoder's
            side = "encoder"
        stacks = [
            stack
            for stack in subject.stacks
            if (side in stack.words if side else stack.words.isdisjoint(stated_sides))
        ]
        if stacks:
            yield f"{side} layers" if side else "layers", _count(subject, name, count, stacks)
        elif side == "decoder" and _has_lost_its_decoder(subject):
            yield (
                "decoder layers",
                Judgement(
                    mismatch=(
                        f"{subject.says(name, plural(count, 'decoder layer'))}, and the weights "
                        "have none"
                    )
                ),
            )


def _has_lost_its_decoder(subject: Subject) -> bool:
    has_encoder = any("encoder" in stack.words for stack in subject.stacks)
    return (
        subject.generates and has_encoder and not any("decoder" in t.name for t in subject.tensors)
    )


def _count(subject: Subject, name: str, count: int, stacks: list[Stack]) -> Judgement:
    extra = subject.settings.number("num_nextn_predict_layers") or 0  # these may be left out
    allowed = {count, count + extra}
    if any(len(stack.layers) in allowed and _is_gapless(stack) for stack in stacks):
        return Judgement(matched=True)
    stack = max(stacks, key=lambda stack: sum(map(len, stack.layers.values())))
    absent = (
        set(range(min(max(count, max(stack.layers)), len(stack.layers) + 1000)))
        - stack.layers.keys()
    )
    which = (
        f": {stack.prefix}{ranges_text(as_ranges(absent))} missing"
        if absent
        else f" in {stack.prefix.rstrip('.')}"
    )
    return Judgement(
        mismatch=(
            f"{subject.says(name, plural(count, 'layer'))}, and the weights have "
            f"{len(stack.layers):,}{which}"
        )
    )


def _is_gapless(stack: Stack) -> bool:
    return max(stack.layers) == len(stack.layers) - 1


def whole_layers(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    """A layer that is just like others but for a tensor or two has lost those."""
    if subject.is_exempt("whole layers") or subject.settings.number("num_kv_shared_layers"):
        return
    counts = {subject.settings.number(name) for name in _COUNTS}
    for stack in subject.stacks:
        count = len(stack.layers)
        if count > 1 and (
            count in counts
            or count - (subject.settings.number("num_nextn_predict_layers") or 0) in counts
        ):
            lost = list(_lost_parts(stack, subject))
            mismatch = (
                f"{some_of(lost)} {'is' if len(lost) == 1 else 'are'} missing, though the other "
                f"layers have {'it' if len(lost) == 1 else 'them'}"
            )
            yield "each layer's tensors", Judgement(not lost, mismatch if lost else None, lost)
            if turned := _transposed(stack):
                mismatch = f"{some_of(turned)}: transposed, as against the other layers"
                yield "each layer's tensors", Judgement(mismatch=mismatch, tensors=turned)


def _lost_parts(stack: Stack, subject: Subject) -> Iterator[str]:
    kinds: dict[frozenset[str], list[int]] = defaultdict(list)
    for number, layer in stack.layers.items():
        kinds[
            frozenset(part for part, tensor in layer.items() if not is_recomputed(tensor))
        ].append(number)
    for parts, numbers in kinds.items():
        for fuller, others in kinds.items():
            is_rare = len(numbers) == 1 or 4 * len(numbers) <= len(others)
            is_lone = len(kinds) == 2 and len(numbers) == 1 < len(others) and _is_uniform(subject)
            is_few = len(fuller - parts) <= _MOST_MISSING
            if (
                is_rare
                and parts < fuller
                and (is_few or is_lone)
                and _are_essential(fuller - parts, subject)
            ):
                yield from (
                    f"{stack.prefix}{number}.{part}"
                    for number in numbers
                    for part in sorted(fuller - parts)
                )
                break


def _are_essential(parts: Iterable[str], subject: Subject) -> bool:
    optional = subject.exceptions.get("optional")
    return all(
        _ESSENTIAL.fullmatch(part)
        and not _OPTIONAL.search(part)
        and part.rpartition(".")[0] != optional
        for part in parts
    )


def _is_uniform(subject: Subject) -> bool:
    """Whether no setting could single out a layer, as a list of kinds or a period may."""
    lists = (
        value
        for key, value in subject.settings.values.items()
        if isinstance(value, list) and not key.endswith("_id")
    )
    has_kinds = any(len(set(map(str, value))) > 1 for value in lists)
    return not (has_kinds or any(_SINGLES_OUT.search(key) for key in subject.settings.values))


def _transposed(stack: Stack) -> list[str]:
    shapes: dict[str, dict[Shape, list[str]]] = defaultdict(lambda: defaultdict(list))
    for layer in stack.layers.values():
        for part, tensor in layer.items():
            shapes[part][tensor.shape].append(tensor.name)
    pairs = (
        sorted(found.items(), key=lambda item: len(item[1]))
        for found in shapes.values()
        if len(found) == 2
    )
    return [
        name
        for (rare, names), (usual, _) in pairs
        if len(rare) == 2 and rare == usual[::-1]
        for name in names
    ]
