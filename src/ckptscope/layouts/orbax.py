"""The layout of an Orbax checkpoint: a folder, for which its `_METADATA` stands."""

import posixpath
from collections.abc import Sequence

from ckptscope.core.errors import NotFoundError
from ckptscope.formats.contents import Contents
from ckptscope.formats.orbax.format import FORMAT, METADATA, UNFINISHED
from ckptscope.formats.registry import claimed_by_name
from ckptscope.layouts.files import without_index
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.sources.location import Location

_OWN_FILES = (METADATA, "manifest.ocdbt", "_sharding")  # the first that is there stands for all


class Orbax(Layout):
    """A folder with one of Orbax's top-level files, and its arrays or its database."""

    def claims_name(self, name: str) -> bool:
        """Return whether Orbax has such a file at the top of a checkpoint."""
        return name in _OWN_FILES

    def place_of(self, file: Location) -> Location | None:
        """Return the checkpoint's folder."""
        return file.parent if self.claims_name(file.name) else None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return a checkpoint folder's files, except its main one and any other checkpoints."""
        own = [path for path in names if self.claims_name(posixpath.basename(path))]
        own.sort(key=lambda path: _OWN_FILES.index(posixpath.basename(path)))
        chosen: dict[str, str] = {}  # by what the paths in its folder start with
        for path in own:
            start = path.removesuffix(posixpath.basename(path))
            if "ocdbt.process_" not in start:  # each process has a database of its own
                chosen.setdefault(start, path)
        starts = tuple(chosen)
        inside = (path for path in names if path.startswith(starts) and not claimed_by_name(path))
        return set(inside) - set(chosen.values())

    def read(self, reading: Reading) -> Contents | None:
        """Read the checkpoint, given one of the files at its top; None for any other file."""
        if not self.claims_name(reading.file.name):
            return None
        folder = reading.place = reading.file.parent
        try:
            contents = reading.files.read(folder.child(METADATA))
        except NotFoundError:
            contents = _without_metadata(folder)
        contents.label = str(folder)
        if UNFINISHED in contents.label:
            message = f"{folder} is a save that Orbax never finished, and won't restore"
            hint = f"take an earlier step; to read it anyway, rename it without {UNFINISHED}"
            contents.report("truncated", message, hint)
        return contents


def _without_metadata(folder: Location) -> Contents:
    message = f"{folder} is an Orbax checkpoint with no {METADATA}, which holds its tree"
    hint = "copy the whole folder; or, if an early Orbax wrote it, restore it and save it again"
    return without_index(folder, FORMAT.name, message, hint)


LAYOUT = Orbax()
