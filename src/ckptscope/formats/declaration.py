"""Defines `Format`, in which a reader declares all that the rest of ckptscope knows of it."""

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
        has_values: Whether its tensors have values, as against only names and shapes.
        has_shard_index: Whether a JSON file beside the shards may list them.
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
    has_values: bool = True
    has_shard_index: bool = False
    has_text_metadata: bool = False
    holds_trainer_state: bool = False
    convention: ConventionName = ConventionName.PYTORCH
