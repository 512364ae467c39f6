"""Opens the checkpoint inside a zip archive that is no checkpoint itself."""

import posixpath
import re
from functools import partial

from ckptscope.core.errors import NotFoundError
from ckptscope.core.formatting import plural
from ckptscope.formats.contents import Contents, checksums_of
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source
from ckptscope.sources.zip import open_header

CHECKPOINT_NAME = re.compile(r".*\.(safetensors|gguf|onnx|pt|pth|ckpt|bin|nemo|pt2)", re.I)
# A member that tells the archive's maker, and the member in which that maker keeps the model.
_MAIN_MEMBERS = {"_stable_baselines3_version": "policy.pth"}


def unwrap(probe: Probe, contents: Contents) -> Probe | None:
    """Return the one checkpoint in an archive; None where it has none, or several.

    From then on, `contents` looks for the checkpoint's sibling files in the archive.
    """
    entries, is_whole = probe.zip
    names = probe.zip_names
    checkpoints = _checkpoints_among(names)
    has_repeated_names = len(set(names)) < len(names)
    if len(checkpoints) != 1 or not is_whole or has_repeated_names:
        return None
    member = checkpoints[0]
    folder, file_name = posixpath.split(member)
    by_name = {entry.name: entry for entry in entries}

    def open_beside(relative: str) -> Source:
        name = posixpath.join(folder, relative)
        if name not in by_name:
            raise NotFoundError(f"{name} is not in the archive")
        return open_header(probe.source, by_name[name])

    inner = open_beside(file_name)
    contents.keep(inner)
    contents.open_sibling = open_beside
    contents.details["member"] = member
    contents.checksums.append(partial(checksums_of, probe.source, entries))
    if others := len(names) - 1:
        message = f"{probe.source}: the {plural(others, 'other member')} beside {member}"
        contents.report("not-checked", message, "unpack it, and check the folder")
    return Probe(inner)


def _checkpoints_among(names: list[str]) -> list[str]:
    """Return the member in which a known maker keeps its model, or else all that may be one."""
    for mark, main in _MAIN_MEMBERS.items():
        if mark in names and main in names:
            return [main]
    return list(filter(CHECKPOINT_NAME.fullmatch, names))
