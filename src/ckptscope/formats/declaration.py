"""Defines `Format`, in which a reader declares all that the rest of ckptscope knows of it."""

import re
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.probe import Probe

LookAlike = tuple[bytes, str, str]  # a pattern for the first bytes, what the file is, a remedy


class ConventionName(StrEnum):
    """Whose names, axis orders and settings a format has: a module of `model.conventions`."""

    PYTORCH = "pytorch"
    LLAMA_CPP = "llama_cpp"
    ONNX = "onnx"
    FLAX = "flax"
    KERAS = "keras"
    TFLITE = "tflite"


class Format(NamedTuple):
    """A file format: how to recognise and read it, and what its files can hold.

    Attributes:
        name: As results show it.
        extensions: Those that its files usually have, in lower case.
        recognises: Says whether a file has this format, by its content alone.
        read: Fills a `Contents` from a file's headers. It may raise DamageError.
        describe: Gives labelled lines about the file, for `inspect`.
        look_alikes: Related formats that aren't read: a pattern for the first bytes, what such a
            file is, and a remedy.
        found_in_folders: Whether a folder is searched for it. If not, it must be named.
        own_names: A pattern for the names that only its files have, where its extensions don't
            tell. A folder's search looks inside the other files with those extensions.
        is_second_choice: Whether a folder's main checkpoint has this format only if there is no
            other, since people publish it beside the weights that it was ported from.
        has_values: Whether its tensors have values, rather than only names and shapes.
        may_compress: Whether its data may be compressed, so that only reading it shows a cut.
        has_shard_index: Whether a JSON file beside the shards may list them.
        name_for_indexed: Gives a tensor's name, from the one that such an index has for it.
        has_text_metadata: Whether its metadata is text, which a conversion carries over.
        holds_trainer_state: Whether trainers save optimizers and counters in it.
        convention: Whose names, axis orders and settings it has.
    """

    name: str
    extensions: tuple[str, ...] = ()
    recognises: Callable[[Probe], bool] = lambda probe: False
    read: Callable[[Probe, Contents], None] = lambda probe, contents: None
    describe: Callable[[Manifest], Iterable[tuple[str, str]]] = lambda manifest: ()
    look_alikes: tuple[LookAlike, ...] = ()
    found_in_folders: bool = True
    own_names: str = ""
    is_second_choice: bool = False
    has_values: bool = True
    may_compress: bool = False
    has_shard_index: bool = False
    name_for_indexed: Callable[[str], str] = lambda name: name
    has_text_metadata: bool = False
    holds_trainer_state: bool = False
    convention: ConventionName = ConventionName.PYTORCH

    def is_named_by(self, name: str) -> bool:
        """Return whether a file's name implies this format, given that its extension matches."""
        return not self.own_names or re.fullmatch(self.own_names, name) is not None
