"""Lists the formats, and reads a file with the one that recognises its content."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import chain
from os.path import basename

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source

# Each module has a `FORMAT`. In this order: safetensors can start as a pickle or a protobuf does.
_MODULES = (
    "gguf.format",
    "safetensors.format",
    "tflite.format",
    "keras.format",
    "onnx.format",
    "npy",
    "pytorch.format",
    "paddle",
    "orbax.format",
    "flax.format",
    "tensorflow.format",
)

CONFIG = Format("config", has_values=False)  # a model that a config describes
IN_MEMORY = Format("memory")  # a mapping of names to arrays
_UNKNOWN = Format("")


def formats() -> Iterator[Format]:
    """Yield the formats in the order in which they are tried. Each is imported in its turn."""
    return map(_format_in, _MODULES)


@cache
def _format_in(module: str) -> Format:
    found: Format = import_module(f"{__package__}.{module}").FORMAT
    return found


@cache
def declared(name: str | None) -> Format:
    """Return the format of this name. For no format, return one with all the defaults."""
    for known in chain([CONFIG, IN_MEMORY], formats()):
        if known.name == name:
            return known
    return _UNKNOWN


def claimed_by_name(file_name: str) -> Format | None:
    """Return the format whose extension a name has."""
    for known in formats():
        if file_name.lower().endswith(known.extensions):
            return known
    return None


def read(source: Source, contents: Contents) -> None:
    """Fill `contents` from the headers of `source`. Damage ends up in its findings."""
    contents.keep(source)
    with contents.surviving_damage():
        found, probe = _identify(source, contents)
        contents.format = found.name
        contents.main = probe.source.address
        found.read(probe, contents)
    contents.finish()

    claimed = claimed_by_name(source.address.file)
    is_named = claimed and claimed.is_named_by(basename(source.address.file))
    if claimed and is_named and contents.format not in (None, claimed.name):
        message = f"{source} is named as a {claimed.name} file, but holds {contents.format}"
        contents.report("misleading-extension", message)


def _identify(source: Source, contents: Contents) -> tuple[Format, Probe]:
    """Return a file's format, with the file or else the member of it that has that format.

    Raises:
        DamageError: No format recognises it. The error says what it is instead.
    """
    probe = Probe(source)
    found = _recognised(probe)
    if found is None and probe.is_zip:
        from ckptscope.formats.wrapped import report_wrapping, unwrap

        archive = probe
        probe = unwrap(archive, contents) or archive
        found = _recognised(probe)
        if found:
            is_renamed = claimed_by_name(source.address.file) is not None
            report_wrapping(archive, contents, found.name, is_renamed)
    if found is None:
        from ckptscope.formats.lookalikes import explain

        relatives = [relative for known in formats() for relative in known.look_alikes]
        raise explain(probe, relatives, contents.open_sibling)
    return found, probe


def _recognised(probe: Probe) -> Format | None:
    for known in formats():
        if known.recognises(probe):
            return known
    return None
