"""Finds whether two tokenizers give the same ids, and the shortest text for which they don't."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, product, zip_longest
from operator import attrgetter

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.compare.settings.vocabulary import VocabularyChange
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.model.tokenizer.documents import Document, items, merge_of, table
from ckptscope.model.tokenizer.encoder import Encoder, NotRebuiltError
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.probes import PROBES
from ckptscope.model.tokenizer.tokenizer import Reading, Tokenizer

_MOST_IDS_SHOWN = 3
_MOST_TOKENS_PROBED = 2000
_MOST_SHORTENED = 6
_LONGEST_PROBE = 2000  # characters

Ids = list[int]
Picker = Callable[[Sequence[str]], list[str]]  # keeps those of some texts that show a difference


def compare_tokenization(
    a: Tokenizer, b: Tokenizer, change: VocabularyChange
) -> Iterator[SettingDifference]:
    """Yield how the second tokenizer differs from the first, in its tokens and in their use."""
    yield from _changed_tokens(a, b, change)
    yield from _lost_or_gained_limits(a, b)
    if a.source == b.source:
        return
    try:
        yield from _Trial(a, b, change).differences()
    except NotRebuiltError as error:
        if change.changed:  # then they are known to differ
            return
        yield _tokenization(None, None, why_unproved=f"a tokenizer can't be rebuilt: {error}")


def _changed_tokens(
    a: Tokenizer, b: Tokenizer, change: VocabularyChange
) -> Iterator[SettingDifference]:
    ids = sorted(change.changed) or list(change.added)
    if not ids:
        return
    examples = [
        Example(f"id {number}", _token(a, number), _token(b, number))
        for number in ids[:_MOST_IDS_SHOWN]
    ]
    lines = [plural(len(ids), "id differs", "ids differ"), *map(_line, examples)]
    sizes = (plural(len(a.tokens), "token"), plural(len(b.tokens), "token"))
    difference = SettingDifference("tokens", *sizes, lines, Topic.TOKENS)
    if change.changed:
        yield replace(difference, example=examples[0])
    else:
        added = some_of([repr(token) for token in change.added.values()])
        yield replace(difference, why_expected=f"it adds {added}")


def _token(tokenizer: Tokenizer, number: int) -> str:
    return repr(clip(tokenizer.tokens[number], 60)) if number in tokenizer.tokens else "no token"


def _lost_or_gained_limits(a: Tokenizer, b: Tokenizer) -> Iterator[SettingDifference]:
    """Yield the truncation and padding that a `tokenizer.json` has gained or tightened."""
    if not (isinstance(a, FolderTokenizer) and isinstance(b, FolderTokenizer)):
        return
    if b.truncation and b.truncation < (a.truncation or b.truncation + 1):
        difference = SettingDifference("truncation", a.truncation, b.truncation, topic=Topic.TOKENS)
        if b.truncation == b.config.get("model_max_length"):
            difference = replace(difference, why_expected="that is the model's own limit")
        yield difference
    if b.padding and b.padding != a.padding:
        yield SettingDifference("padding", a.padding, b.padding, topic=Topic.TOKENS)


class _Trial:
    """Two tokenizers, held against each other on probing texts."""

    def __init__(self, a: Tokenizer, b: Tokenizer, change: VocabularyChange) -> None:
        self._a, self._b = a, b
        self._told_of = change.changed | change.added.keys()
        self._reason = ""  # why the texts that are excused differ

    def differences(self) -> Iterator[SettingDifference]:
        """Yield the differences that their vocabularies don't account for."""
        a, b = self._a, self._b
        if a.frame != b.frame and _adds_alike(a, b):
            empty_a, empty_b = ([*side.frame.before, *side.frame.after] for side in (a, b))
            yield _tokenization(
                empty_a, empty_b, Example("an empty text", _shown(empty_a, a), _shown(empty_b, b))
            )
            return
        with ThreadPoolExecutor(2) as helpers:  # each is built in a process of its own
            list(helpers.map(attrgetter("encoder"), (a, b)))
        differing = self._differing(list(dict.fromkeys(self._probes())))
        if unexcused := self._unexcused(differing):
            yield self._example(unexcused, lambda texts: self._unexcused(self._differing(texts)))
        elif differing:
            yield replace(self._example(differing, self._differing), why_expected=self._reason)

    def _probes(self) -> Iterator[str]:
        a, b = self._a, self._b
        yield from PROBES
        if a.chat_template:
            prompts = a.rendered().prompts.values()
            yield from (prompt.text[:_LONGEST_PROBE] for prompt in prompts if prompt.text)
        # llama.cpp keeps a few more tokens whole, by their text, which no GGUF can help.
        whole = a.whole_tokens if type(a) is not type(b) else {**a.whole_tokens, **b.whole_tokens}
        for token in islice(whole, _MOST_TOKENS_PROBED):
            yield from (f"a{token}b", f"a {token} b")
        # A rule for a rare word shows only in that word.
        texts = a.encoder.decode(list(islice(_made_otherwise(a, b), _MOST_TOKENS_PROBED)))
        yield from (text[:_LONGEST_PROBE] for text in texts)

    def _differing(self, texts: Sequence[str]) -> list[str]:
        ids_a, ids_b = self._a.encoder.encode(texts), self._b.encoder.encode(texts)
        return [
            text
            for text, old, new in zip(texts, ids_a, ids_b, strict=True)
            if old != new and self._told_of.isdisjoint(old + new)
        ]

    def _unexcused(self, texts: list[str]) -> list[str]:
        """Return the texts on which no reading of the one agrees with any of the other."""
        if not texts:
            return []
        for (first, why_first), (second, why_second) in self._other_pairs:
            pairs = zip(texts, first.encode(texts), second.encode(texts), strict=True)
            remaining = [text for text, old, new in pairs if old != new]
            if len(remaining) < len(texts):
                self._reason = self._reason or why_first or why_second
            texts = remaining
        return texts

    @cached_property
    def _other_pairs(self) -> list[tuple[tuple[Encoder, str], tuple[Encoder, str]]]:
        a, b = self._a, self._b
        _, *others = product(_encoders(a, a.readings_beside(b)), _encoders(b, b.readings_beside(a)))
        return others

    def _example(self, texts: list[str], pick: Picker) -> SettingDifference:
        candidates = sorted(texts, key=_size)[:_MOST_SHORTENED]
        text = min((_shortened(text, pick) for text in candidates), key=_size)
        (old,), (new,) = self._a.encoder.encode([text]), self._b.encoder.encode([text])
        return _tokenization(
            old, new, Example(repr(clip(text, 60)), _shown(old, self._a), _shown(new, self._b))
        )


def _encoders(tokenizer: Tokenizer, readings: Iterator[Reading]) -> list[tuple[Encoder, str]]:
    return [(tokenizer.encoder, ""), *((Encoder(own.document), own.reason) for own in readings)]


def _adds_alike(a: Tokenizer, b: Tokenizer) -> bool:
    """Return whether no setting tells already why they put other ids around a text."""
    facts = [
        [
            (side.settings.get(f"add_{role}_token"), side.special_ids.get(f"{role}_token_id"))
            for role in ("bos", "eos")
        ]
        for side in (a, b)
    ]
    if type(a) is not type(b):  # a GGUF follows a stated flag, where transformers 5 doesn't
        return False
    return facts[0] == facts[1]


def _made_otherwise(a: Tokenizer, b: Tokenizer) -> Iterator[int]:
    """Yield the id of each of A's tokens whose merge or score B lacks, or has in another place."""
    old, new = _rules(a.document), _rules(b.document)
    if old == new:
        return
    kept = set(new)
    lost = (rule for rule in old if rule not in kept)
    gained = set(new).difference(old)
    moved = (rule for rule, other in zip_longest(old, new) if rule and rule != other)
    texts = dict.fromkeys(text for text, _ in chain(lost, sorted(gained, key=str), moved))
    yield from (a.ids[text] for text in texts if text in a.ids)


def _rules(document: Document) -> list[tuple[str, str]]:
    """Return each token that a model makes by a rule, with that rule: a merge, or a score."""
    model = table(document.get("model"))
    merges = [(left + right, left) for left, right in map(merge_of, items(model.get("merges")))]
    return merges or [
        (str(piece[0]), str(piece[-1])) for piece in items(model.get("vocab")) if piece
    ]


def _shortened(text: str, pick: Picker) -> str:
    """Return a text from which nothing more can be cut, and that still shows the difference."""
    while True:
        ends = [part for at in range(1, len(text)) for part in (text[:at], text[at:])]
        shorter = pick(ends) or pick([text[:at] + text[at + 1 :] for at in range(1, len(text) - 1)])
        if not shorter:
            return text
        text = min(shorter, key=_size)


def _size(text: str) -> tuple[int, bool]:
    """Return how long a text is in bytes; of two as long, the one in ASCII is the plainer."""
    return len(text.encode(errors="replace")), not text.isascii()


def _shown(ids: Ids, tokenizer: Tokenizer) -> str:
    """Return ids with their tokens, as in `[72, 9] (He, llo)`."""
    if not ids:
        return "no tokens"
    tokens = [clip(tokenizer.tokens.get(number, "?"), 60) for number in ids]
    return f"[{some_of(list(map(str, ids)), 6)}] ({some_of(tokens, 6)})"


def _line(example: Example) -> str:
    return f"{example.given}: {example.a} → {example.b}"


def _tokenization(
    a: Ids | None, b: Ids | None, example: Example | None = None, why_unproved: str = ""
) -> SettingDifference:
    lines = [_line(example) if example else why_unproved]
    return SettingDifference(
        "tokenization", a, b, lines, Topic.TOKENS, example, why_unproved=why_unproved
    )
