"""Hands a PyTorch file to the reader of its container."""

import posixpath
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptscope.core.errors import NotFoundError, malformed
from ckptscope.formats.contents import Contents
from ckptscope.formats.probe import Probe
from ckptscope.formats.pytorch import legacy
from ckptscope.formats.pytorch.archive import Archive, read_saved
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.sources.base import Source
from ckptscope.sources.zip import LOCAL_MAGIC

if TYPE_CHECKING:
    from ckptscope.sources.tar import Tar

_DISTRIBUTED_INDEX = re.compile(
    rb".{0,16}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.S
)


def read(probe: Probe, contents: Contents) -> None:
    """Fill `contents` from a file that was recognised as PyTorch's."""
    unpickling = Unpickling(contents, legacy.read_nested_storage)
    try:
        if probe.tar:
            contents.details["packing"] = "gzipped tar" if probe.is_gzipped else "plain tar"
            _read_tar(probe.tar, unpickling)
        else:
            _read_file(probe.source, unpickling, contents.open_sibling)
    finally:
        unpickling.finish()


def _read_file(
    source: Source, unpickling: Unpickling, open_sibling: Callable[[str], Source], prefix: str = ""
) -> None:
    """Read a file that is not a tar, though it may be a member of one."""
    head = source.read_some(0, 128)
    file_name = posixpath.basename(str(source).replace("\\", "/"))
    if head.startswith(LOCAL_MAGIC):
        _read_zip(source, unpickling, prefix)
    elif _DISTRIBUTED_INDEX.match(head):
        from ckptscope.formats.pytorch.distributed import read_distributed

        read_distributed(source, open_sibling, unpickling)
    elif file_name == "data.pkl":
        from ckptscope.formats.pytorch.unpacked import read_unpacked

        read_unpacked(source, open_sibling, unpickling)
    else:
        legacy.read_pickles(source, unpickling)


def _read_zip(source: Source, unpickling: Unpickling, prefix: str) -> None:
    archive = Archive(source, unpickling)
    if "data.pkl" in archive.members:
        read_saved(archive, prefix)
    else:
        from ckptscope.formats.pytorch.exported import read_exported

        read_exported(archive)
    archive.report_damage()


def _read_tar(tar: "Tar", unpickling: Unpickling) -> None:
    """Read a `.nemo`, or torch's oldest format."""
    from ckptscope.formats.pytorch import nemo

    contents = unpickling.contents
    members = tar.members
    nemo_weights = nemo.weight_members(members)
    if nemo_weights:
        for name, prefix in nemo_weights.items():
            with contents.surviving_damage():
                contents.keep(members[name])
                _read_file(members[name], unpickling, _sibling_opener(name, members), prefix)
        nemo.read_artifacts(members, contents)
    elif "pickle" in members and "storages" in members:
        with contents.surviving_damage():
            legacy.read_tar_members(members, unpickling)
    elif tar.is_cut:
        contents.partial = True
    else:
        raise malformed(tar.source, "its tar lacks the pickle or the storages")
    if tar.is_cut:  # one finding for the tar replaces those of its members
        contents.findings = [item for item in contents.findings if item.code != "truncated"]
        contents.report_cut(tar.source, tar.expected_size, exact=False)


def _sibling_opener(name: str, members: dict[str, Source]) -> Callable[[str], Source]:
    """Return a function that opens the members in the same folder as `name`."""

    def open_sibling(relative: str) -> Source:
        sibling = posixpath.join(posixpath.dirname(name), relative)
        if sibling not in members:
            raise NotFoundError(f"{sibling} is not in the archive")
        return members[sibling]

    return open_sibling
