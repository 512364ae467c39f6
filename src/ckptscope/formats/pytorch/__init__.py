"""PyTorch in all its containers. Nothing from a file is executed or imported."""

import posixpath
import re
import zlib
from collections.abc import Callable

from ckptscope.formats.contents import Contents
from ckptscope.formats.lookalikes import explain_archive
from ckptscope.formats.pytorch import legacy
from ckptscope.formats.pytorch.archive import Archive, read_saved
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.model.errors import NotFoundError, malformed
from ckptscope.sources.base import Memory, Source
from ckptscope.sources.decoded import GZIP_MAGIC, gunzip
from ckptscope.sources.zip import LOCAL_MAGIC

_DISTRIBUTED_INDEX = re.compile(
    rb".{0,16}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.S
)


def recognises(head: bytes, source: Source) -> bool:
    if head.startswith(GZIP_MAGIC):
        try:
            return _is_tar(zlib.decompressobj(31).decompress(head, 512))
        except zlib.error:
            return False
    if head.startswith(LOCAL_MAGIC) or _is_tar(head) or re.match(rb"\x80[\x02-\x05]", head):
        return True
    # Protocols 0 and 1 have no marker: see whether the head makes sense as a pickle.
    trial = Pickle(Memory(source.address, head))
    if trial.damage is None:
        return bool(trial.globals) or trial.end == source.size > 3 or trial.root == legacy.MAGIC
    ran_out = trial.damage.finding.code == "truncated"
    return ran_out and bool(trial.calls or any("torch" in name for name in trial.globals))


def read(source: Source, contents: Contents) -> None:
    unpickling = Unpickling(contents, legacy.read_nested_storage)
    head = source.read_some(0, 512)
    try:
        if head.startswith(GZIP_MAGIC):
            _read_tar(gunzip(source), unpickling)
        elif _is_tar(head) and not head.startswith(LOCAL_MAGIC):
            _read_tar(source, unpickling)
        else:
            _read_file(source, unpickling, contents.open_sibling)
    finally:
        if contents.format:
            unpickling.imports.report(contents)


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _read_file(
    source: Source, unpickling: Unpickling, open_sibling: Callable[[str], Source], prefix: str = ""
) -> None:
    head = source.read_some(0, 128)
    if head.startswith(LOCAL_MAGIC):
        archive = Archive(source, unpickling)
        if "data.pkl" in archive.members:
            read_saved(archive, prefix)
        else:
            from ckptscope.formats.pytorch.exported import read_exported

            read_exported(archive)
        archive.report_damage()
    elif _DISTRIBUTED_INDEX.match(head):
        from ckptscope.formats.pytorch.distributed import read_distributed

        index = unpickling.load(source)
        if index.damage:
            raise index.damage
        read_distributed(index, open_sibling, unpickling)
    else:
        legacy.read_pickles(source, unpickling)


def _read_tar(source: Source, unpickling: Unpickling) -> None:
    from ckptscope.formats.pytorch import nemo
    from ckptscope.sources.tar import read_tar

    contents = unpickling.contents
    members, expected_size = read_tar(source)
    is_cut = expected_size > source.size
    weights = nemo.weight_members(members)
    if weights:
        for name, prefix in weights.items():
            with contents.surviving_damage():
                contents.keep(members[name])
                _read_file(members[name], unpickling, _beside(name, members), prefix)
        nemo.read_artifacts(members, contents)
    elif "pickle" in members and "storages" in members:
        with contents.surviving_damage():
            legacy.read_tar_members(members, unpickling)
    elif is_cut and (not members or {"sys_info", "model_config.yaml"} & members.keys()):
        contents.partial = True
    elif "sys_info" in members:
        raise malformed(source, "its tar lacks the pickle or the storages")
    else:
        contents.format = None
        raise explain_archive(source, "tar", members)
    if is_cut:
        contents.findings = [item for item in contents.findings if item.code != "truncated"]
        contents.report_cut(source, expected_size, exact=False)


def _beside(name: str, members: dict[str, Source]) -> Callable[[str], Source]:
    def open_sibling(relative: str) -> Source:
        sibling = posixpath.join(posixpath.dirname(name), relative)
        if sibling not in members:
            raise NotFoundError(f"{sibling} is not in the archive")
        return members[sibling]

    return open_sibling
