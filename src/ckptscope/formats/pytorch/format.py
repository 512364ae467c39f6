"""Declares the PyTorch format, and recognises the zips, tars and pickles that are its own."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe
from ckptscope.formats.pytorch import LEGACY_MAGIC, NEMO_WEIGHTS, ZIP_MARKS
from ckptscope.sources.base import Memory

if TYPE_CHECKING:
    from ckptscope.sources.tar import Tar

_TAR_MARK = re.compile(f"sys_info|{NEMO_WEIGHTS}")


def _recognises(probe: Probe) -> bool:
    if probe.is_zip:
        return _is_torch_zip(probe)
    if probe.tar:
        return _is_torch_tar(probe.tar)
    if re.match(rb"\x80[\x02-\x05]", probe.head):  # a pickle's PROTO opcode
        return True
    return _is_unmarked_pickle(probe)


def _is_torch_zip(probe: Probe) -> bool:
    if _is_zip_mark(probe.first_zip_member):
        return True
    names = probe.zip_names
    if any(map(_is_zip_mark, names)):
        return True
    _, is_whole = probe.zip
    if is_whole:
        return False
    # TorchScript writes its pickle last, so a cut archive is known by the members before it.
    return all(re.search(r"/(data|code)/|/\.?\w+$", name) for name in names)


def _is_zip_mark(member: str) -> bool:
    return member.rpartition("/")[2] in ZIP_MARKS


def _is_torch_tar(tar: "Tar") -> bool:
    names = tar.members.keys()
    if {"pickle", "storages"} <= names or any(map(_TAR_MARK.fullmatch, names)):
        return True
    # A cut one may have lost those members.
    return tar.is_cut and (not names or "model_config.yaml" in names)


def _is_unmarked_pickle(probe: Probe) -> bool:
    """Return whether the head makes sense as a pickle. Protocols 0 and 1 have no marker."""
    from ckptscope.formats.pytorch.opcodes import Pickle

    trial = Pickle(Memory(probe.source.address, probe.head))
    if trial.damage is None:
        fills_file = trial.end == probe.source.size and trial.end > 3
        return bool(trial.globals) or fills_file or trial.root == LEGACY_MAGIC
    if trial.damage.finding.code != "truncated":
        return False
    return bool(trial.calls) or any("torch" in name for name in trial.globals)


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.pytorch.reader import read

    read(probe, contents)


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if packing := manifest.details.get("packing"):
        yield "Archive", f"a {packing}"


FORMAT = Format(
    "pytorch",
    (".pt", ".pth", ".ckpt", ".pt2", ".ptl", ".jit", ".nemo", ".torchscript"),
    _recognises,
    _read,
    describe=_describe,
    has_shard_index=True,
    holds_trainer_state=True,
)
