"""Rules on the number of layers, and on whether each is whole."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ckptscope.checks.config.parts import ModelPart, config_rule
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Result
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
_TOPICS = {"encoder": "encoder layers", "decoder": "decoder layers", None: "layers"}
_MOST_ABSENT = 1000  # layers that are named, whatever number a config states


@config_rule("layer-count", setting="num_hidden_layers", topic="layers")
def layer_count(part: ModelPart) -> Iterator[Result]:
    """The weights must have as many layers as the config says, with no gap."""
    for name, count, side in _stated_counts(part):
        if stacks := _stacks_on(side, part):
            yield _miscount(part, name, count, stacks) or part.passed(_TOPICS[side])


@config_rule("decoder-present")
def decoder_present(part: ModelPart) -> Iterator[Result]:
    """A model that generates with an encoder and a decoder must not have lost the decoder."""
    for name, count, side in _stated_counts(part):
        if side == "decoder" and not _stacks_on(side, part) and _has_lost_its_decoder(part):
            stated = part.says(name, plural(count, "decoder layer"))
            yield Failed(f"{stated}, and the weights have none")


def _stated_counts(part: ModelPart) -> Iterator[tuple[str, int, str | None]]:
    """Yield each setting that counts layers, its value, and the side that it is for."""
    if part.is_exempt("layer-count"):
        return
    for name, side in _COUNTS.items():
        if side is None and _stated_sides(part) == _SIDES:  # as in BART, where it is the encoder's
            side = "encoder"
        if count := part.settings.number(name):
            yield name, count, side


def _stated_sides(part: ModelPart) -> set[str]:
    return {side for name, side in _COUNTS.items() if side and part.settings.number(name)}


def _stacks_on(side: str | None, part: ModelPart) -> list[Stack]:
    if side:
        return [stack for stack in part.stacks if side in stack.words]
    return [stack for stack in part.stacks if stack.words.isdisjoint(_stated_sides(part))]


def _has_lost_its_decoder(part: ModelPart) -> bool:
    has_encoder = any("encoder" in stack.words for stack in part.stacks)
    has_any_of_decoder = any("decoder" in tensor.name for tensor in part.tensors)
    return part.generates and has_encoder and not has_any_of_decoder


def _miscount(part: ModelPart, name: str, count: int, stacks: list[Stack]) -> Failed | None:
    extra = part.settings.number("num_nextn_predict_layers") or 0  # these may be left out
    allowed = {count, count + extra}
    if any(len(stack.layers) in allowed and _is_gapless(stack) for stack in stacks):
        return None
    stack = max(stacks, key=lambda stack: sum(map(len, stack.layers.values())))
    depth = min(max(count, max(stack.layers)), len(stack.layers) + _MOST_ABSENT)
    stated = part.says(name, plural(count, "layer"))
    mismatch = f"{stated}, and the weights have {len(stack.layers):,}"
    if absent := set(range(depth)) - stack.layers.keys():
        return Failed(f"{mismatch}: {stack.prefix}{ranges_text(as_ranges(absent))} missing")
    return Failed(f"{mismatch} in {stack.prefix.rstrip('.')}")


def _is_gapless(stack: Stack) -> bool:
    return max(stack.layers) == len(stack.layers) - 1


@config_rule("whole-layers")
def whole_layers(part: ModelPart) -> Iterator[Result]:
    """A layer must not be just like the others but for a lost or transposed tensor or two."""
    if part.is_exempt("whole-layers") or part.settings.number("num_kv_shared_layers"):
        return
    counts = {part.settings.number(name) for name in _COUNTS}
    extra = part.settings.number("num_nextn_predict_layers") or 0
    for stack in part.stacks:
        count = len(stack.layers)
        if count <= 1 or counts.isdisjoint({count, count - extra}):
            continue
        lost = list(_lost_parts(stack, part))
        if len(lost) == 1:
            yield Failed(f"{some_of(lost)} is missing, though the other layers have it", lost)
        elif lost:
            yield Failed(f"{some_of(lost)} are missing, though the other layers have them", lost)
        if turned := _transposed(stack):
            yield Failed(f"{some_of(turned)}: transposed, as against the other layers", turned)
        yield part.passed("each layer's tensors")


def _lost_parts(stack: Stack, part: ModelPart) -> Iterator[str]:
    """Yield the names that a few layers lack, and that others just like them have."""
    kinds: dict[frozenset[str], list[int]] = defaultdict(list)  # layers' numbers, by their roles
    for number, layer in stack.layers.items():
        roles = frozenset(role for role, tensor in layer.items() if not is_recomputed(tensor))
        kinds[roles].append(number)

    for roles, numbers in kinds.items():
        for fuller, others in kinds.items():
            lost = fuller - roles
            is_rare = len(numbers) == 1 or 4 * len(numbers) <= len(others)
            is_lone = len(kinds) == 2 and len(numbers) == 1 < len(others) and _is_uniform(part)
            is_same_kind = roles < fuller and (len(lost) <= _MOST_MISSING or is_lone)
            if is_rare and is_same_kind and _are_essential(lost, part):
                for number in numbers:
                    yield from (f"{stack.prefix}{number}.{role}" for role in sorted(lost))
                break


def _are_essential(parts: Iterable[str], part: ModelPart) -> bool:
    optional = part.exceptions.get("optional")
    return all(
        _ESSENTIAL.fullmatch(role)
        and not _OPTIONAL.search(role)
        and role.rpartition(".")[0] != optional
        for role in parts
    )


def _is_uniform(part: ModelPart) -> bool:
    """Return whether no setting could single out a layer, as a list of kinds or a period may."""
    lists = (
        value
        for key, value in part.settings.values.items()
        if isinstance(value, list) and not key.endswith("_id")
    )
    has_kinds = any(len(set(map(str, value))) > 1 for value in lists)
    return not (has_kinds or any(_SINGLES_OUT.search(key) for key in part.settings.values))


def _transposed(stack: Stack) -> list[str]:
    shapes: dict[str, dict[Shape, list[str]]] = defaultdict(lambda: defaultdict(list))
    for layer in stack.layers.values():
        for role, tensor in layer.items():
            shapes[role][tensor.shape].append(tensor.name)

    transposed = []
    for names_by_shape in shapes.values():
        if len(names_by_shape) == 2:
            (rare, names), (usual, _) = sorted(names_by_shape.items(), key=lambda x: len(x[1]))
            if len(rare) == 2 and rare == usual[::-1]:
                transposed += names
    return transposed
