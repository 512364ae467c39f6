"""Detection by content, and one reader for each format."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from ckptscope.formats.contents import Contents
from ckptscope.sources.base import Source

HEAD_BYTES = 4096


class Format(NamedTuple):
    """The module `name` in this package has `read(source, contents)`."""

    name: str
    extensions: tuple[str, ...]
    recognises: Callable[[bytes, Source], bool]


def _has_json_header(head: bytes, source: Source) -> bool:
    """A length, then a JSON object. The length may pass the end: the file may have been cut."""
    length = int.from_bytes(head[:8], "little")
    if length + 8 <= source.size:
        return length >= 2 and head[8:].lstrip().startswith(b"{")
    return re.match(rb'\s*\{\s*("|$)', head[8:]) is not None and length < 1 << 62 and 0 in head[:8]


def _reader_recognises(name: str) -> Callable[[bytes, Source], bool]:
    return lambda head, source: bool(import_module(f"{__name__}.{name}").recognises(head, source))


# In this order: a safetensors file can start as a pickle or a protobuf message does.
FORMATS = (
    Format("gguf", (".gguf",), lambda head, source: head.startswith(b"GGUF")),
    Format("safetensors", (".safetensors", ".sft"), _has_json_header),
    Format("onnx", (".onnx",), _reader_recognises("onnx")),
    Format(
        "pytorch",
        (".pt", ".pth", ".ckpt", ".pt2", ".ptl", ".jit", ".nemo", ".torchscript"),
        _reader_recognises("pytorch"),
    ),
)


def read(source: Source, contents: Contents) -> None:
    """Fills `contents` from the headers of `source`. Damage ends up in its findings."""
    contents.keep(source)
    with contents.surviving_damage():
        head = source.read_some(0, HEAD_BYTES)
        found = next((item for item in FORMATS if item.recognises(head, source)), None)
        if found is None:
            from ckptscope.formats.lookalikes import explain

            raise explain(head, source)
        contents.format = found.name
        import_module(f"{__name__}.{found.name}").read(source, contents)
    contents.finish()
    _note_extension(source, contents)


def _note_extension(source: Source, contents: Contents) -> None:
    name = source.address.file.lower()
    for claimed in FORMATS:
        if name.endswith(claimed.extensions) and contents.format not in (None, claimed.name):
            message = f"{source} is named as a {claimed.name} file, but holds {contents.format}"
            contents.report("misleading-extension", message)
