"""Tar members as slices."""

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
    source: Source
    members: dict[str, Source]  # a cut member holds what is left of it
    expected_size: int

    @property
    def is_cut(self) -> bool:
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
        return cursor.take(length) if length > 0 else b""


def read_tar(source: Source) -> Tar:
    members: dict[str, Source] = {}
    end = 0
    try:
        with tarfile.TarFile(fileobj=_HeaderReader(source)) as archive:
            for number, info in enumerate(archive):
                if number > MAX_TENSORS:
                    raise over_limit(source, f"more than {MAX_TENSORS:,} members")
                if info.size < 0 or info.offset_data < end:
                    raise malformed(source, "its tar members overlap")
                end = info.offset_data + info.size * info.isreg()
                if info.isreg():
                    name = posixpath.normpath(info.name)
                    size = max(0, min(info.size, source.size - info.offset_data))
                    address = source.member_address(name)
                    members[name] = Slice(source, info.offset_data, size, address)
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        if end + tarfile.BLOCKSIZE <= source.size and not members:
            raise malformed(source, f"its tar headers are damaged ({error})") from None
    # A whole archive ends with at least one block of zeros.
    return Tar(source, members, end + -end % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE)
