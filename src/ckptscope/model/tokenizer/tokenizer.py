"""Defines `Tokenizer`, the one form in which a folder's or a GGUF's tokenizer is used."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

from ckptscope.model.tokenizer.documents import Document, Frame
from ckptscope.model.tokenizer.encoder import Encoder
from ckptscope.model.tokenizer.templates import Rendered, Renderer

SPECIAL_ROLES = ("bos", "eos", "pad", "unk")  # those that `special_ids` covers
DEFAULT_TEMPLATE = "default"
MOST_TEMPLATES = 8  # that are filled in, since each may take a second


class Reading(NamedTuple):
    """Another way in which a loader reads a tokenizer, and the reason for it as a clause."""

    document: Document
    reason: str


class Tokenizer(ABC):
    """A model's tokenizer, with its chat templates.

    Its facts are read at once. It is built only when a text is to be encoded.

    Attributes:
        tokens: Each token's text, by id.
        whole_tokens: The id of each token that is found in a text as it stands, and never split.
        special_ids: The id for each role that a token has, such as `eos_token_id`.
        frame: The ids that it puts around every text.
        templates: The Jinja text of each chat template, by name.
        merge_count: How many merges a BPE lists. None if it has no such list.
        has_vocabulary: Whether a vocabulary was read. If not, `tokens` are only the added ones.
    """

    tokens: Mapping[int, str]
    whole_tokens: Mapping[str, int]
    special_ids: Mapping[str, int]
    frame: Frame
    templates: Mapping[str, str]
    merge_count: int | None
    has_vocabulary: bool
    _encoder: Encoder | None = None

    @property
    def chat_template(self) -> str | None:
        """The template that is used unless another is asked for."""
        return self.templates.get(DEFAULT_TEMPLATE)

    def rendered(self, name: str = DEFAULT_TEMPLATE, renderer: Renderer | None = None) -> Rendered:
        """Return one of its templates, filled in with each of the usual conversations."""
        if name not in self._rendered:
            renderer = renderer or Renderer()
            self._rendered[name] = renderer.render(self.templates[name], self.named_tokens)
        return self._rendered[name]

    def with_templates(self, templates: Mapping[str, str]) -> Self:
        """Return the same tokenizer with other chat templates."""
        other = copy(self)
        other.templates, other._rendered = templates, {}
        return other

    @cached_property
    def _rendered(self) -> dict[str, Rendered]:
        return {}

    @cached_property
    def ids(self) -> Mapping[str, int]:
        """Each token's id, by its text."""
        return {text: number for number, text in self.tokens.items()}

    @property
    def encoder(self) -> Encoder:
        """The built tokenizer. Raises NotRebuiltError if it can't be built."""
        # Python 3.11's cached_property would make two threads that build two tokenizers take turns.
        self._encoder = self._encoder or Encoder(self.document)
        return self._encoder

    @cached_property
    def document(self) -> Document:
        """Its `tokenizer.json`, which `encoder` is built from. Raises as `encoder` does."""
        return self._describe()

    @property
    @abstractmethod
    def named_tokens(self) -> Mapping[str, str]:
        """The text of each token that a template may name, such as `bos_token`."""

    @property
    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """The options that affect its ids, besides its tokens and their roles."""

    @property
    @abstractmethod
    def source(self) -> object:
        """All that it is built from. Two with equal sources are alike, and need not be built."""

    @abstractmethod
    def frame_of_prompt(self, ids: Sequence[int]) -> Frame:
        """Return what its loader puts around a rendered chat prompt that has these ids."""

    @abstractmethod
    def readings_beside(self, other: "Tokenizer") -> Iterator[Reading]:
        """Yield how the program that made `other` reads it. Such differences are not faults."""

    @abstractmethod
    def _describe(self) -> Document: ...
