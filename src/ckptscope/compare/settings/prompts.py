"""Finds whether two models' chat templates give the same prompts."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.core.formatting import clip, plural
from ckptscope.model.tokenizer.templates import (
    ASKING,
    QUESTION,
    WITH_EXTRAS,
    Prompt,
    Rendered,
    Renderer,
)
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
            by_plain = list(_by_prompts(difference, a.rendered(name), b.rendered(name)))
            yield from by_plain or _by_extras(difference, a, b)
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
    if example := _first_example(old, new):
        yield _with_example(difference, example)
    elif failures := _failures(new) or _failures(old):
        yield replace(difference, why_unproved=failures[0])
    elif not old.prompts[ASKING].has(QUESTION):
        yield replace(difference, why_unproved="neither takes a plain conversation")


def _by_extras(
    difference: SettingDifference, a: Tokenizer, b: Tokenizer
) -> Iterator[SettingDifference]:
    """Yield a difference of two templates in what they make of a tool or an image."""
    conversations = [own for own in WITH_EXTRAS if own.extra in difference.a + difference.b]
    if not conversations:
        return
    old = Renderer().render(difference.a, a.named_tokens, conversations)
    new = Renderer().render(difference.b, b.named_tokens, conversations)
    if example := _first_example(old, new):
        yield _with_example(difference, example)
    elif _failures(old) != _failures(new):
        yield replace(difference, why_unproved=(_failures(new) or _failures(old))[0])


def _first_example(old: Rendered, new: Rendered) -> Example | None:
    for conversation, first in old.prompts.items():
        second = new.prompts[conversation]
        if first.text != second.text and not (first.failure or second.failure):
            return Example(conversation.label, *_excerpts(first, second))
    return None


def _failures(rendered: Rendered) -> list[str]:
    return [prompt.failure for prompt in rendered.prompts.values() if prompt.failure]


def _with_example(difference: SettingDifference, example: Example) -> SettingDifference:
    return replace(difference, lines=[example.line, *difference.lines], example=example)


def _excerpts(first: Prompt, second: Prompt) -> tuple[str, str]:
    """Return each prompt around the first character that differs."""
    letters = zip_longest(first.text or "", second.text or "")
    parting = next((at for at, (old, new) in enumerate(letters) if old != new), 0)
    start, end = max(0, parting - _SHOWN_BEFORE), parting + _SHOWN_AFTER

    def excerpt(text: str | None) -> str:
        if text is None:
            return "a refusal"
        before = "…" if start else ""
        after = "…" if end < len(text) else ""
        return repr(before + text[start:end] + after)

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
