"""A screen that keeps what a text view prints as blocks, for Markdown and HTML to lay out.

Those are made to be sent on, so secrets and folders are taken out on the way in.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural
from ckptscope.core.manifest import Manifest
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import declared
from ckptscope.views.privacy.folders import FolderCensor
from ckptscope.views.privacy.metadata import Entry, censor_entries, censor_value
from ckptscope.views.privacy.secrets import mask_by_look
from ckptscope.views.text.screen import Facts, Screen, Span, dim, restyled, text_of

_MOST_ROWS = 200

Spans = Sequence[Span]


class Line(NamedTuple):
    spans: Spans
    is_item: bool  # it was indented under the one before


class FactList(NamedTuple):
    facts: Facts


class Table(NamedTuple):
    titles: list[str]
    right: list[bool]
    rows: list[Spans]  # one of a single cell is a remark


class Grid(NamedTuple):
    title: str
    labels: list[str]
    rows: Mapping[str, Spans]
    legend: str


class Verbatim(NamedTuple):
    lines: list[Spans]


Block = Line | FactList | Table | Grid | Verbatim


class Document(Screen):
    """A screen that records blocks.

    Args:
        folders: The filter for all of its text. Without one, only metadata loses its folders.
    """

    def __init__(self, folders: FolderCensor | None) -> None:
        super().__init__(io.StringIO())
        self._folders = folders
        self.blocks: list[Block] = []
        self._verbatim: Verbatim | None = None

    def shown(self, key: str, value: Any) -> Any:
        return censor_value(key, value)

    def shown_entries(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        return censor_entries(entries)

    def censor(self, text: str) -> str:
        """Return any text without its folders, and without what looks like a secret."""
        text = mask_by_look(text)
        if self._folders is None:
            return text
        return self._folders.censor(text)

    def _censored(self, span: Span) -> Span:
        return restyled(span, self.censor(text_of(span)))

    def _all_censored(self, spans: Spans) -> tuple[Span, ...]:
        return tuple(map(self._censored, spans))

    def line(self, *spans: Span) -> None:
        spans = self._all_censored(spans)
        if self._verbatim:
            self._verbatim.lines.append(spans)
        elif any(text_of(span).strip() for span in spans):
            first = text_of(spans[0])
            lead = restyled(spans[0], first.lstrip().removeprefix("- "))
            self.blocks.append(Line([lead, *spans[1:]], first.startswith("  ")))

    def facts(self, facts: Facts, indent: str = "") -> None:
        if facts:
            self.blocks.append(FactList([(label, self._censored(value)) for label, value in facts]))

    @contextmanager
    def verbatim(self) -> Iterator[None]:
        self._verbatim = Verbatim([])
        yield
        self.blocks.append(self._verbatim)
        self._verbatim = None

    def takes_table(
        self, titles: Sequence[str], right: Sequence[bool], rows: Iterable[Spans]
    ) -> bool:
        """A column with nothing in it is left out."""
        rows = iter(rows)
        shown = list(map(self._all_censored, islice(rows, _MOST_ROWS)))
        more = sum(1 for _ in rows)
        used = [
            at
            for at in range(len(titles))
            if any(len(row) > 1 and text_of(row[at]) for row in shown)
        ]
        cells: list[Spans] = [row if len(row) == 1 else [row[at] for at in used] for row in shown]
        if used:
            self.blocks.append(
                Table(
                    [titles[at] for at in used],
                    [right[at] for at in used],
                    cells + [[dim(plural(more, "more row"))]] * bool(more),
                )
            )
        return True


def document_for(result: object) -> Document:
    """Return a document for Markdown or a notebook, where the result's own paths stay whole."""
    subjects = _subjects_of(result)
    if not subjects:
        return Document(None)
    manifests = [subject for subject in subjects if isinstance(subject, Manifest)]
    paths = [subject.path for subject in subjects]
    paths += [file.path for manifest in manifests for file in manifest.files]
    may_have_graph = not manifests or has_graph(manifests)
    return Document(FolderCensor(may_have_graph, kept=paths))


def has_graph(manifests: Iterable[Manifest]) -> bool:
    """Return whether any of these checkpoints is a graph."""
    return any(declared(item.format).convention is ConventionName.ONNX for item in manifests)


def _subjects_of(result: object) -> list[Any]:
    """Return the manifests, or a run's saves, that a result is about.

    They are found by attribute, since to import every command's result would slow a listing.
    """
    if hasattr(result, "path"):
        return [result]
    parts = [getattr(result, name, None) for name in ("manifest", "a", "b")]
    parts += getattr(result, "checkpoints", ())
    return [subject for part in parts if part is not None for subject in _subjects_of(part)]
