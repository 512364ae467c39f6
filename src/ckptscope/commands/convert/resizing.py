"""Makes a config follow weights that have a new depth or vocabulary, and proves that they fit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import islice, product
from typing import Any, NamedTuple

from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.configs import Config
from ckptscope.architectures.fitting import Fit
from ckptscope.architectures.lookup import library_of
from ckptscope.architectures.opinions import opinion_on
from ckptscope.core.documents import Json
from ckptscope.core.formatting import shape_text
from ckptscope.core.recipes import Padded, Rearranged
from ckptscope.core.shapes import Shape, narrowing
from ckptscope.core.tensors import Derived, Role, Tensor
from ckptscope.model.classes import class_config
from ckptscope.model.model import Model
from ckptscope.model.names import layer_of, without_wrappers
from ckptscope.model.weights import Weight

_DEPTH = re.compile(r"(\w+_)?(layers?|depth|blocks)")
_TOKEN_IDS = re.compile(r"\w*(token_ids?|token_index|suppress_tokens)")
# Lists of the numbers of some layers, and lists with an item for each layer.
_LAYER_NUMBERS = re.compile(
    r"mlp_only_layers|cross_attention_layers|moe_layers|\w+_layer_(ids|indices)|full_attn_idxs"
)
_FOR_EACH_LAYER = re.compile(r"\w*layer\w*|\w+_pattern|intermediate_size|num_\w+_heads")
_NEVER_OF_LAYERS = ("architectures", "time_step_limit", "image_size", "patch_size")
# These name layers in ways that are not followed.
_BOUND_TO_DEPTH = ("per_layer_config", "attention_types", "out_indices", "num_kv_shared_layers")
_MOST_TRIALS = 16


class MisfitError(Exception):
    """A config can't be made to describe some weights. The message says why, as a clause."""


class Fitted(NamedTuple):
    """A config that describes the output.

    Attributes:
        config: Its settings.
        fewer_tokens: The size of the vocabulary, if that was cut.
        has_new_layers: Whether any layer was dropped, repeated or moved.
    """

    config: Json
    fewer_tokens: int | None = None
    has_new_layers: bool = False


class _Stack(NamedTuple):
    """A stack of layers that changed: how many it had, and the old number of each new layer."""

    name: str
    old_depth: int
    origins: list[int]


class _Part(NamedTuple):
    """A config or one of its parts: the keys that lead to it, and its class's view of it."""

    path: tuple[str, ...]
    known: Config

    def within(self, config: Json) -> Json:
        for key in self.path:
            config = config[key]
        return config

    def set(self, config: Json, key: str, value: object) -> None:
        """State a setting, under each name that the file has for it."""
        table = self.within(config)
        aliases = [alias for alias, own in self.known.aliases.items() if own == key]
        table.update({name: value for name in (key, *aliases) if name == key or name in table})


def keeps_names(model: Model, weights: Sequence[Weight]) -> bool:
    """Return whether the weights still have a model's own names, but for their numbers."""
    own = _families(_bare_shapes(model))
    return own.issuperset(_families(weight.name for weight in weights))


def fitted_config(stated: Mapping[str, Any], model: Model, weights: Sequence[Weight]) -> Fitted:
    """Return a config with the depth and the vocabulary that some weights have.

    Args:
        stated: The config to start from.
        model: The source that it comes from.
        weights: The output's.

    Raises:
        MisfitError: Its loader would not take the weights, or that is not known.
    """
    before = _bare_shapes(model)
    after = {weight.name: weight.shape for weight in weights}
    stacks = list(_changed_stacks(before, weights))
    if not stacks and after == before:
        return Fitted(dict(stated))
    if any(weight.role is Role.QUANTIZATION for weight in weights):
        raise MisfitError("they are quantized, and a config's quantization is not followed")
    known = class_config(stated)
    if known is None:
        raise MisfitError("what its class needs is not known")

    parts = list(_parts(known, stated))
    config = deepcopy(dict(stated))
    fewer_tokens = _follow_vocabulary(config, parts, model, weights)
    faults_before = _fit(model.config, before)
    causes = []
    choices = product(*(_depth_settings(stack, parts) for stack in stacks))
    for choice in islice(choices, _MOST_TRIALS):  # several settings may have the old depth
        trial = deepcopy(config)
        try:
            for stack, (part, key) in zip(stacks, choice, strict=True):
                _follow_depth(trial, part, key, stack)
            _refuse_new_faults(_fit(trial, after), faults_before)
        except MisfitError as error:
            causes.append(str(error))
        else:
            return Fitted(trial, fewer_tokens, bool(stacks))
    raise MisfitError(causes[0])


def refuse_faults(config: Mapping[str, Any], shapes: Shapes) -> None:
    """Raise MisfitError unless a config's loader takes just these tensors."""
    _refuse_new_faults(_fit(config, shapes), Fit([], [], [], [], set()))


def without_lost_tokens(settings: Mapping[str, Any], tokens: int) -> Json:
    """Return the settings that name ids beyond a vocabulary, without those ids."""
    changes: Json = {}
    for key, value in settings.items():
        if not _TOKEN_IDS.fullmatch(key):
            continue
        ids = value if isinstance(value, list) else [value]
        kept = [item for item in ids if not isinstance(item, int) or item < tokens]
        if kept != ids:
            changes[key] = kept or None
    return changes


def _bare_shapes(model: Model) -> dict[str, Shape | None]:
    return {without_wrappers(name): shape for name, shape in model.weight_shapes.items()}


def _families(names: Iterable[str]) -> set[str]:
    return {re.sub(r"\d+", "", name) for name in names}


def _parts(known: Config, stated: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[_Part]:
    yield _Part(path, known)
    for key, value in known.values.items():
        if isinstance(value, Config) and isinstance(stated.get(key), dict):
            yield from _parts(value, stated[key], (*path, key))


def _changed_stacks(before: Iterable[str], weights: Sequence[Weight]) -> Iterator[_Stack]:
    old_numbers: dict[str, set[int]] = defaultdict(set)
    for layer in filter(None, map(layer_of, before)):
        old_numbers[layer.stack].add(layer.number)
    depths = {stack: max(numbers) + 1 for stack, numbers in old_numbers.items()}

    origins: dict[str, dict[int, int]] = defaultdict(dict)
    for weight in weights:
        new, old = layer_of(weight.name), layer_of(without_wrappers(weight.stored.name))
        if new is None or old is None or new.stack not in depths:
            continue
        if origins[new.stack].setdefault(new.number, old.number) != old.number:
            raise MisfitError(f"{new.name} is made of several layers")

    for stack, by_number in origins.items():
        # A Sequential numbers its activations too, so a gap in it need be no change.
        if by_number == {number: number for number in old_numbers[stack]}:
            continue
        numbers = range(len(by_number))
        if gaps := [number for number in numbers if number not in by_number]:
            raise MisfitError(f"there is no {stack}{gaps[0]}; a map can number the layers anew")
        if max(by_number.values()) >= depths[stack]:
            raise MisfitError(f"it has only {depths[stack]} layers in {stack.rstrip('.')}")
        yield _Stack(stack.rstrip("."), depths[stack], [by_number[number] for number in numbers])


def _depth_settings(stack: _Stack, parts: Sequence[_Part]) -> list[tuple[_Part, str]]:
    """Return each setting that may be the depth of a stack."""
    found = [
        (part, key)
        for part in parts
        for key, value in part.known.values.items()
        if type(value) is int and value == stack.old_depth and _DEPTH.fullmatch(key)
        if key not in part.known.aliases
    ]
    if not found:
        raise MisfitError(f"no setting gives the number of {stack.name}")
    return found


def _follow_depth(config: Json, part: _Part, depth_key: str, stack: _Stack) -> None:
    """Give a config a stack's new depth, and each layer the settings that it had before."""
    stated = part.within(config)
    # What the class works out from the depth must be stated now, or it would follow the new one.
    for key, value in part.known.values.items():
        if key in _BOUND_TO_DEPTH and value:
            raise MisfitError(f"its {key} can't be made to follow the layers")
        if _is_other_depth(key, value, stack) and stated.get(key) is None:
            part.set(config, key, value)
        elif isinstance(value, list | tuple):
            followed = _followed_list(key, list(value), stack)
            if followed != list(value):
                part.set(config, key, followed)
    part.set(config, depth_key, len(stack.origins))


def _is_other_depth(key: str, value: object, stack: _Stack) -> bool:
    return value == stack.old_depth and _DEPTH.fullmatch(key) is not None


def _followed_list(key: str, items: list[Any], stack: _Stack) -> list[Any]:
    if _LAYER_NUMBERS.fullmatch(key):
        return [new for new, old in enumerate(stack.origins) if old in items]
    if key in _NEVER_OF_LAYERS or _TOKEN_IDS.fullmatch(key):
        return items
    has_one_for_each = len(items) == stack.old_depth
    is_named_for_layers = _FOR_EACH_LAYER.fullmatch(key) is not None
    if has_one_for_each and is_named_for_layers:
        return [items[old] for old in stack.origins]
    if items and (has_one_for_each or is_named_for_layers):
        raise MisfitError(f"whether its {key} goes with the layers is not known")
    return items


def _follow_vocabulary(
    config: Json, parts: Sequence[_Part], model: Model, weights: Sequence[Weight]
) -> int | None:
    """Give a config the embedding's number of rows. Return that, if there are fewer now."""
    old = model.embedding
    new = next((item for item in weights if old and item.name == without_wrappers(old.name)), None)
    if old is None or new is None or not new.shape or new.shape[0] == old.shape[0]:
        return None
    rows = new.shape[0]
    if not _keeps_first_rows(new.values, old.shape[0]):
        raise MisfitError(f"the rows of {new.name} no longer have the ids of its tokenizer")
    for part in parts:
        if part.known.values.get("vocab_size") == old.shape[0]:
            part.set(config, "vocab_size", rows)
            part.within(config).update(without_lost_tokens(part.known.values, rows))
    if rows > old.shape[0]:
        return None
    config.update(without_lost_tokens(config, rows))
    return rows


def _keeps_first_rows(values: Tensor, old_rows: int) -> bool:
    """Return whether a table was only cut or padded at its end, since it had that many rows."""
    if values.shape[0] == old_rows:
        return True
    match values.assembly:
        case Derived(Padded(), (table,)):
            return _keeps_first_rows(table, old_rows)
        case Derived(Rearranged(taken), (table,)):
            is_start = taken == narrowing(table.shape, 0, 0, values.shape[0])
            return is_start and _keeps_first_rows(table, old_rows)
        case Derived():
            return False
    return True  # another source has it so


def _fit(config: Mapping[str, Any], shapes: Shapes) -> Fit:
    library = library_of(config)
    assert library, "its class is known"
    opinion = opinion_on(library, config, shapes, without_head=False)
    if opinion.fit is None or opinion.doubt:
        raise MisfitError(opinion.refusal or opinion.doubt)
    return opinion.fit


def _refuse_new_faults(fit: Fit, before: Fit) -> None:
    """Raise MisfitError for anything that the loader finds, and did not find in the source."""
    for name, found, needed in fit.misshapen:
        wanted = "no such tensor" if needed is None else shape_text(needed)
        raise MisfitError(f"{name} is {shape_text(found)}, and the model would need {wanted}")
    for name in fit.missing:
        if name not in before.missing:
            raise MisfitError(f"{name} would be missing")
    for name in fit.unused:
        if _families([name]).isdisjoint(_families(before.unused)):
            raise MisfitError(f"the model would have no use for {name}")
