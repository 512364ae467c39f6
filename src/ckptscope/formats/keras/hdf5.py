"""Lists an HDF5 file's groups, and gives each dataset as a range of the file where it can.

h5py parses the file in a worker, since some damage sends its native code into an endless loop.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, DType, numpy_dtype
from ckptscope.core.errors import (
    AccessError,
    DamageError,
    damage,
    malformed,
    nested_too_deep,
    over_limit,
)
from ckptscope.core.formatting import clip
from ckptscope.core.limits import MAX_DEPTH, most_expanded_bytes
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.keras.compressed import CompressedDataset
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Source
from ckptscope.sources.worker import StartError, Worker, WorkerError

_TASKS = os.path.join(os.path.dirname(__file__), "worker_tasks.py")
_MOST_BYTES = 2 << 30
_MOST_SECONDS = 10  # for h5py to go without reading or answering
_ADDRESS_BYTES = 8
_VERSION_AT = 8
_ADDRESS_SIZE_AT = {0: 13, 1: 13, 2: 9, 3: 9}  # in the superblock, by its version
_END_ADDRESS_AT = {0: 40, 1: 44, 2: 28, 3: 28}

_idle_workers: dict[int, list[Worker]] = defaultdict(list)  # by process, since a fork has its own


class Group(NamedTuple):
    """A group's path, its attributes as text or lists of text, and its members by name."""

    path: tuple[str, ...]
    attributes: dict[str, str | list[str]]
    datasets: dict[str, Tensor | None]  # None for one of text
    subgroups: Collection[str]


class Hdf5File:
    """One such file.

    Attributes:
        source: Its bytes.
        stated_size: How many it should have.
    """

    def __init__(self, source: Source, contents: Contents) -> None:
        self.source = source
        self.stated_size = _stated_size(source)
        self._contents = contents

    def groups(self) -> Iterator[Group]:
        """Yield each group before those inside it, starting with the root.

        Raises:
            DamageError: It is cut or malformed, or refers to another file.
        """
        seen = set()
        with _borrowed_worker(self.source) as worker:
            worker.ask("start", self.source.size, self.stated_size, most_seconds=_MOST_SECONDS)
            while facts := worker.ask("next_group", most_seconds=_MOST_SECONDS, file=self.source):
                path = tuple(facts["path"])
                if facts["address"] in seen:
                    raise malformed(self.source, "a group lies in two places, or inside itself")
                if len(path) > MAX_DEPTH:
                    raise nested_too_deep(self.source, "groups")
                seen.add(facts["address"])
                datasets = {
                    name: self._tensor_of(dataset, "/".join((*path, name)))
                    for name, dataset in facts["datasets"].items()
                }
                yield Group(path, facts["attributes"], datasets, facts["subgroups"])

    def _tensor_of(self, facts: dict[str, Any], path: str) -> Tensor | None:
        if how := facts.get("leads_elsewhere"):
            raise self._leads_elsewhere(path, how)
        if facts.get("is_text"):
            return None
        shape = checked_shape(facts["shape"], self.source)
        if not facts["is_written"]:
            raise malformed(self.source, f"{clip(path)} was never written, or only in part")
        dtype = _dtype_of(facts["code"], facts["type_name"])
        if dtype is None:
            return unread_data(f"elements of type {clip(facts['code'], 40)}", shape=shape)

        size = dtype.bytes_for(prod(shape))
        big_endian = facts["code"].startswith(">")
        if not size or (facts["offset"] is not None and facts["stored_size"] == size):
            storage = raw_range(self.source, facts["offset"] or 0, size, big_endian)
            return Tensor("", dtype, shape, storage)
        if size > most_expanded_bytes(facts["stored_size"]):
            raise over_limit(self.source, "a dataset expands a few stored bytes to gigabytes")
        number = len(self._contents.openers)
        address = self._contents.keep(CompressedDataset(self.source, path, number, size))
        return Tensor("", dtype, shape, Storage(address, 0, size, big_endian=big_endian))

    def _leads_elsewhere(self, path: str, how: str) -> DamageError:
        message = f"{self.source}: {clip(path)!r} {how}, which can lead to any other file"
        hint = "it was not followed; Keras never writes one, so don't load this file"
        return damage("unsafe-path", message, hint)


@contextmanager
def _borrowed_worker(source: Source) -> Iterator[Worker]:
    """Give a worker for one file. After a walk to the end, the next file may use it."""
    idle = _idle_workers[os.getpid()]
    worker = None
    with suppress(IndexError):  # another thread may take the last one at any time
        worker = idle.pop()
    if worker is None or not worker.is_running:
        worker = Worker(_TASKS, "Walking", _MOST_BYTES)
    try:
        yield worker
    except StartError as error:
        raise AccessError(f"can't read {source}: h5py {error}", "run `pip install h5py`") from None
    except WorkerError as error:
        raise malformed(source, f"h5py {error}") from None
    idle.append(worker)


def _stated_size(source: Source) -> int:
    """Return the size in a file's superblock. h5py opens no file that is shorter."""
    (version,) = source.read_at(_VERSION_AT, 1)
    if version not in _END_ADDRESS_AT:
        raise malformed(source, f"its HDF5 superblock has the unknown version {version}")
    (address_bytes,) = source.read_at(_ADDRESS_SIZE_AT[version], 1)
    if address_bytes != _ADDRESS_BYTES:
        return source.size
    return int.from_bytes(source.read_at(_END_ADDRESS_AT[version], _ADDRESS_BYTES), "little")


def _dtype_of(code: str, type_name: object) -> DType | None:
    """Return the dtype for NumPy's code, such as `<f4`."""
    # Of Keras's dtypes only bfloat16 is saved as two raw bytes. Older formats don't name it.
    if code == "|V2" and type_name in ("bfloat16", None):
        return DTYPES["bfloat16"]
    return numpy_dtype(code[1:])
