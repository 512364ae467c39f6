"""Opens the checkpoint inside a zip archive that is not itself a checkpoint."""

import posixpath
import re
from functools import partial

from ckptscope.core.errors import NotFoundError
from ckptscope.core.findings import finding
from ckptscope.core.formatting import clip, plural
from ckptscope.formats.contents import Contents, checksums_of
from ckptscope.formats.probe import Probe
from ckptscope.sources.base import Source
from ckptscope.sources.zip import open_header

CHECKPOINT_NAME = re.compile(r".*\.(safetensors|gguf|onnx|pt|pth|ckpt|bin|nemo|pt2)", re.I)
# A member that identifies the tool that made an archive, and the member that holds its model.
_MAIN_MEMBERS = {"_stable_baselines3_version": "policy.pth"}
_OTHER_MAKERS_MARKS = ("MAR-INF/MANIFEST.json",)  # TorchServe, which opens its archives itself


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


def report_wrapping(archive: Probe, contents: Contents, format_name: str, is_renamed: bool) -> None:
    """Report an archive that would be taken for the checkpoint inside it.

    torch's own files are zips, so a zip around one is easily mistaken under any name. Any other is
    reported only if it `is_renamed`, and so has a checkpoint's extension.
    """
    names = archive.zip_names
    is_for_its_maker = any(mark in names for mark in (*_MAIN_MEMBERS, *_OTHER_MAKERS_MARKS))
    if is_for_its_maker or not (is_renamed or format_name == "pytorch"):
        return
    loader = "torch.load" if format_name == "pytorch" else f"a loader of {format_name}"
    member = clip(contents.details["member"])
    message = f"it is a zip archive around {member}, and {loader} refuses it"
    hint = f"unzip it, and load {member}; renaming the zip doesn't unpack it"
    contents.findings.append(finding("loader-refuses", message, hint, path=str(archive.source)))


def _checkpoints_among(names: list[str]) -> list[str]:
    """Return the member in which a known maker keeps its model, or else all that may be one."""
    for mark, main in _MAIN_MEMBERS.items():
        if mark in names and main in names:
            return [main]
    return list(filter(CHECKPOINT_NAME.fullmatch, names))
