"""The layout of `torch.distributed.checkpoint`: a `.metadata` file, and each rank's `.distcp`.

The PyTorch reader reads the metadata, which names the other files.
"""

import posixpath
import re
from collections.abc import Sequence

from ckptscope.core.errors import NotFoundError
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import format_named, names_beside, without_index
from ckptscope.layouts.layout import Layout, Reading, all_but_first
from ckptscope.sources.location import Location

_NAME = re.compile(r"(__\d+)?\.metadata|.*\.distcp")
# accelerate and Trainer put the model and the optimizer in a folder each, beside their other files.
_PART_OF_SAVE = r"(pytorch_model_fsdp|optimizer)_\d+"


class Distributed(Layout):
    """The metadata and the ranks' data files in one folder."""

    def claims_name(self, name: str) -> bool:
        """Return whether a file is named as the metadata, or as a rank's data."""
        return _NAME.fullmatch(name) is not None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return all but the first of each folder's files of this layout."""
        own = [path for path in names if self.claims_name(posixpath.basename(path))]
        return all_but_first(own, posixpath.dirname)

    def place_of(self, file: Location) -> Location | None:
        """Return the folder, if it is one of accelerate's. Any other goes by its metadata."""
        if self.claims_name(file.name) and re.fullmatch(_PART_OF_SAVE, file.parent.name):
            return file.parent
        return None

    def read(self, reading: Reading) -> Contents | None:
        """Read the checkpoint, given any of its files; None for any other file."""
        file = reading.file
        if not self.claims_name(file.name):
            return None
        reading.place = self.place_of(file) or file
        if file.name.endswith(".metadata"):
            return _as_saved_by_ranks(reading.contents, file, reading)
        names = [name for name in names_beside(file) if name.endswith(".metadata")]
        metadata = file.beside(min(names, default=".metadata"))
        try:
            return _as_saved_by_ranks(reading.files.read(metadata), metadata, reading)
        except NotFoundError:
            return _without_metadata(file)


def _as_saved_by_ranks(contents: Contents, metadata: Location, reading: Reading) -> Contents:
    """Return what the reader found, with the layout named, and Megatron's layers unstacked."""
    from ckptscope.layouts.ranks.files import drop_note_on_own_classes
    from ckptscope.layouts.ranks.megatron_dist import as_megatron_model, is_from_megatron

    if is_from_megatron(contents):
        contents = as_megatron_model(contents, metadata, reading.files)
        contents.details["layout"] = "Megatron torch_dist"
    elif "ranks" in contents.details:
        contents.details["layout"] = "torch.distributed.checkpoint"
    if "layout" in contents.details:
        drop_note_on_own_classes(contents)
    return contents


def _without_metadata(part: Location) -> Contents:
    message = f"{part} is part of a distributed checkpoint whose .metadata file is missing"
    hint = "copy it too; `cp *` leaves hidden files behind"
    return without_index(part, format_named(".pt"), message, hint)


LAYOUT = Distributed()
