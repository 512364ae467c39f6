"""Finds the settings whose values differ between two models, or that one of them has lost."""

from collections.abc import Iterator
from math import isclose, isnan
from typing import NamedTuple

from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.settings.model_config import (
    CONFIG,
    PROCESSOR,
    ROPE_DEFAULTS,
    ROPE_TENSOR,
    TOKENIZER,
    ModelConfig,
    Values,
    generation_keys,
)
from ckptscope.model.generation import GENERATION_CONFIG
from ckptscope.model.settings import embedders
from ckptscope.model.tokenizer import classes
from ckptscope.model.tokenizer.from_files import OPTIONS, FolderTokenizer
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer

_WORTH_MENTION = ("rope_theta", "eos_token_id")
_ROPE_TYPES_IN_METADATA = ("default", "linear", "yarn")
_ROPE_TYPES_IN_TENSOR = ("llama3", "longrope")
# The converter leaves out others where llama.cpp has no use for them.
_NEVER_LEFT_OUT = ("rope_factor", "pooling")
_FOR_EACH_TOKEN = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_FLOAT32_PRECISION = 2e-7
_LARGEST_COMPARED = 1e300  # a larger integer may overflow a float


class ValuesComparison(NamedTuple):
    """The settings that differ, how many both sides have, and weighty ones that one side lacks."""

    differences: list[SettingDifference]
    compared: int
    one_sided: list[str]


def compare_values(first: ModelConfig, second: ModelConfig) -> ValuesComparison:
    """Compare the settings of two models, whether stated or by their class's default.

    One that only one of them has differs too, if both have the file that it belongs in.
    """
    across_formats = first.is_gguf != second.is_gguf
    by_file_a, by_file_b = first.flattened(across_formats), second.flattened(across_formats)
    if not (first.generation or second.generation) or GENERATION_CONFIG in (
        *first.unread,
        *second.unread,
    ):
        del by_file_a[GENERATION_CONFIG], by_file_b[GENERATION_CONFIG]
    elif not second.generation:  # its loss is told once, as that of a file
        del by_file_b[GENERATION_CONFIG]
    a, b = _joined(by_file_a), _joined(by_file_b)
    _make_comparable(first, second, a, b)

    stated = dict.fromkeys(
        [*first.stated_names(across_formats), *second.stated_names(across_formats)]
    )
    shared = [name for name in {**stated, **a} if name in a and name in b]
    differing = [name for name in shared if not _is_same(name, a[name], b[name])]
    # A default that both leave unsaid is not worth counting.
    compared = len(set(shared).intersection([*stated, *differing]))

    lone = [name for name in stated if (name in a) != (name in b) and (a | b)[name] is not None]
    if across_formats:
        counted = [
            name for name in lone if name in a and _is_lost_in_conversion(name, first, second)
        ]
    else:
        counted = [
            name for name in lone if _counts_alone(name, first, second, by_file_a, by_file_b)
        ]
    differences = [
        SettingDifference(name, a.get(name), b.get(name)) for name in differing + counted
    ]
    if not any(own.name.endswith("eos_token_id") for own in differences):
        differences += _lost_stop_tokens(first, second)
    differences += _other_class(first, second)
    one_sided = [
        name for name in _WORTH_MENTION if (name in a) != (name in b) and name not in counted
    ]
    return ValuesComparison(differences, compared, one_sided)


def _joined(by_file: dict[str, Values]) -> Values:
    return {name: value for values in by_file.values() for name, value in values.items()}


def _make_comparable(first: ModelConfig, second: ModelConfig, a: Values, b: Values) -> None:
    """Remove from both sides' settings what differs by design."""
    if first.is_gguf and second.is_gguf:
        _cut_to_shared_tokens(a, b)
    elif second.is_gguf:
        _allow_for_converter(a, b, has_rope_tensor=ROPE_TENSOR in second.settings.values)
    elif first.is_gguf:
        _allow_for_converter(b, a, has_rope_tensor=ROPE_TENSOR in first.settings.values)
    elif all(embedders.MODULES_FILE in side.files for side in (first, second)):
        for values in (a, b):  # sentence-transformers takes the base model, whichever is named
            values.pop("architectures", None)


def _cut_to_shared_tokens(a: Values, b: Values) -> None:
    for name in _FOR_EACH_TOKEN:
        if isinstance(a.get(name), list) and isinstance(b.get(name), list):
            shared = min(len(a[name]), len(b[name]))
            a[name], b[name] = a[name][:shared], b[name][:shared]


def _allow_for_converter(original: Values, converted: Values, has_rope_tensor: bool) -> None:
    rope_type = original.get("rope_type")
    has_lost_tensor = rope_type in _ROPE_TYPES_IN_TENSOR and not has_rope_tensor
    if rope_type not in _ROPE_TYPES_IN_METADATA and not has_lost_tensor:
        original.pop("rope_type", None)
    if rope_type not in _ROPE_TYPES_IN_METADATA or converted["rope_type"] != rope_type:
        original.pop("rope_factor", None)
    if "rope_theta" not in original and converted["rope_theta"] == ROPE_DEFAULTS["rope_theta"]:
        del converted["rope_theta"]
    for name, value in original.items():
        if isinstance(value, list) and name in converted and converted[name] in value:
            original[name] = converted[name]  # it keeps one of several end tokens


def _is_lost_in_conversion(name: str, first: ModelConfig, second: ModelConfig) -> bool:
    if name == "eos_token_id":  # the converter takes it from the tokenizer
        return second.is_gguf and all(TOKENIZER in side.files for side in (first, second))
    return second.is_gguf and name in _NEVER_LEFT_OUT


def _counts_alone(
    name: str,
    first: ModelConfig,
    second: ModelConfig,
    by_file_a: dict[str, Values],
    by_file_b: dict[str, Values],
) -> bool:
    """Return whether a setting that only one side has was lost or gained."""
    file = next(file for side in (by_file_a, by_file_b) for file in side if name in side[file])
    if not (by_file_a.get(file) and by_file_b.get(file)):
        return False
    key, is_lost = name.rpartition(".")[2], name in by_file_a[file]
    if file == CONFIG:  # a save moves the settings of `generate`, and may leave out the inverse map
        return first.is_adapter == second.is_adapter and key not in (*generation_keys(), "label2id")
    if file == PROCESSOR:  # a save writes out the defaults, which are not known here
        return is_lost
    if file != TOKENIZER:
        return True
    # A save writes out its class's defaults, and leaves out the options that the class ignores.
    is_saved = _was_saved_by_transformers_5(second)
    if key in OPTIONS:
        return is_lost and not is_saved
    return is_lost or not is_saved or _was_saved_by_transformers_5(first)


def _was_saved_by_transformers_5(model: ModelConfig) -> bool:
    tokenizers = (own for own in model.tokenizers.values() if isinstance(own, FolderTokenizer))
    return any(own.was_saved_by_transformers_5 for own in tokenizers)


def _lost_stop_tokens(first: ModelConfig, second: ModelConfig) -> Iterator[SettingDifference]:
    """Yield the stop tokens of a generation config, if llama.cpp doesn't stop at them all."""
    stated = first.generation.get("eos_token_id")
    converted = second.tokenizer
    if isinstance(converted, GgufTokenizer) and stated is not None:
        stops = sorted(converted.stop_ids)
        if any(
            number not in stops for number in (stated if isinstance(stated, list) else [stated])
        ):
            yield SettingDifference("generation_config.eos_token_id", stated, stops)


def _other_class(first: ModelConfig, second: ModelConfig) -> Iterator[SettingDifference]:
    """Yield the tokenizer's class, if the second names one that its own file doesn't come from."""
    a, b = first.tokenizer, second.tokenizer
    if not (isinstance(a, FolderTokenizer) and isinstance(b, FolderTokenizer)):
        return
    if b.class_name in (a.class_name, "", *classes.GENERIC) or b.is_as_its_class_builds:
        return
    # A save names the class that the model's type implied.
    if a.class_name or not b.was_saved_by_transformers_5:
        yield SettingDifference("tokenizer_class", a.class_name or None, b.class_name)


def _is_same(name: str, a: object, b: object) -> bool:
    """Return whether two values are equal. A GGUF keeps its numbers as float32."""
    if a == b:
        return True
    if name.endswith("eos_token_id") and isinstance(a, list) and isinstance(b, list):
        return set(map(repr, a)) == set(map(repr, b))
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return False
    are_integers = isinstance(a, int) and isinstance(b, int)
    if are_integers or max(abs(a), abs(b)) > _LARGEST_COMPARED:
        return False
    return isclose(a, b, rel_tol=_FLOAT32_PRECISION) or (isnan(a) and isnan(b))
