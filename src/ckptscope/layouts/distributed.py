"""The layout of `torch.distributed.checkpoint`: a `.metadata` file, and each rank's `.distcp`.

The PyTorch reader reads the metadata, which names the other files.
"""

import re
from collections.abc import Sequence

from ckptscope.core.errors import NotFoundError
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import format_named, names_beside
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.sources.location import Location

_NAME = re.compile(r"(__\d+)?\.metadata|.*\.distcp")


class Distributed(Layout):
    """All such files in one folder."""

    def claims_name(self, name: str) -> bool:
        """Return whether a file is named as the metadata, or as a rank's data."""
        return _NAME.fullmatch(name) is not None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return all but the first of each folder's files of this layout."""
        secondary = set()
        folders_seen = set()
        for path in names:
            parent, _, name = path.rpartition("/")
            if not self.claims_name(name):
                continue
            if parent in folders_seen:
                secondary.add(path)
            folders_seen.add(parent)
        return secondary

    def read(self, reading: Reading) -> Contents | None:
        """Read the `.metadata` beside a rank's file; None for any other file."""
        part = reading.file
        if not part.name.endswith(".distcp"):
            return None
        names = [name for name in names_beside(part) if name.endswith(".metadata")]
        metadata = part.beside(min(names, default=".metadata"))
        try:
            return reading.files.read(metadata)
        except NotFoundError:
            return _without_metadata(part)


def _without_metadata(part: Location) -> Contents:
    contents = Contents(str(part))
    contents.format = format_named(".pt")
    contents.partial = True
    message = f"{part} is part of a distributed checkpoint whose .metadata file is missing"
    contents.report("missing-file", message, "copy it too; `cp *` leaves hidden files behind")
    return contents


LAYOUT = Distributed()
