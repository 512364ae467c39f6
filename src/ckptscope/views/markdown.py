"""A document as GitHub's Markdown. Text from a file can make no link, tag, mention or cell."""

import re
from collections.abc import Sequence

from ckptscope.views.document import Block, FactList, Grid, Line, Spans, Table, Verbatim
from ckptscope.views.text.screen import Span, Styled, text_of

_SPECIAL = re.compile(
    r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=/|\w+:)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )"
)
_MENTION_BREAK = "&#8203;"  # a space of no width


def markdown(blocks: Sequence[Block]) -> str:
    parts: list[str] = []
    for before, block in zip([None, *blocks], blocks, strict=False):
        continues_list = isinstance(block, Line) and block.is_item and isinstance(before, Line)
        parts += ["\n" if continues_list else "\n\n", _block(block)]
    return "".join(parts[1:]) + "\n"


def _block(block: Block) -> str:
    match block:
        case Line(spans, is_item):
            return "- " * is_item + _inline(spans)
        case FactList(facts):
            return "\n".join(
                f"- **{_escaped(label)}** {_inline([value])}"
                if label
                else f"  - {_inline([value])}"
                for label, value in facts
            )
        case Table(titles, right, rows):
            lines = [
                list(map(_escaped, titles)),
                ["--:" if is_right else ":--" for is_right in right],
            ]
            lines += [
                [_inline([cell]) for cell in row] + [""] * (len(titles) - len(row)) for row in rows
            ]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        case Grid(title, labels, cells, legend):
            margin, size = max(map(len, (title, *cells))) + 2, max(map(len, labels)) + 1
            head = title.ljust(margin) + "".join(label.ljust(size) for label in labels)
            body = (
                name.ljust(margin) + " ".join(text_of(cell) * (size - 1) for cell in row)
                for name, row in cells.items()
            )
            return _fenced([head, *body, legend])
        case Verbatim(spans_by_line):
            return _fenced(["".join(map(text_of, spans)) for spans in spans_by_line])


def _fenced(lines: Sequence[str]) -> str:
    text = "\n".join(text_of(line).rstrip() for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _inline(spans: Spans) -> str:
    def marked(span: Span) -> str:
        text = _escaped(text_of(span))
        is_bold = isinstance(span, Styled) and "bold" in span.style and text.strip()
        return text.replace(text.strip(), f"**{text.strip()}**", 1) if is_bold else text

    return re.sub(" +", " ", "".join(map(marked, spans))).strip()


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text).replace("@", f"@{_MENTION_BREAK}")
