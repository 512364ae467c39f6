"""Turns texts into token ids, with the `tokenizers` library."""

from collections.abc import Sequence
from typing import Any

from ckptscope.model.tokenizer import worker_tasks
from ckptscope.model.tokenizer.documents import Document
from ckptscope.sources.worker import TaskError, Worker, WorkerError

# A key of ours in a document: whether special tokens are split as any other text is.
SPLITS_SPECIAL = "splits_special_tokens"
_MOST_BYTES = 4 << 30
_MOST_SECONDS = 20.0  # the largest real vocabulary takes about two to build


class NotRebuiltError(Exception):
    """A tokenizer can't be run here. The text is a clause that says why.

    Attributes:
        is_refusal: Whether the library raised on it, as it would for anyone.
    """

    def __init__(self, reason: str, is_refusal: bool = False) -> None:
        super().__init__(reason)
        self.is_refusal = is_refusal


class Encoder:
    """A tokenizer that has been built from its document.

    Raises:
        NotRebuiltError: The library refuses the document, or later fails on a text.
    """

    def __init__(self, document: Document) -> None:
        self._worker = Worker(worker_tasks.__file__, "Tokenizing", _MOST_BYTES)
        parts = {name: part for name, part in document.items() if name != SPLITS_SPECIAL}
        self._ask("build", parts, document.get(SPLITS_SPECIAL, False))

    def encode(self, texts: Sequence[str], add_special: bool = False) -> list[list[int]]:
        """Return each text's ids; with `add_special`, between any that the tokenizer adds."""
        ids: list[list[int]] = self._ask("encode", texts, add_special)
        return ids

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        """Return the text that each list of ids stands for."""
        texts: list[str] = self._ask("decode", ids)
        return texts

    def _ask(self, task: str, *arguments: object) -> Any:
        try:
            return self._worker.ask(task, *arguments, most_seconds=_MOST_SECONDS)
        except WorkerError as error:
            is_refusal = isinstance(error, TaskError)
            raise NotRebuiltError(f"the tokenizers library {error}", is_refusal) from None
