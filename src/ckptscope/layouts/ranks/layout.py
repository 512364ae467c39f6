"""What the layouts of saves by several ranks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from ckptscope.core.findings import Severity, finding
from ckptscope.core.formatting import clip
from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Layout, Reading, all_but_first
from ckptscope.layouts.pointers import pointers_in
from ckptscope.layouts.ranks.files import drop_note_on_own_classes
from ckptscope.sources.location import Location


class RankLayout(Layout, ABC):
    """A folder's search gives the whole save. A file that is named gives what that rank holds."""

    @abstractmethod
    def save_of(self, file: Location) -> Location | None:
        """Return the path of the save that a file's name puts it in, if it is this layout's."""

    @abstractmethod
    def gather(self, reading: Reading, merged: Contents) -> None:
        """Read every rank into `merged`. Raise DamageError if they can't be put together."""

    @abstractmethod
    def report_part(self, reading: Reading) -> None:
        """Say in the contents of one file, which is read alone, what it is a part of."""

    def place_of(self, file: Location) -> Location | None:
        """Return the path of a file's save."""
        return self.save_of(file)

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return all but the first file of each save."""
        return all_but_first(names, lambda name: self.save_of(folder.child(name)))

    def read(self, reading: Reading) -> Contents | None:
        """Read the whole save, or the one file that was named; None for another layout's file."""
        place = self.save_of(reading.file)
        if place is None:
            return None
        if not reading.was_discovered:
            self.report_part(reading)
            return reading.contents
        reading.place = place
        merged = Contents(str(place))
        with merged.surviving_damage():
            self.gather(reading, merged)
        merged.finish()
        drop_note_on_own_classes(merged)
        _report_stale_pointer(place, merged)
        return merged


def _report_stale_pointer(place: Location, merged: Contents) -> None:
    """Report that the run's newest save is absent, so that this one isn't taken for it."""
    for pointer in pointers_in(place.parent):
        if pointer.leads_to(f"{place.name}/"):
            continue
        paths, _ = place.parent.walk()
        if not any(map(pointer.leads_to, paths)):
            message = f"{pointer.file} names {clip(pointer.name, 60)!r} as the newest save"
            merged.report("stale-pointer", f"{message}, and that is absent")


def report_one_rank(contents: Contents, save: str, folder: Location, pieces: Iterable[str]) -> None:
    """Report that a file is one part of a save.

    Args:
        contents: What the file holds.
        save: The save, in words, such as `a Megatron save by 4 ranks`.
        folder: What to name for all of it.
        pieces: The file's tensors that may not be whole. With none, this is only a note.
    """
    message = f"it is one file of {save}"
    hint = f"name the folder, {folder}, for the whole save"
    if names := list(pieces):
        message += ", and holds only pieces of its tensors"
    found = finding("one-rank", message, hint, names, path=contents.label)
    if not names:
        found = found._replace(severity=Severity.NOTE)
    contents.findings.append(found)
