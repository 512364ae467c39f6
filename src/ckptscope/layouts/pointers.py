"""Reads the files in which DeepSpeed, Megatron and verl name a run's newest save."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.core.errors import AccessError, DamageError
from ckptscope.sources.location import Location

# Each file, with what a save's folder may have before the name that it gives.
_PREFIXES = {"latest": "", "latest_checkpointed_iteration.txt": "(iter_0*|global_step_)?"}
_LONGEST_NAME = 255


class Pointer(NamedTuple):
    """A file that names the newest of the saves beside it."""

    file: Location
    name: str

    def leads_to(self, path: str) -> bool:
        """Return whether a path from its folder is inside the save that it names."""
        return re.match(f"{_PREFIXES[self.file.name]}{re.escape(self.name)}/", path) is not None


def pointers_in(folder: Location) -> Iterator[Pointer]:
    """Yield a folder's readable pointer files."""
    for file in map(folder.child, _PREFIXES):
        try:
            data = file.read()
        except (AccessError, DamageError):
            continue
        yield Pointer(file, data[:_LONGEST_NAME].decode(errors="replace").strip())
