"""Tries two tokenizers on probing texts, and finds the shortest on which they differ."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, product, zip_longest
from operator import attrgetter
from typing import NamedTuple

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.compare.settings.vocabulary import VocabularyChange
from ckptscope.core.formatting import clip, some_of
from ckptscope.model.tokenizer import llama_cpp
from ckptscope.model.tokenizer.documents import Document, items, merge_of, table
from ckptscope.model.tokenizer.encoder import Encoder
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.probes import PROBES
from ckptscope.model.tokenizer.tokenizer import Tokenizer

TOKENIZATION = "tokenization"
_MOST_TOKENS_PROBED = 2000
_MOST_SHORTENED = 6
_LONGEST_SHORTENED = 600  # characters; each step of shortening tries as many texts
_DECODED_TEXT = "Hello world"

Ids = list[int]
Picker = Callable[[Sequence[str]], list[str]]  # keeps those of some texts that show a difference


class _Built(NamedTuple):
    """One reading of a tokenizer, built. The reason is empty for the tokenizer as it stands."""

    encoder: Encoder
    reason: str = ""


class Trial:
    """Compares two tokenizers by the ids that they give.

    Args:
        a: The reference.
        b: The other.
        change: How their vocabularies differ. A text that this accounts for shows nothing new.
    """

    def __init__(self, a: Tokenizer, b: Tokenizer, change: VocabularyChange) -> None:
        self._a, self._b = a, b
        self._changed_ids = change.changed | change.added.keys()
        self._reason = ""  # why the texts that are excused differ

    def differences(self) -> Iterator[SettingDifference]:
        """Yield what their vocabularies don't account for. Raise NotRebuiltError as they do."""
        a, b = self._a, self._b
        if a.frame != b.frame and not _states_other_frame(a, b):
            old, new = ([*side.frame.before, *side.frame.after] for side in (a, b))
            yield self._difference("an empty text", old, new)
            return
        with ThreadPoolExecutor(2) as helpers:  # each is built in a process of its own
            list(helpers.map(attrgetter("encoder"), (a, b)))

        probes = dict.fromkeys(self._probes())
        differing = self._differing(list(probes))
        if unexcused := self._unexcused(differing):
            yield self._shortest(unexcused, lambda texts: self._unexcused(self._differing(texts)))
        elif differing:
            yield replace(self._shortest(differing, self._differing), why_expected=self._reason)
        yield from self._other_decoding()

    def _probes(self) -> Iterator[str]:
        a, b = self._a, self._b
        yield from PROBES
        if a.chat_template:
            prompts = a.rendered().prompts.values()
            yield from (prompt.text[:_LONGEST_SHORTENED] for prompt in prompts if prompt.text)
        for token in islice(_whole_in_either(a, b), _MOST_TOKENS_PROBED):
            yield from (f"a{token}b", f"a {token} b")
        # A rule for a rare word shows only in that word.
        rare = islice(_with_other_rules(a, b), _MOST_TOKENS_PROBED)
        yield from a.encoder.decode([[number] for number in rare])

    def _differing(self, texts: Sequence[str]) -> list[str]:
        ids_a, ids_b = self._a.encoder.encode(texts), self._b.encoder.encode(texts)
        return [
            text
            for text, old, new in zip(texts, ids_a, ids_b, strict=True)
            if old != new and self._changed_ids.isdisjoint(old + new)
        ]

    def _unexcused(self, texts: list[str]) -> list[str]:
        """Return the texts that still differ under every other reading of the two tokenizers."""
        if not texts:
            return []
        for first, second in self._other_readings:
            encoded = zip(first.encoder.encode(texts), second.encoder.encode(texts), strict=True)
            remaining = [
                text for text, (old, new) in zip(texts, encoded, strict=True) if old != new
            ]
            if len(remaining) < len(texts):
                self._reason = self._reason or first.reason or second.reason
            texts = remaining
        return texts

    @cached_property
    def _other_readings(self) -> list[tuple[_Built, _Built]]:
        # The first pair is the two tokenizers as they stand.
        _, *others = product(_readings(self._a, self._b), _readings(self._b, self._a))
        return others

    def _shortest(self, texts: list[str], pick: Picker) -> SettingDifference:
        candidates = sorted(texts, key=_size)[:_MOST_SHORTENED]
        text = min((_shortened(text, pick) for text in candidates), key=_size)
        (old,), (new,) = self._a.encoder.encode([text]), self._b.encoder.encode([text])
        return self._difference(repr(clip(text, 60)), old, new)

    def _difference(self, given: str, old: Ids, new: Ids) -> SettingDifference:
        example = Example(given, _shown(old, self._a), _shown(new, self._b))
        return SettingDifference(TOKENIZATION, old, new, [example.line], Topic.TOKENS, example)

    def _other_decoding(self) -> Iterator[SettingDifference]:
        """Yield what two `tokenizer.json` files make of the same ids, if that is not the same."""
        a, b = self._a, self._b
        if not all(isinstance(side, FolderTokenizer) and side.file for side in (a, b)):
            return
        (ids,) = a.encoder.encode([_DECODED_TEXT])
        (old,), (new,) = a.encoder.decode([ids]), b.encoder.decode([ids])
        if old.strip() != new.strip() and self._changed_ids.isdisjoint(ids):
            example = Example(str(ids), repr(clip(old, 60)), repr(clip(new, 60)))
            yield SettingDifference("decoding", old, new, [example.line], Topic.TOKENS, example)


def _readings(own: Tokenizer, other: Tokenizer) -> list[_Built]:
    others = own.readings_beside(other)
    return [_Built(own.encoder), *(_Built(Encoder(document), why) for document, why in others)]


def _states_other_frame(a: Tokenizer, b: Tokenizer) -> bool:
    """Return whether their settings are what says which ids they put around a text."""
    if type(a) is not type(b):  # a GGUF follows a stated flag, where transformers 5 doesn't
        return True
    names = ("add_bos_token", "add_eos_token", "bos_token_id", "eos_token_id")
    old, new = ({**side.settings, **side.special_ids} for side in (a, b))
    return any(old.get(name) != new.get(name) for name in names)


def _whole_in_either(a: Tokenizer, b: Tokenizer) -> Iterator[str]:
    """Yield the tokens that both have and either keeps whole; first those that only one does."""
    only_one = a.whole_tokens.keys() ^ b.whole_tokens.keys()
    if type(a) is not type(b):  # llama.cpp keeps a few tokens whole, whatever a GGUF says
        only_one -= set(llama_cpp.tokens_known_by_text(only_one).whole)
    both = (token for token in a.whole_tokens if token in b.whole_tokens)
    return (token for token in chain(sorted(only_one), both) if token in a.ids)


def _with_other_rules(a: Tokenizer, b: Tokenizer) -> Iterator[int]:
    """Yield the id of each of A's tokens whose merge or score B lacks, or has in another place."""
    old, new = _rules(a.document), _rules(b.document)
    if old == new:
        return
    lost_or_gained = sorted(set(old) ^ set(new))
    moved = (rule for rule, other in zip_longest(old, new) if rule and rule != other)
    texts = dict.fromkeys(text for text, _ in chain(lost_or_gained, moved))
    yield from (a.ids[text] for text in texts if text in a.ids)


def _rules(document: Document) -> list[tuple[str, str]]:
    """Return each token that a model makes by a rule, with that rule: a merge, or a score."""
    model = table(document.get("model"))
    if isinstance(pieces := model.get("vocab"), list):
        return [(str(piece[0]), str(piece[-1])) for piece in pieces]
    return [(left + right, left) for left, right in map(merge_of, items(model.get("merges")))]


def _shortened(text: str, pick: Picker) -> str:
    """Return a text from which nothing more can be cut, and that still shows the difference."""
    while len(text) <= _LONGEST_SHORTENED:
        ends = [part for at in range(1, len(text)) for part in (text[:at], text[at:])]
        with_gaps = [text[:at] + text[at + 1 :] for at in range(1, len(text) - 1)]
        shorter = pick(ends) or pick(with_gaps)
        if not shorter:
            break
        text = min(shorter, key=_size)
    return text


def _size(text: str) -> tuple[int, bool]:
    """Return how long a text is in bytes; of two as long, the one in ASCII is the plainer."""
    return len(text.encode(errors="replace")), not text.isascii()


def _shown(ids: Ids, tokenizer: Tokenizer) -> str:
    """Return ids with their tokens, as in `[72, 9] (He, llo)`."""
    if not ids:
        return "no tokens"
    tokens = [clip(tokenizer.tokens.get(number, "?"), 60) for number in ids]
    return f"[{some_of(list(map(str, ids)), 6)}] ({some_of(tokens, 6)})"
