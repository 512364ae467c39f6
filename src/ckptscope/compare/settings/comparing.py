"""Finds every way in which two models differ, apart from their weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptscope.compare.settings.difference import SettingDifference, Topic
from ckptscope.compare.settings.expected import why_expected
from ckptscope.compare.settings.model_config import (
    PROCESSOR,
    PROCESSORS_TEMPLATE,
    TOKENIZER,
    ModelConfig,
)
from ckptscope.compare.settings.prompts import compare_templates
from ckptscope.compare.settings.tokenization import compare_tokenization
from ckptscope.compare.settings.values import compare_values
from ckptscope.compare.settings.vocabulary import VocabularyChange, compare_vocabularies
from ckptscope.layouts.names import CONFIG


@dataclass(frozen=True)
class SettingsComparison:
    """How two models differ in all that they say of themselves.

    Attributes:
        differences: What the second has lost or changed.
        compared: How many settings both have.
        one_sided: What only one states, and so is not compared, though it may matter.
        maybe_defaults: Those of them that only the second states, and that may be a default.
    """

    differences: list[SettingDifference]
    compared: int
    one_sided: list[str]
    maybe_defaults: list[str]


def compare_settings(a: ModelConfig, b: ModelConfig) -> SettingsComparison:
    """Compare two models' files, settings, tokenizers and templates. A is the reference."""
    of_inputs: list[SettingDifference] = []
    one_sided = []
    compared = 0
    change = VocabularyChange()
    for prefix in dict.fromkeys([*a.tokenizers, *b.tokenizers]):
        first, second = a.tokenizers.get(prefix), b.tokenizers.get(prefix)
        if first is None or second is None:  # a lost one is among the lost files
            if second and second.has_vocabulary:
                one_sided.append(f"{prefix}tokens")
            if second and second.chat_template:
                one_sided.append(f"{prefix}chat_template")
            continue
        own = list(compare_templates(first, second))
        compared += len(first.templates.keys() & second.templates.keys())
        if first.has_vocabulary and second.has_vocabulary:
            change = compare_vocabularies(first, second)
            own += compare_tokenization(first, second, change)
            compared += 1
        of_inputs += (replace(difference, name=prefix + difference.name) for difference in own)

    values = compare_values(a, b)
    settings = [
        replace(difference, why_expected=why_expected(difference, a, b, change))
        for difference in values.differences
    ]
    return SettingsComparison(
        differences=[*settings, *of_inputs, *_lost_files(a, b)],
        compared=compared + values.compared,
        one_sided=values.one_sided + one_sided,
        maybe_defaults=values.maybe_defaults,
    )


def _lost_files(a: ModelConfig, b: ModelConfig) -> Iterator[SettingDifference]:
    """Yield what A has and B lacks as a whole. What B has and can't read is not lost."""
    lost = [name for name in a.files if name not in b.files and name not in b.unread]
    if a.is_gguf != b.is_gguf:  # a GGUF holds its config, and has no place for the other files
        lost = [name for name in lost if name.endswith(TOKENIZER)]
        if not b.is_gguf and CONFIG not in (*b.files, *b.unread):
            lost.append(CONFIG)
    if PROCESSOR in lost or not (b.tokenizer and b.tokenizer.templates):  # that loss covers it
        lost = [name for name in lost if name != PROCESSORS_TEMPLATE]
    has_only_templates = a.tokenizer is not None and not a.tokenizer.has_vocabulary
    if has_only_templates and b.tokenizer is None and TOKENIZER not in b.unread:
        lost.append("chat_template")
    for name in lost:
        yield SettingDifference(name, "present", None, topic=Topic.FILES)
