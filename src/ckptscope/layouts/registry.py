"""Lists the layouts, and finds the one that a file or a folder has."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module

from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Composite, Layout, Reading
from ckptscope.sources.location import Location

# Each module has a `LAYOUT`. The first that recognises a file or a folder takes it.
_MODULES = (
    "config",
    "orbax",
    "named_indexes",
    "distributed",
    "ranks.zero",
    "ranks.megatron",
    "ranks.consolidated",
    "ranks.hf_writer",
    "indexed_shards",
    "numbered_shards",
    "ranks.rank_files",
    "graph_data",
    "single_file",  # it takes any file, so only layouts of folders come after it
    "pipelines",
    "graph_folders",
)
# Few targets have these layouts, so each is imported only for a path that has this pattern.
_PATH_PATTERNS = {
    "orbax": r"(_METADATA|\.ocdbt|_sharding)$",
    "named_indexes": r"(\.data-\d+-of-\d+|\.meta|saved_model\.pb|\.weights\.h5)$",
    "ranks.zero": r"_states\.pt",
    "ranks.megatron": r"mp_rank_",
    "ranks.consolidated": r"consolidated\.\d",
    "ranks.hf_writer": r"shard-\d",
    "ranks.rank_files": r"\.(pth?|bin|ckpt)$",
}


def layouts(paths: Iterable[object] | None = None) -> Iterator[Layout]:
    """Yield the layouts in order: all, or those that these paths may have.

    Each is imported when its turn comes.
    """
    lines = "\n".join(map(str, paths or ()))
    for module in _MODULES:
        if (
            paths is None
            or module not in _PATH_PATTERNS
            or re.search(_PATH_PATTERNS[module], lines, re.M)
        ):
            yield _layout_in(module)


def place_of(file: Location) -> Location:
    """Return the path that a checkpoint goes by, given the file that a folder's search found."""
    for layout in layouts([file]):
        if place := layout.place_of(file):
            return place
    return file


def read_checkpoint(reading: Reading) -> Contents:
    """Read the headers of the whole checkpoint that a file belongs to.

    Raises:
        AccessError: A file can't be opened. Damage ends up in the findings instead.
    """
    for layout in layouts([reading.file]):
        contents = layout.read(reading)
        if contents is not None:
            return contents
    raise AssertionError("the layout of a single file takes any file")


def find_composite(folder: Location, main: Sequence[Location]) -> Composite | None:
    """Return a folder's components, or None if it isn't one model that is made of several."""
    for layout in layouts(main):
        composite = layout.composite(folder, main)
        if composite is not None:
            return composite
    return None


@cache
def _layout_in(module: str) -> Layout:
    layout: Layout = import_module(f"{__package__}.{module}").LAYOUT
    return layout
