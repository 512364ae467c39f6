"""Gives each token that a tokenizer's files add the id that it gets on loading."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckptscope.model.tokenizer.documents import TOKEN_OPTIONS, Document, added_token, table

_LONGEST_ID = 18  # digits


class Misnumbered(NamedTuple):
    """A token for which a file states another id than it gets."""

    text: str
    file: str
    stated: int
    actual: int


class AddedTokens:
    """The tokens that are added to a vocabulary, or that are kept whole though it has them.

    The loader ignores stated ids. A token has its id in the vocabulary, or else the next free one.

    Args:
        vocabulary: The id of each token of the model itself.
        assigns_ids: Whether that is the whole vocabulary. If not, stated ids are all that is known.

    Attributes:
        ids: Each added token's id, by its text.
        misnumbered: The tokens whose stated ids are not theirs.
    """

    def __init__(self, vocabulary: Mapping[str, int], assigns_ids: bool) -> None:
        self._vocabulary = vocabulary
        self.ids: dict[str, int] = {}
        self.misnumbered: list[Misnumbered] = []
        self._assigns_ids = assigns_ids
        self._next_id = len(vocabulary)
        self._options: dict[str, dict[str, bool]] = {}

    @property
    def entries(self) -> list[Document]:
        """The tokens as `tokenizer.json` lists them."""
        return [added_token(text, self.ids[text], **self._options[text]) for text in self.ids]

    @property
    def special(self) -> set[str]:
        """The tokens that decoding may skip."""
        return {text for text, options in self._options.items() if options.get("special")}

    def add_listed(self, file: str, tokens: Iterable[Document]) -> None:
        """Add tokens that each state their id."""
        for token in tokens:
            text, stated = content_of(token), token.get("id")
            if not text or type(stated) is not int:
                continue
            self._add(text, token, stated)
            if self.ids[text] != stated:
                self.misnumbered.append(Misnumbered(text, file, stated, self.ids[text]))

    def add_by_id(self, file: str, tokens: Mapping[str, object]) -> None:
        """Add the tokens of a table whose keys are their ids, in the order of those."""
        numbers = (key for key in tokens if key.isdecimal() and len(key) <= _LONGEST_ID)
        in_order = sorted(numbers, key=int)
        self.add_listed(file, (table(tokens[key]) | {"id": int(key)} for key in in_order))

    def add_named(self, token: object) -> None:
        """Add a special token that a config names without an id, unless it has been added."""
        text = content_of(token)
        if text and text not in self.ids and (self._assigns_ids or text in self._vocabulary):
            self._add(text, table(token) | {"special": True}, self._vocabulary.get(text, 0))

    def _add(self, text: str, token: Document, stated: int) -> None:
        flags = [key for key in TOKEN_OPTIONS if type(token.get(key)) is bool]
        self._options[text] = {key: token[key] for key in flags}
        if text in self.ids:
            return
        if not self._assigns_ids:
            self.ids[text] = stated
        elif text in self._vocabulary:
            self.ids[text] = self._vocabulary[text]
        else:
            self.ids[text] = self._next_id
            self._next_id += 1


def content_of(token: object) -> str | None:
    """Return the text of a token, which is saved as that text or as a table that has it."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None
