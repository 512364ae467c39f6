"""A screen that keeps what a text view prints as blocks, for Markdown and HTML to lay out."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from ckptscope.model.words import plural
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
    def __init__(self) -> None:
        super().__init__(io.StringIO())
        self.blocks: list[Block] = []
        self._verbatim: Verbatim | None = None

    def line(self, *spans: Span) -> None:
        if self._verbatim:
            self._verbatim.lines.append(spans)
        elif any(text_of(span).strip() for span in spans):
            first = text_of(spans[0])
            lead = restyled(spans[0], first.lstrip().removeprefix("- "))
            self.blocks.append(Line([lead, *spans[1:]], first.startswith("  ")))

    def facts(self, facts: Facts, indent: str = "") -> None:
        self.blocks += [FactList(facts)] if facts else []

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
        shown, more = list(islice(rows, _MOST_ROWS)), sum(1 for _ in rows)
        used = [
            at
            for at in range(len(titles))
            if any(len(row) > 1 and text_of(row[at]) for row in shown)
        ]
        cells = [row if len(row) == 1 else [row[at] for at in used] for row in shown]
        if used:
            self.blocks.append(
                Table(
                    [titles[at] for at in used],
                    [right[at] for at in used],
                    cells + [[dim(plural(more, "more row"))]] * bool(more),
                )
            )
        return True
