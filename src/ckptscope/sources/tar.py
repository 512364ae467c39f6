"""Finds the members of a tar archive, whole or cut short, and opens each as a slice of it."""

import io
import posixpath
import tarfile
from typing import NamedTuple

from ckptscope.core.errors import malformed, over_limit
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.cursor import Cursor

_LONGEST_HEADER = 1 << 20


class Tar(NamedTuple):
    """An archive, with its regular files by name."""

    source: Source
    members: dict[str, Source]  # a cut member holds what is left of it
    expected_size: int  # the least that an archive with these members takes

    @property
    def is_cut(self) -> bool:
        """Whether it ends too early."""
        return self.expected_size > self.source.size


class _HeaderReader(io.RawIOBase):
    """The file interface that `tarfile` wants, for headers only."""

    def __init__(self, source: Source) -> None:
        self._cursor = Cursor(source)

    def tell(self) -> int:
        return self._cursor.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._cursor.position = max(0, offset)
        return self._cursor.position

    def read(self, size: int = -1) -> bytes:
        cursor = self._cursor
        if not 0 <= size <= _LONGEST_HEADER:
            raise over_limit(cursor.source, f"a tar header of {size:,} bytes")
        length = min(size, cursor.source.size - cursor.position)
        if length <= 0:
            return b""
        return cursor.take(length)


def read_tar(source: Source) -> Tar:
    """Read an archive's headers, as far as they go.

    Raises:
        DamageError: Its members overlap or are too many, or its headers give none.
    """
    members: dict[str, Source] = {}
    end = 0  # of the last member's data
    try:
        with tarfile.TarFile(fileobj=_HeaderReader(source)) as archive:
            for number, info in enumerate(archive):
                if number > MAX_TENSORS:
                    raise over_limit(source, f"more than {MAX_TENSORS:,} members")
                if info.size < 0 or info.offset_data < end:
                    raise malformed(source, "its tar members overlap")
                end = info.offset_data
                if info.isreg():
                    end += info.size
                    name = posixpath.normpath(info.name)
                    members[name] = _open_member(source, info, name)
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        has_room_for_header = end + tarfile.BLOCKSIZE <= source.size
        if has_room_for_header and not members:
            raise malformed(source, f"its tar headers are damaged ({error})") from None
    padding = -end % tarfile.BLOCKSIZE
    # A whole archive ends with at least one block of zeros.
    return Tar(source, members, end + padding + tarfile.BLOCKSIZE)


def _open_member(source: Source, info: tarfile.TarInfo, name: str) -> Source:
    left = max(0, source.size - info.offset_data)
    return Slice(source, info.offset_data, min(info.size, left), source.member_address(name))
