"""Reads an HDF5 dataset that is chunked or compressed, as `h5repack` leaves one."""

import io
from functools import cached_property
from typing import Any

from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip
from ckptscope.sources.base import Source

# h5py turns the library's errors into any of these.
_H5PY_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError)


class CompressedDataset(Source):
    """A dataset's elements. The file must have been checked for references to other files."""

    def __init__(self, file: Source, path: str, number: int, size: int) -> None:
        super().__init__(file.address._replace(embedded=number), size, file.remote)
        self._file = file
        self._path = path

    @cached_property
    def _dataset(self) -> Any:
        import h5py

        return h5py.File(_SourceAsFile(self._file), "r")[self._path]

    def _read(self, offset: int, length: int) -> bytes:
        try:
            if not self._dataset.shape:
                return bytes(self._dataset[...].tobytes()[offset : offset + length])
            row_bytes = self.size // len(self._dataset)
            first_row, skipped = divmod(offset, row_bytes)
            rows = self._dataset[first_row : -(-(offset + length) // row_bytes)]
        except _H5PY_ERRORS as error:
            raise malformed(self, f"h5py failed: {clip(str(error), 120)}") from None
        return bytes(rows.tobytes()[skipped : skipped + length])


class _SourceAsFile(io.RawIOBase):
    """A source as the file object that h5py takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._source.size if whence == io.SEEK_END else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        memoryview(buffer).cast("B")[:] = self._source.read_at(self._position, len(buffer))
        self._position += len(buffer)
        return len(buffer)
