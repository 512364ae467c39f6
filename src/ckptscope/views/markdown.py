"""Writes a document as GitHub's Markdown.

Text from a file can make no link, tag, mention or cell.
"""

import re
from collections.abc import Iterator, Sequence

from ckptscope.views.document import Block, FactList, Grid, Line, Spans, Table, Verbatim
from ckptscope.views.text.screen import Span, style_of, text_of

_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>|&~\#!$]
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore, unless it is inside a word
    | :(?=/|\w+:) | (?<=www)\.     # a bare link, or an emoji's name
    | ^[-+=] | (?<=\d)[.)](?=[ ])  # a list's marker, or a heading's underline
    """,
    re.VERBOSE,
)
_ZERO_WIDTH_SPACE = "&#8203;"


def markdown(blocks: Sequence[Block]) -> str:
    """Return the blocks as Markdown."""
    parts: list[str] = []
    previous = None
    for block in blocks:
        continues_list = isinstance(previous, Line) and isinstance(block, Line) and block.is_item
        if previous is not None and not continues_list:
            parts.append("")
        parts.append(_block(block))
        previous = block
    return "\n".join(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case Line(is_item=True):
            return f"- {_inline(block.spans)}"
        case Line():
            return _inline(block.spans)
        case FactList():
            return "\n".join(_fact(label, value) for label, value in block.facts)
        case Table():
            return "\n".join(f"| {' | '.join(cells)} |" for cells in _table_rows(block))
        case Grid():
            return _fenced(list(_grid_lines(block)))
        case Verbatim():
            return _fenced(["".join(map(text_of, spans)) for spans in block.lines])


def _fact(label: str, value: Span) -> str:
    if label:
        return f"- **{_escaped(label)}** {_inline([value])}"
    return f"  - {_inline([value])}"


def _table_rows(table: Table) -> Iterator[list[str]]:
    yield [_escaped(title) for title in table.titles]
    yield ["--:" if is_right else ":--" for is_right in table.right_aligned]
    for row in table.rows:
        blanks = [""] * (len(table.titles) - len(row))
        yield [_inline([cell]) for cell in row] + blanks


def _grid_lines(grid: Grid) -> Iterator[str]:
    margin = max(map(len, (grid.title, *grid.rows))) + 2
    cell_width = max(map(len, grid.labels))
    yield grid.title.ljust(margin) + " ".join(label.ljust(cell_width) for label in grid.labels)
    for name, shades in grid.rows.items():
        yield name.ljust(margin) + " ".join(text_of(shade) * cell_width for shade in shades)
    yield grid.legend


def _fenced(lines: Sequence[str]) -> str:
    """Return a code block, whose fence is longer than any run of backticks in it."""
    text = "\n".join(text_of(line).rstrip() for line in lines)
    longest_run = max(map(len, re.findall(r"`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"


def _inline(spans: Spans) -> str:
    text = "".join(map(_emphasized, spans))
    return re.sub(" +", " ", text).strip()


def _emphasized(span: Span) -> str:
    text = _escaped(text_of(span))
    words = text.strip()  # Markdown allows no space just inside the asterisks
    if words and "bold" in style_of(span):
        return text.replace(words, f"**{words}**", 1)
    return text


def _escaped(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", text)
    return text.replace("@", f"@{_ZERO_WIDTH_SPACE}")  # no backslash stops a mention
