"""A zip archive that is no checkpoint itself, but holds one."""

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
    """The one checkpoint in the archive; None where it has none, or several."""
    entries, is_whole = probe.zip
    names = probe.zip_names
    held = [main for mark, main in _MAIN_MEMBERS.items() if {mark, main} <= set(names)]
    held = held or list(filter(CHECKPOINT_NAME.fullmatch, names))
    if len(held) != 1 or not is_whole or len(set(names)) < len(names):
        return None
    by_name = {entry.name: entry for entry in entries}

    def open_beside(relative: str) -> Source:
        name = posixpath.join(posixpath.dirname(held[0]), relative)
        if name not in by_name:
            raise NotFoundError(f"{name} is not in the archive")
        return open_header(probe.source, by_name[name])

    inner = open_beside(posixpath.basename(held[0]))
    contents.keep(inner)
    contents.open_sibling = open_beside
    contents.details["member"] = held[0]
    contents.checksums.append(partial(checksums_of, probe.source, entries))
    if others := len(names) - 1:
        message = f"{probe.source}: the {plural(others, 'other member')} beside {held[0]}"
        contents.report("not-checked", message, "unpack it, and check the folder")
    return Probe(inner)
