"""Says how each library's entries are made."""

from collections.abc import Callable
from typing import NamedTuple

from tables import diffusers_entries, transformers_entries


class Maker(NamedTuple):
    """The functions that make one library's entries.

    Attributes:
        classes: Returns the class that each entry is made of, by the entry's name.
        entry: Returns a class's entry, why it has gaps, and the other classes that it uses.
        common: Returns the entry for what all the classes share.
    """

    classes: Callable
    entry: Callable
    common: Callable


LIBRARIES = {
    "transformers": Maker(
        transformers_entries.config_classes,
        transformers_entries.make_entry,
        transformers_entries.common_entry,
    ),
    "diffusers": Maker(
        diffusers_entries.model_classes,
        diffusers_entries.make_entry,
        diffusers_entries.common_entry,
    ),
}
