"""Prints the result of `show`: one tensor's values, as NumPy prints an array."""

import sys

import numpy as np

from ckptscope.commands.show import EDGE, Excerpt
from ckptscope.core.formatting import shape_text
from ckptscope.views.text.screen import Screen, bold


def print_excerpt(screen: Screen, excerpt: Excerpt) -> None:
    """Print a tensor's name, dtype and shape, and then its values."""
    values = excerpt.values
    if values is None:
        return
    facts = f" · {excerpt.dtype} · {shape_text(excerpt.shape)}"
    if excerpt.slice:
        facts += f" · [{excerpt.slice}]"
    screen.line(bold(excerpt.name), facts)

    threshold = sys.maxsize
    if excerpt.abridged:
        # Only the edges were read. NumPy puts its "..." in place of one repeated item between them.
        threshold = 0
        edges_and_filler = [*range(EDGE), EDGE - 1, *range(EDGE, 2 * EDGE)]
        for axis, size in enumerate(excerpt.slice_shape):
            if size > 2 * EDGE:
                values = values.take(edges_and_filler, axis)
    text = np.array2string(values, screen.width or 100, threshold=threshold, edgeitems=EDGE)
    for line in text.split("\n"):
        screen.line(line)
