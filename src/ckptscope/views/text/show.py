"""The view of `show`."""

import sys

import numpy as np

from ckptscope.commands.show import EDGE, Excerpt
from ckptscope.core.formatting import shape_text
from ckptscope.views.text.screen import Screen, bold


def print_excerpt(screen: Screen, excerpt: Excerpt) -> None:
    values = excerpt.values
    if values is None:
        return
    sliced = f" · [{excerpt.slice}]" if excerpt.slice else ""
    screen.line(bold(excerpt.name), f" · {excerpt.dtype} · {shape_text(excerpt.shape)}{sliced}")
    for axis, size in enumerate(excerpt.slice_shape if excerpt.abridged else ()):
        if size > 2 * EDGE:  # NumPy puts its "..." in place of this repeated item
            values = values.take([*range(EDGE), *range(EDGE - 1, 2 * EDGE)], axis)
    threshold = 0 if excerpt.abridged else sys.maxsize
    text = np.array2string(values, screen.width or 100, threshold=threshold, edgeitems=EDGE)
    for line in text.split("\n"):
        screen.line(line)
