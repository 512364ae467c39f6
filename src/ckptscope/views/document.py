"""A screen that keeps what a text view prints as blocks, for Markdown and HTML to lay out.

Those are made to be sent on, so secrets are masked on their way in.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural
from ckptscope.views.secrets import mask_by_look, masked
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

    def shown(self, key: str, value: Any) -> Any:
        return masked(key, value)

    def line(self, *spans: Span) -> None:
        spans = _masked_spans(spans)
        if self._verbatim:
            self._verbatim.lines.append(spans)
        elif any(text_of(span).strip() for span in spans):
            first = text_of(spans[0])
            lead = restyled(spans[0], first.lstrip().removeprefix("- "))
            self.blocks.append(Line([lead, *spans[1:]], first.startswith("  ")))

    def facts(self, facts: Facts, indent: str = "") -> None:
        if facts:
            self.blocks.append(FactList([(label, _masked_span(value)) for label, value in facts]))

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
        shown = list(map(_masked_spans, islice(rows, _MOST_ROWS)))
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


def _masked_span(span: Span) -> Span:
    return restyled(span, mask_by_look(text_of(span)))


def _masked_spans(spans: Spans) -> tuple[Span, ...]:
    return tuple(map(_masked_span, spans))
