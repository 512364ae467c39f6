"""Prints the result of `tokens`: any chat prompt, and then each token above its id."""

from collections.abc import Iterator

from ckptscope.commands.tokens import Tokens
from ckptscope.core.formatting import plural
from ckptscope.views.text.screen import Screen, bold, dim, text_of, width_of

_WIDTH_IN_PIPE = 100
_GAP = "  "

Cell = tuple[str, str]  # a token and its id, padded to one width


def print_tokens(screen: Screen, tokens: Tokens) -> None:
    """Print the count, the prompt if a template made one, and the tokens in rows that fit."""
    counts = [plural(len(tokens.ids), "token")]
    for count, side in zip(tokens.added, ("before", "after"), strict=True):
        if count:
            counts.append(f"{count:,} added {side} the text")
    screen.text(bold(" · ".join(counts)))
    if tokens.is_chat:
        screen.line()
        print_prompt(screen, tokens.text)

    for row in _rows(tokens, screen.width or _WIDTH_IN_PIPE):
        screen.line()
        screen.line(_GAP.join(token for token, _ in row))
        screen.line(dim(_GAP.join(number for _, number in row)))
    if tokens.ids_in_transformers is not None:
        screen.line()
        others = " ".join(map(str, tokens.ids_in_transformers))
        screen.text(f"transformers 5 ignores tokenizer.json's splitting rules, and gives: {others}")


def print_prompt(screen: Screen, prompt: str) -> None:
    """Print a prompt with each line's end spelled out, since those are tokens too."""
    *whole_lines, last_line = prompt.split("\n")
    for line in whole_lines:
        screen.line(line, dim("\\n"))
    if last_line:
        screen.line(last_line)


def _rows(tokens: Tokens, width: int) -> Iterator[list[Cell]]:
    row: list[Cell] = []
    used = 0
    for token, number in zip(tokens.tokens, tokens.ids, strict=True):
        shown = text_of(f"'{token}'" if " " in token else token)
        room = max(width_of(shown), len(str(number)))
        if row and used + room > width:
            yield row
            row, used = [], 0
        row.append((shown + " " * (room - width_of(shown)), str(number).ljust(room)))
        used += room + len(_GAP)
    if row:
        yield row
