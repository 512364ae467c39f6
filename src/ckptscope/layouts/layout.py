"""What a layout is: one way in which files make up a checkpoint."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ckptscope.core.findings import Finding
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import OpenFiles
from ckptscope.sources.location import Location


class Reading:
    """A request to read the checkpoint that a file belongs to.

    Attributes:
        file: The file that was named, or that was found in a folder.
        place: The path that the checkpoint goes by. A layout may set it, as `place_of` has it.
        files: Reads files, and keeps them open for their values.
        was_discovered: Whether a folder's search gave it, so that no other file stands for it.
        trust_config: Whether a config may run its code.
        settings_suffice: Whether a config will do though its model can't be built.
    """

    def __init__(
        self,
        file: Location,
        files: OpenFiles,
        *,
        was_discovered: bool = False,
        trust_config: bool = False,
        settings_suffice: bool = False,
    ) -> None:
        self.file = file
        self.place = file
        self.files = files
        self.was_discovered = was_discovered
        self.trust_config = trust_config
        self.settings_suffice = settings_suffice

    @cached_property
    def contents(self) -> Contents:
        """What the file holds by itself. It is read once, however many layouts ask."""
        return self.files.read(self.file)


class Composite(NamedTuple):
    """A folder whose model is made of components, each of which is a checkpoint by itself.

    Attributes:
        folder: The folder.
        components: The file that stands for each component, by the name that its tensors get.
        is_pipeline: Whether each component has a config of its own. Else they share the folder's.
        absent: The components that the folder should have, and whose weights it lacks.
        other_configs: The config file of each component that has settings and no weights.
        tokenizer_configs: Where each component that is a tokenizer has its config.
        settings: Those of the whole, such as a pipeline's class.
        faults: What is wrong with the files that list the components.
    """

    folder: Location
    components: Mapping[str, Location]
    is_pipeline: bool = False
    absent: Sequence[str] = ()
    other_configs: Mapping[str, Location] = {}
    tokenizer_configs: Mapping[str, Location] = {}
    settings: Mapping[str, Any] = {}
    faults: Sequence[Finding] = ()

    def component_of(self, path: str) -> str | None:
        """Return the component that a dotted path names, or is inside."""
        enclosing = [name for name in self.components if f"{path}.".startswith(f"{name}.")]
        return max(enclosing, key=len, default=None)  # `model.fp16` and `model` may both exist

    def component_in(self, file: Location) -> str | None:
        """Return the component whose weights a file holds, in whichever variant."""
        for name, taken in self.components.items():
            if file == taken or (self.is_pipeline and file.parent == taken.parent):
                return name
        return None


class Layout:
    """Recognises a set of files, and assembles it into one checkpoint.

    This class recognises nothing. A layout overrides the methods that it needs, and its module
    has an instance as `LAYOUT`, which `registry.py` lists.
    """

    def claims_name(self, name: str) -> bool:
        """Return whether a file's name says that it is this layout's, where no format claims it."""
        return False

    def place_of(self, file: Location) -> Location | None:
        """Return the path that a file's checkpoint goes by, where none of its files stands for it.

        That is a folder, or a name with `*` for each rank's number.
        """
        return None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return those of a folder's files that another one stands for.

        A folder's search skips these, and so finds each checkpoint once.

        Args:
            folder: The folder that is searched.
            names: The paths from there that no earlier layout took away, in natural order.
        """
        return set()

    def read(self, reading: Reading) -> Contents | None:
        """Read the whole checkpoint that a file belongs to; return None if it isn't this layout's.

        Damage goes into the contents' findings. This is called for every file that is opened, so
        decline by its name where possible: over HTTP each read costs a request.
        """
        return None

    def composite(self, folder: Location, main: Sequence[Location]) -> Composite | None:
        """Return the components of a folder that is one model in this layout, or else None.

        Args:
            folder: The target.
            main: The candidates for its main checkpoint.
        """
        return None


def all_but_first(paths: Iterable[str], group_of: Callable[[str], Hashable | None]) -> set[str]:
    """Return the paths that are not the first of their group. A group of None is ignored."""
    later = set()
    groups_seen = set()
    for path in paths:
        group = group_of(path)
        if group is None:
            continue
        if group in groups_seen:
            later.add(path)
        groups_seen.add(group)
    return later
