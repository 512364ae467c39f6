"""Defines `Probe`, which shows each format enough of a file to tell whether it is its own."""

import zlib
from functools import cached_property
from typing import TYPE_CHECKING

from ckptscope.sources.base import Source

if TYPE_CHECKING:
    from ckptscope.sources.tar import Tar
    from ckptscope.sources.zip import Entry

HEAD_BYTES = 4096
MACOS_RECORDS = "__MACOSX/"  # the folder that macOS adds to each zip that it makes
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_NAME_LENGTH = slice(26, 28)  # in a member's local header
_ZIP_NAME_START = 30
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS  # tells zlib to expect a gzip header
_TAR_HEADER_BYTES = 512
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_START = 257


class Probe:
    """A file's first bytes, and its members if it is an archive.

    The members are listed on request, and only once, however many formats ask.

    Attributes:
        source: The file.
        head: Its first `HEAD_BYTES`, or all of a shorter file.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.head = source.read_some(0, HEAD_BYTES)

    @property
    def is_zip(self) -> bool:
        """Whether it starts as a zip archive does."""
        return self.head.startswith(_ZIP_MAGIC)

    @property
    def is_gzipped(self) -> bool:
        """Whether it starts as a gzip stream does."""
        return self.head.startswith(_GZIP_MAGIC)

    @property
    def first_zip_member(self) -> str:
        """The name of a zip archive's first member, which takes no further read."""
        length = int.from_bytes(self.head[_ZIP_NAME_LENGTH], "little")
        name = self.head[_ZIP_NAME_START : _ZIP_NAME_START + length]
        return name.decode(errors="replace")

    @cached_property
    def zip(self) -> "tuple[list[Entry], bool]":
        """A zip archive's entries, and whether it is whole. A cut one gives those that survive."""
        from ckptscope.sources.zip import Salvage, read_index

        if not self.is_zip:
            return [], False
        if index := read_index(self.source):
            return index.entries, True
        salvage = Salvage(self.source)
        survivors = list(salvage)
        if index := salvage.index():
            return index.entries, True
        return survivors, False

    @property
    def zip_files(self) -> "list[Entry]":
        """A zip archive's entries, without folders and the records that macOS adds."""
        entries, _ = self.zip
        files = (entry for entry in entries if not entry.name.endswith("/"))
        return [entry for entry in files if not entry.name.startswith(MACOS_RECORDS)]

    @property
    def zip_names(self) -> list[str]:
        """The names of `zip_files`."""
        return [entry.name for entry in self.zip_files]

    @cached_property
    def tar(self) -> "Tar | None":
        """The archive, if it is a tar or a gzipped one."""
        if self.is_zip or not _starts_as_tar(self.head):
            return None
        from ckptscope.sources.decoded import gunzip
        from ckptscope.sources.tar import read_tar

        if self.is_gzipped:
            return read_tar(gunzip(self.source))
        return read_tar(self.source)


def _starts_as_tar(head: bytes) -> bool:
    """Return whether these bytes start with a tar header, gzipped or not."""
    if head.startswith(_GZIP_MAGIC):
        try:
            head = zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(head, _TAR_HEADER_BYTES)
        except zlib.error:
            return False
    return head.startswith(_TAR_MAGIC, _TAR_MAGIC_START)
