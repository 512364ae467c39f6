"""Fills in the HTML templates, which escape whatever they are given."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ckptscope.views.document import Block
from ckptscope.views.text.screen import style_of, text_of

_FOLDER = Path(__file__).parent
_CLASS_BY_SHADE = {
    "·": "equal",
    "░": "level-0",
    "▒": "level-1",
    "▓": "level-2",
    "█": "level-3",
    "!": "unknown",
}


def render(template: str, censor: Callable[[str], str] = str, **values: Any) -> str:
    """Return a template filled in with these values, whose every text passes through `censor`."""
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {
        "text": lambda span: censor(text_of(span)),
        "classes": style_of,
        "kind": lambda block: type(block).__name__,
        "shade": lambda span: _CLASS_BY_SHADE.get(text_of(span), ""),
    }
    return environment.get_template(template).render(values)


def source_of(*names: str) -> str:
    """Return the text of these style sheets or scripts, joined."""
    return "".join((_FOLDER / name).read_text("utf-8") for name in names)


def notebook_html(blocks: Sequence[Block]) -> str:
    """Return the blocks as a fragment of HTML that carries its own styles."""
    return render("notebook.html", blocks=blocks, styles=source_of("blocks.css"))
