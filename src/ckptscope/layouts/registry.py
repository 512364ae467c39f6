"""Lists the layouts, and finds the one that a file or a folder has."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module

from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Composite, Layout, Reading
from ckptscope.sources.location import Location

# Each module has a `LAYOUT`. The first that recognises a file or a folder takes it.
_MODULES = (
    "config",
    "distributed",
    "indexed_shards",
    "numbered_shards",
    "graph_data",
    "single_file",  # it takes any file, so only layouts of folders come after it
    "pipelines",
    "graph_folders",
)


def layouts() -> Iterator[Layout]:
    """Yield the layouts in order. Each is imported when its turn comes."""
    return map(_layout_in, _MODULES)


def read_checkpoint(reading: Reading) -> Contents:
    """Read the headers of the whole checkpoint that a file belongs to.

    Raises:
        AccessError: A file can't be had. Damage ends up in the findings instead.
    """
    for layout in layouts():
        contents = layout.read(reading)
        if contents is not None:
            return contents
    raise AssertionError("the layout of a single file takes any file")


def find_composite(folder: Location, main: Sequence[Location]) -> Composite | None:
    """Return a folder's components, or None if it isn't one model that is made of several."""
    for layout in layouts():
        composite = layout.composite(folder, main)
        if composite is not None:
            return composite
    return None


@cache
def _layout_in(module: str) -> Layout:
    layout: Layout = import_module(f"{__package__}.{module}").LAYOUT
    return layout
