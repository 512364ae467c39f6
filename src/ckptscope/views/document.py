"""Records what a text view prints as blocks, for Markdown and HTML to lay out.

Those are made to be sent on, so secrets and folders are taken out on the way in.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ckptscope.core.findings import Finding
from ckptscope.core.formatting import plural
from ckptscope.core.manifest import Manifest
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import declared
from ckptscope.views.privacy.folders import FolderCensor
from ckptscope.views.privacy.metadata import Entry, censor_entries, censor_value
from ckptscope.views.privacy.secrets import mask_by_look
from ckptscope.views.text.screen import Facts, RecordingScreen, Span, dim, restyled, text_of

_MOST_ROWS = 200

Spans = Sequence[Span]


@dataclass(frozen=True)
class Line:
    """A line of prose. It is a list's item if it was indented under the one before."""

    spans: Spans
    is_item: bool
    finding: Finding | None = None  # that it states


@dataclass(frozen=True)
class FactList:
    """Labels and their values."""

    facts: Facts


@dataclass(frozen=True)
class Table:
    """A table, in which a row of a single cell is a remark."""

    titles: list[str]
    right_aligned: list[bool]
    rows: list[Spans]


@dataclass(frozen=True)
class Grid:
    """A heat map, with a label for each column and a shade for each cell."""

    title: str
    labels: Sequence[str]
    rows: Mapping[str, Spans]
    legend: str


@dataclass(frozen=True)
class Verbatim:
    """Lines whose spaces matter, such as a tree's."""

    lines: list[Spans]


Block = Line | FactList | Table | Grid | Verbatim


class Document(RecordingScreen):
    """A screen that records blocks.

    Args:
        folders: The filter for all of its text. Without one, only metadata loses its folders.
    """

    def __init__(self, folders: FolderCensor | None) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self._folders = folders
        self._verbatim: Verbatim | None = None
        self._finding: Finding | None = None

    def shown(self, key: str, value: Any) -> Any:
        """Return a setting's value without its secrets and folders."""
        return censor_value(key, value)

    def shown_entries(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Return keys and their values without their secrets and folders."""
        return censor_entries(entries)

    def censor(self, text: str) -> str:
        """Return any text without its folders, and without what looks like a secret."""
        text = mask_by_look(text)
        if self._folders is None:
            return text
        return self._folders.censor(text)

    def line(self, *spans: Span) -> None:
        """Record a line. An empty one is dropped, unless it is verbatim."""
        censored = self._all_censored(spans)
        if self._verbatim is not None:
            self._verbatim.lines.append(censored)
        elif any(text_of(span).strip() for span in censored):
            first, *rest = censored
            text = text_of(first)
            unindented = restyled(first, text.lstrip().removeprefix("- "))
            self.blocks.append(Line([unindented, *rest], text.startswith("  "), self._finding))
        self._finding = None

    def start_finding(self, finding: Finding) -> None:
        """Record the next line as a finding's."""
        self._finding = finding

    def facts(self, facts: Facts, indent: str = "") -> None:
        """Record labels and their values."""
        if facts:
            self.blocks.append(FactList([(label, self._censored(value)) for label, value in facts]))

    @contextmanager
    def verbatim(self) -> Iterator[None]:
        """Record the lines that are printed meanwhile as one block."""
        self._verbatim = Verbatim([])
        yield
        self.blocks.append(self._verbatim)
        self._verbatim = None

    def add_table(
        self, titles: Sequence[str], right_aligned: Sequence[bool], rows: Iterable[Spans]
    ) -> None:
        """Record a table's first rows, without its empty columns."""
        remaining = iter(rows)
        first_rows = [self._all_censored(row) for row in islice(remaining, _MOST_ROWS)]
        used = [column for column in range(len(titles)) if _has_text(first_rows, column)]
        if not used:
            return
        kept_rows: list[Spans] = []
        for row in first_rows:
            if len(row) == 1:
                kept_rows.append(row)
            else:
                kept_rows.append([row[column] for column in used])
        left_out = sum(1 for _ in remaining)
        if left_out:
            kept_rows.append([dim(plural(left_out, "more row"))])
        kept_titles = [titles[column] for column in used]
        alignments = [right_aligned[column] for column in used]
        self.blocks.append(Table(kept_titles, alignments, kept_rows))

    def add_grid(
        self, title: str, labels: Sequence[str], rows: Mapping[str, Spans], legend: str
    ) -> None:
        """Record a heat map."""
        censored_rows = {self.censor(name): shades for name, shades in rows.items()}
        self.blocks.append(Grid(self.censor(title), labels, censored_rows, legend))

    def _censored(self, span: Span) -> Span:
        return restyled(span, self.censor(text_of(span)))

    def _all_censored(self, spans: Spans) -> Spans:
        return [self._censored(span) for span in spans]


def document_for(result: object) -> Document:
    """Return a document for Markdown or a notebook, where the result's own paths stay whole."""
    subjects = _subjects_of(result)
    if not subjects:
        return Document(None)
    manifests = [subject for subject in subjects if isinstance(subject, Manifest)]
    paths = [subject.path for subject in subjects]
    for manifest in manifests:
        paths += [file.path for file in manifest.files]
    may_have_graph = not manifests or has_graph(manifests)
    return Document(FolderCensor(may_have_graph, kept=paths))


def has_graph(manifests: Iterable[Manifest]) -> bool:
    """Return whether any of these checkpoints is a graph, whose names look like paths."""
    return any(declared(item.format).convention is ConventionName.ONNX for item in manifests)


def _has_text(rows: Iterable[Spans], column: int) -> bool:
    return any(text_of(row[column]) for row in rows if len(row) > 1)


def _subjects_of(result: object) -> list[Any]:
    """Return the manifests, or a run's saves, that a result is about.

    They are found by attribute, since to import every command's result would slow a listing.
    """
    if hasattr(result, "path"):
        return [result]
    parts = [getattr(result, name) for name in ("manifest", "a", "b") if hasattr(result, name)]
    parts += getattr(result, "checkpoints", ())
    subjects = []
    for part in parts:
        subjects += _subjects_of(part)
    return subjects
