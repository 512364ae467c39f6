"""Finds the words that trigger a diffusion LoRA, in what its trainer wrote in the header."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.model.quantization.statement import json_table

_STATED = "modelspec.trigger_phrase"
_TAGS = "ss_tag_frequency"  # for each folder of images, how many captions have each tag
_FOLDERS = "ss_dataset_dirs"  # those that were trained on, and not those for regularization
_MOST_TAGS = 10


class TriggerSource(StrEnum):
    """How a LoRA's trigger words are known."""

    STATED = "stated"
    CAPTIONS = "captions"


class Triggers(NamedTuple):
    """What a LoRA's header says of its prompts.

    Attributes:
        words: Those that it states; or else the tags that every caption of a folder had.
        source: Which of those; None if there are none.
        frequent_tags: The commonest tags in its captions.
    """

    words: list[str]
    source: TriggerSource | None
    frequent_tags: list[str]


def triggers_in(metadata: Mapping[str, Any]) -> Triggers:
    """Return a LoRA's trigger words, and its commonest tags."""
    folders = json_table(metadata.get(_FOLDERS))
    totals: Counter[str] = Counter()
    constant = []
    for folder, stored in json_table(metadata.get(_TAGS)).items():
        if folders and folder not in folders:
            continue
        counts = _tag_counts(stored)
        totals += counts
        constant += _in_every_caption(counts, folders.get(folder))
    frequent = [tag for tag, _ in totals.most_common(_MOST_TAGS)]

    stated = metadata.get(_STATED)
    if isinstance(stated, str) and stated != "None":  # as kohya writes what it doesn't know
        words = [clip(word.strip()) for word in stated.split(",") if word.strip()]
        if words:
            return Triggers(words, TriggerSource.STATED, frequent)
    if constant:
        return Triggers(list(dict.fromkeys(constant)), TriggerSource.CAPTIONS, frequent)
    return Triggers([], None, frequent)


def _tag_counts(stored: object) -> Counter[str]:
    counts: Counter[str] = Counter()
    if isinstance(stored, dict):
        for tag, count in stored.items():
            if tag.strip() and type(count) is int:  # older releases kept the space after a comma
                counts[clip(tag.strip())] += count
    return counts


def _in_every_caption(counts: Counter[str], folder: object) -> list[str]:
    """Return the tags that every image of a folder has, if it has several; or its only tag."""
    images = folder.get("img_count") if isinstance(folder, dict) else None
    if type(images) is int and images > 1:
        return [tag for tag, count in counts.items() if count >= images]
    return list(counts) if len(counts) == 1 else []
