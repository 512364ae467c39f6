"""Finds how two tokenizers differ: in their tokens, their limits, and the ids that they give."""

from collections.abc import Iterator
from dataclasses import replace

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.compare.settings.trial import TOKENIZATION, Trial
from ckptscope.compare.settings.vocabulary import VocabularyChange
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.model.tokenizer.encoder import NotRebuiltError
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.tokenizer import Tokenizer

_MOST_IDS_SHOWN = 3


def compare_tokenization(
    a: Tokenizer, b: Tokenizer, change: VocabularyChange
) -> Iterator[SettingDifference]:
    """Yield how the second tokenizer differs from the first."""
    yield from _changed_tokens(a, b, change)
    if isinstance(a, FolderTokenizer) and isinstance(b, FolderTokenizer):
        yield from _gained_limits(a, b)
        yield from _no_longer_special(a, b)
    if a.source == b.source:
        return
    try:
        yield from Trial(a, b, change).differences()
    except NotRebuiltError as error:
        if not change.changed:  # or else they are known to differ
            why = f"a tokenizer can't be rebuilt: {error}"
            yield SettingDifference(TOKENIZATION, None, None, [why], Topic.TOKENS, why_unproved=why)


def _changed_tokens(
    a: Tokenizer, b: Tokenizer, change: VocabularyChange
) -> Iterator[SettingDifference]:
    ids = sorted(change.changed) or list(change.added)
    if not ids:
        return
    shown = ids[:_MOST_IDS_SHOWN]
    examples = [Example(f"id {number}", _token(a, number), _token(b, number)) for number in shown]
    lines = [plural(len(ids), "id differs", "ids differ"), *(own.line for own in examples)]
    sizes = (plural(len(a.tokens), "token"), plural(len(b.tokens), "token"))
    difference = SettingDifference("tokens", *sizes, lines, Topic.TOKENS)
    if change.changed:
        yield replace(difference, example=examples[0])
    else:
        added = some_of([repr(token) for token in change.added.values()])
        yield replace(difference, why_expected=f"it adds {added}")


def _token(tokenizer: Tokenizer, number: int) -> str:
    return repr(clip(tokenizer.tokens[number], 60)) if number in tokenizer.tokens else "no token"


def _gained_limits(a: FolderTokenizer, b: FolderTokenizer) -> Iterator[SettingDifference]:
    """Yield the truncation and padding that a `tokenizer.json` has gained or tightened."""
    if b.truncation and (a.truncation is None or b.truncation < a.truncation):
        difference = SettingDifference("truncation", a.truncation, b.truncation, topic=Topic.TOKENS)
        if b.truncation == b.config.options.get("model_max_length"):
            difference = replace(difference, why_expected="that is the model's own limit")
        yield difference
    if b.padding and b.padding != a.padding:
        yield SettingDifference("padding", a.padding, b.padding, topic=Topic.TOKENS)


def _no_longer_special(a: FolderTokenizer, b: FolderTokenizer) -> Iterator[SettingDifference]:
    """Yield the added tokens that decoding used to skip, and now prints."""
    special = b.added.special | set(b.named_tokens.values())
    unmarked = a.added.special - special
    if lost := [text for text in a.added.ids if text in unmarked and text in b.added.ids]:
        yield SettingDifference("special_tokens", lost, None, topic=Topic.TOKENS)
