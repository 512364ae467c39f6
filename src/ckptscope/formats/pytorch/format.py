"""What PyTorch says of itself, and which zips, tars and pickles are its own."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe

ZIP_MARKS = ("data.pkl", "archive_format", "serialized_state_dict.pt")
_TAR_MARK = re.compile(r"sys_info|(.*/)?model_weights(\.ckpt|/\.metadata)")


def _recognises(probe: Probe) -> bool:
    if probe.is_zip:
        return _is_marked(probe.first_zip_member) or _has_torch_members(probe)
    if tar := probe.tar:
        names = tar.members.keys()
        may_have_lost_them = tar.is_cut and (not names or "model_config.yaml" in names)
        return (
            may_have_lost_them
            or {"pickle", "storages"} <= names
            or any(map(_TAR_MARK.fullmatch, names))
        )
    if re.match(rb"\x80[\x02-\x05]", probe.head):
        return True
    from ckptscope.formats.pytorch.legacy import is_unmarked_pickle

    return is_unmarked_pickle(probe.head, probe.source)


def _is_marked(member: str) -> bool:
    return member.rpartition("/")[2] in ZIP_MARKS


def _has_torch_members(probe: Probe) -> bool:
    """TorchScript writes its pickle last, so a cut archive is known by the members before it."""
    names, is_whole = probe.zip_names, probe.zip[1]
    is_plausible = all(re.search(r"/(data|code)/|/\.?\w+$", name) for name in names)
    return any(map(_is_marked, names)) or (is_plausible and not is_whole)


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.pytorch.reader import read

    read(probe, contents)


FORMAT = Format(
    "pytorch",
    (".pt", ".pth", ".ckpt", ".pt2", ".ptl", ".jit", ".nemo", ".torchscript"),
    _recognises,
    _read,
    look_alikes=((rb"....ET\d\d", "an ExecuTorch program", ""),),
    has_shard_index=True,
    holds_trainer_state=True,
)
