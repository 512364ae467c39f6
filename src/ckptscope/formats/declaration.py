"""What a format says of itself. Nothing outside `formats` knows a format by its name."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.probe import Probe


class ConventionName(StrEnum):
    """Whose names, axis orders and settings a format has: a module of `model.conventions`."""

    PYTORCH = "pytorch"
    LLAMA_CPP = "llama_cpp"
    ONNX = "onnx"


class Format(NamedTuple):
    name: str
    extensions: tuple[str, ...] = ()
    recognises: Callable[[Probe], bool] = lambda probe: False  # by content alone
    read: Callable[[Probe, Contents], None] = lambda probe, contents: None
    # For `inspect`: labelled lines about the file.
    describe: Callable[[Manifest], Iterable[tuple[str, str]]] = lambda manifest: ()
    # A pattern for the first bytes of a relative that isn't read, what it is, and a remedy.
    look_alikes: tuple[tuple[bytes, str, str], ...] = ()
    found_in_folders: bool = True  # else it opens only when it is named
    has_values: bool = True
    has_shard_index: bool = False  # a JSON file beside the shards may list them
    has_text_metadata: bool = False  # which a conversion carries over
    holds_trainer_state: bool = False
    convention: ConventionName = ConventionName.PYTORCH
