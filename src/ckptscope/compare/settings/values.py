"""Finds the settings whose values differ between two models, or that only one of them has."""

from collections.abc import Iterator
from math import isclose, isnan
from typing import NamedTuple

from ckptscope.compare.settings import conversion
from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.settings.model_config import ModelConfig, Values
from ckptscope.compare.settings.one_sided import OneSided, Sides
from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.model.settings import embedders
from ckptscope.model.tokenizer import classes
from ckptscope.model.tokenizer.from_files import FolderTokenizer

_WORTH_MENTION = ("rope_theta", "eos_token_id")
_NO_DEFAULT = "one leaves it to a default, which is not known"
_FLOAT32_PRECISION = 2e-7
_LARGEST_COMPARED = 1e300  # a larger integer may overflow a float


class ValuesComparison(NamedTuple):
    """The settings that differ, how many both sides have, and those that can't be compared."""

    differences: list[SettingDifference]
    compared: int
    one_sided: list[str]
    maybe_defaults: list[str]


def compare_values(first: ModelConfig, second: ModelConfig) -> ValuesComparison:
    """Compare the settings of two models, whether stated or by their class's default."""
    across_formats = first.is_gguf != second.is_gguf
    sides = Sides(first, second, first.flattened(across_formats), second.flattened(across_formats))
    is_unread = any(GENERATION_CONFIG in side.unread for side in (first, second))
    if is_unread or GENERATION_CONFIG not in second.files:
        # Then the configs have those settings, or the file's loss is reported once.
        del sides.by_file_a[GENERATION_CONFIG], sides.by_file_b[GENERATION_CONFIG]
    a, b = _joined(sides.by_file_a), _joined(sides.by_file_b)
    conversion.make_comparable(first, second, a, b)
    if all(embedders.MODULES_FILE in side.files for side in (first, second)):
        for values in (a, b):  # sentence-transformers takes the base model, whichever is named
            values.pop("architectures", None)

    stated = [*first.stated_names(across_formats), *second.stated_names(across_formats)]
    shared = [name for name in dict.fromkeys([*stated, *a]) if name in a and name in b]
    differing = [name for name in shared if not _is_same(name, a[name], b[name])]
    # A default that both leave unsaid is not worth counting.
    compared = len(set(shared).intersection([*stated, *differing]))

    one_sided, maybe_defaults, doubtful = [], [], []
    for name in dict.fromkeys(stated):
        is_shared = name in a and name in b
        if is_shared or a.get(name, b.get(name)) is None:
            continue
        outcome = sides.judge(name, is_lost=name in a)
        if outcome is OneSided.DIFFERS:
            differing.append(name)
        elif outcome is OneSided.DOUBTFUL:
            doubtful.append(SettingDifference(name, None, b[name], why_unproved=_NO_DEFAULT))
        elif outcome is OneSided.NOT_KNOWN or name in _WORTH_MENTION:
            one_sided.append(name)
        if outcome is OneSided.NOT_KNOWN:
            maybe_defaults.append(name)

    differences = [SettingDifference(name, a.get(name), b.get(name)) for name in differing]
    if not any(name.endswith("eos_token_id") for name in differing):
        differences += conversion.other_stop_tokens(first, second)
    differences += [*doubtful, *_other_class(first, second)]
    return ValuesComparison(differences, compared, one_sided, maybe_defaults)


def _joined(by_file: dict[str, Values]) -> Values:
    return {name: value for values in by_file.values() for name, value in values.items()}


def _other_class(first: ModelConfig, second: ModelConfig) -> Iterator[SettingDifference]:
    """Yield the tokenizer's class, if the second names one that its own file doesn't come from."""
    a, b = first.tokenizer, second.tokenizer
    if not (isinstance(a, FolderTokenizer) and isinstance(b, FolderTokenizer)):
        return
    old, new = a.config.class_name, b.config.class_name
    if new in (old, "", *classes.GENERIC) or b.is_as_its_class_builds:
        return
    # A save names the class that the model's type implied.
    if old or not b.config.was_saved_by_transformers_5:
        yield SettingDifference("tokenizer_class", old or None, new)


def _is_same(name: str, a: object, b: object) -> bool:
    """Return whether two values of a setting mean the same."""
    if a == b:
        return True
    if name.endswith("eos_token_id") and isinstance(a, list) and isinstance(b, list):
        return set(map(repr, a)) == set(map(repr, b))
    if name.endswith((".size", ".crop_size")):
        return _is_shorthand_size(a, b) or _is_shorthand_size(b, a)
    return _are_same_numbers(a, b)


def _is_shorthand_size(short: object, full: object) -> bool:
    """Return whether an image's size is the one number that older files have for it."""
    if not (isinstance(short, int) and isinstance(full, dict)):
        return False
    return all(side in (short, None) for side in full.values())


def _are_same_numbers(a: object, b: object) -> bool:
    """Return whether two values are numbers that are equal as float32, in which a GGUF has them."""
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return False
    are_integers = isinstance(a, int) and isinstance(b, int)
    if are_integers or max(abs(a), abs(b)) > _LARGEST_COMPARED:
        return False
    return isclose(a, b, rel_tol=_FLOAT32_PRECISION) or (isnan(a) and isnan(b))
