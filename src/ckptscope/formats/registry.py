"""The formats, and detection by content."""

from functools import cache
from importlib import import_module

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source

# Each module has a `FORMAT`. In this order: safetensors can start as a pickle or a protobuf does.
_MODULES = ("gguf.format", "safetensors.format", "onnx.format", "npy", "pytorch.format", "paddle")

CONFIG = Format("config", has_values=False)  # a model that a config describes
IN_MEMORY = Format("memory")  # a mapping of names to arrays
_UNKNOWN = Format("")


@cache
def formats() -> tuple[Format, ...]:
    return tuple(import_module(f"{__package__}.{module}").FORMAT for module in _MODULES)


@cache
def declared(name: str | None) -> Format:
    """What the format of this name says of itself; for no format, nothing special."""
    return next((item for item in (CONFIG, IN_MEMORY, *formats()) if item.name == name), _UNKNOWN)


def claimed_by_name(file_name: str) -> Format | None:
    """The format whose extension a name has."""
    return next((item for item in formats() if file_name.lower().endswith(item.extensions)), None)


def read(source: Source, contents: Contents) -> None:
    """Fills `contents` from the headers of `source`. Damage ends up in its findings."""
    contents.keep(source)
    with contents.surviving_damage():
        probe = Probe(source)
        found = _recognised(probe)
        if found is None and probe.is_zip:
            from ckptscope.formats.wrapped import unwrap

            probe = unwrap(probe, contents) or probe
            found = _recognised(probe)
        if found is None:
            from ckptscope.formats.lookalikes import explain

            raise explain(probe, [item for known in formats() for item in known.look_alikes])
        contents.format, contents.main = found.name, probe.source.address
        found.read(probe, contents)
    contents.finish()
    claimed = claimed_by_name(source.address.file)
    if claimed and contents.format not in (None, claimed.name):
        message = f"{source} is named as a {claimed.name} file, but holds {contents.format}"
        contents.report("misleading-extension", message)


def _recognised(probe: Probe) -> Format | None:
    return next((item for item in formats() if item.recognises(probe)), None)
