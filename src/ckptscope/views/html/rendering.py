"""Templates, which escape whatever they are given."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ckptscope.views.document import Block
from ckptscope.views.text.screen import Styled, text_of

_FOLDER = Path(__file__).parent
_SHADES = {
    "·": "equal",
    "░": "level-0",
    "▒": "level-1",
    "▓": "level-2",
    "█": "level-3",
    "!": "unknown",
}


def render(template: str, censor: Callable[[str], str] = str, **values: Any) -> str:
    """Every text passes through `censor`."""
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {
        "text": lambda span: censor(text_of(span)),
        "classes": lambda span: span.style if isinstance(span, Styled) else "",
        "kind": lambda block: type(block).__name__,
        "shade": lambda span: _SHADES.get(text_of(span), ""),
    }
    return environment.get_template(template).render(values)


def source_of(*names: str) -> str:
    return "".join((_FOLDER / name).read_text("utf-8") for name in names)


def notebook_html(blocks: Sequence[Block]) -> str:
    return render("notebook.html", blocks=blocks, styles=source_of("blocks.css"))
