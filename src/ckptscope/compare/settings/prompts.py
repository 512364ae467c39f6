"""Finds whether two models' chat templates give the same prompts."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.core.formatting import clip, plural
from ckptscope.model.tokenizer.templates import ASKING, CONVERSATIONS, QUESTION, Prompt, Rendered
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE, MOST_TEMPLATES, Tokenizer

# Templates are often one long line, so each tag counts as a line.
_END_OF_LINE_OR_TAG = re.compile(r"(?<=\n)|(?<=%\})(?!\n)|(?<=\}\})(?!\n)")
_MOST_LINES_COMPARED = 2000
_MOST_LINES_SHOWN = 12
_SHOWN_BEFORE, _SHOWN_AFTER = 16, 32  # characters, around the first that differs


def compare_templates(a: Tokenizer, b: Tokenizer) -> Iterator[SettingDifference]:
    """Yield each template that is lost or gained, or that gives another prompt."""
    for position, name in enumerate({**a.templates, **b.templates}):
        old, new = a.templates.get(name), b.templates.get(name)
        setting = "chat_template" if name == DEFAULT_TEMPLATE else f"chat_template.{name}"
        difference = SettingDifference(setting, old, new, topic=Topic.PROMPTS)
        if old is None or new is None:
            yield difference
        elif old != new and position >= MOST_TEMPLATES:
            yield replace(difference, why_unproved="there are too many templates to fill in")
        elif old != new:
            difference = replace(difference, lines=_differing_lines(old, new))
            yield from _by_prompts(difference, a.rendered(name), b.rendered(name))
        elif type(a) is type(b) and name == DEFAULT_TEMPLATE and _names_other_tokens(old, a, b):
            yield from _by_prompts(difference, a.rendered(), b.rendered())


def _names_other_tokens(template: str, a: Tokenizer, b: Tokenizer) -> bool:
    names = {**a.named_tokens, **b.named_tokens}
    return any(
        name in template and a.named_tokens.get(name) != b.named_tokens.get(name) for name in names
    )


def _by_prompts(
    difference: SettingDifference, old: Rendered, new: Rendered
) -> Iterator[SettingDifference]:
    """Yield a difference of two templates, unless each conversation gives one prompt in both."""
    doubt = None
    for conversation in CONVERSATIONS:
        first, second = old.prompts[conversation], new.prompts[conversation]
        if first.failure or second.failure:
            doubt = doubt or second.failure or first.failure
        elif first.text != second.text:
            example = Example(conversation.label, *_excerpts(first, second))
            line = f"{example.given}: {example.a} → {example.b}"
            yield replace(difference, lines=[line, *difference.lines], example=example)
            return
    if not (doubt or old.prompts[ASKING].has(QUESTION)):
        doubt = "neither takes a plain conversation"
    if doubt:
        yield replace(difference, why_unproved=doubt)


def _excerpts(first: Prompt, second: Prompt) -> tuple[str, str]:
    """Return each prompt around the place at which they part."""
    letters = zip_longest(first.text or "", second.text or "")
    parting = next((at for at, (old, new) in enumerate(letters) if old != new), 0)
    start, end = max(0, parting - _SHOWN_BEFORE), parting + _SHOWN_AFTER

    def excerpt(text: str | None) -> str:
        if text is None:
            return "a refusal"
        return repr("…" * bool(start) + text[start:end] + "…" * (end < len(text)))

    return excerpt(first.text), excerpt(second.text)


def _differing_lines(a: str, b: str) -> list[str]:
    lines_a = _END_OF_LINE_OR_TAG.split(a)[:_MOST_LINES_COMPARED]
    lines_b = _END_OF_LINE_OR_TAG.split(b)[:_MOST_LINES_COMPARED]
    hunks = islice(difflib.unified_diff(lines_a, lines_b, n=0), 2, None)  # after the files' names
    changed = [line for line in hunks if not line.startswith("@")]
    shown = [f"{line[0]} {clip(line[1:])}" for line in changed[:_MOST_LINES_SHOWN]]
    if len(changed) > _MOST_LINES_SHOWN:
        shown.append(f"and {plural(len(changed) - _MOST_LINES_SHOWN, 'more line')}")
    return shown
