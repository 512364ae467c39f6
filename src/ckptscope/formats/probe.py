"""A file whose format is being found out."""

import zlib
from functools import cached_property
from typing import TYPE_CHECKING

from ckptscope.sources.base import Source

if TYPE_CHECKING:
    from ckptscope.sources.tar import Tar
    from ckptscope.sources.zip import Entry

HEAD_BYTES = 4096
_ZIP_MAGIC, _GZIP_MAGIC = b"PK\x03\x04", b"\x1f\x8b"


class Probe:
    """Its first bytes, and its members if it is an archive: listed once, and only on request."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.head = source.read_some(0, HEAD_BYTES)

    @property
    def is_zip(self) -> bool:
        return self.head.startswith(_ZIP_MAGIC)

    @property
    def first_zip_member(self) -> str:
        length = int.from_bytes(self.head[26:28], "little")
        return self.head[30 : 30 + length].decode(errors="replace")

    @cached_property
    def zip(self) -> "tuple[list[Entry], bool]":
        """The entries, and whether the archive is whole. A cut one gives those that survive."""
        from ckptscope.sources.zip import Salvage, read_index

        if not self.is_zip:
            return [], False
        if index := read_index(self.source):
            return index.entries, True
        salvage = Salvage(self.source)
        survivors = list(salvage)
        index = salvage.index()
        return (index.entries, True) if index else (survivors, False)

    @property
    def zip_names(self) -> list[str]:
        """Without folders, and without the records that macOS adds."""
        names = (entry.name for entry in self.zip[0])
        return [name for name in names if name[-1:] != "/" and not name.startswith("__MACOSX/")]

    @cached_property
    def tar(self) -> "Tar | None":
        """The archive, if it is a tar or a gzipped one."""
        head, is_gzipped = self.head, self.head.startswith(_GZIP_MAGIC)
        try:
            head = zlib.decompressobj(31).decompress(head, 512) if is_gzipped else head
        except zlib.error:
            return None
        if self.is_zip or head[257:262] != b"ustar":
            return None
        from ckptscope.sources.decoded import gunzip
        from ckptscope.sources.tar import read_tar

        return read_tar(gunzip(self.source) if is_gzipped else self.source)
