"""Streams planned tensors into safetensors, torch or NumPy files."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from ckptscope.commands.convert.casting import encode
from ckptscope.commands.convert.conversion import WrittenTensor
from ckptscope.commands.convert.plan import Planned, origin_of
from ckptscope.commands.convert.torch_archive import torch_archive
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.steps import StepKind
from ckptscope.formats.safetensors.types import DTYPE_BY_CODE
from ckptscope.model import derive
from ckptscope.model.weights import Weight
from ckptscope.scan.executor import Reach, execute
from ckptscope.scan.passes import Input, PieceTask, piece_tasks
from ckptscope.scan.underflow import Underflow
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

CODE_BY_DTYPE = {dtype: code for code, dtype in DTYPE_BY_CODE.items()}


class Writer:
    """Writes files of tensors, holding only a few pieces of them in memory at a time.

    Attributes:
        underflows: Each tensor of which a cast turned many values to zero, and how many.
        non_finite: Each weight that was dequantized or averaged, and written with a NaN or an Inf.
    """

    def __init__(self, store: Store, session: Session) -> None:
        self._store = store
        self._session = session
        self.underflows: list[tuple[WrittenTensor, Underflow]] = []
        self.non_finite: list[Weight] = []

    def safetensors(
        self, file: IO[bytes], tensors: Sequence[Planned], metadata: Mapping[str, str]
    ) -> None:
        """Write a safetensors file."""
        # Widest first, so that every tensor is aligned for a loader that maps the file.
        ordered = sorted(tensors, key=lambda planned: -planned.entry.dtype.bits)
        file.write(_safetensors_header([planned.entry for planned in ordered], metadata))
        self._stream(ordered, lambda position: file)

    def torch(self, file: IO[bytes], tensors: Sequence[Planned]) -> None:
        """Write a state dict as `torch.save` does. What the source ties stays tied."""
        stored, storages = _share_storages(tensors)
        with torch_archive(file, [tensor.entry for tensor in tensors], storages) as archive:
            self._stream(stored, archive.storage)

    def npy(self, file: IO[bytes], tensor: Planned) -> None:
        """Write one tensor as a `.npy` file."""
        descriptor = np.dtype(tensor.entry.dtype.name).newbyteorder("<").str
        header = {"descr": descriptor, "fortran_order": False, "shape": tensor.entry.shape}
        np.lib.format.write_array_header_1_0(file, header)
        self._stream([tensor], lambda position: file)

    def npz(self, file: IO[bytes], tensors: Sequence[Planned]) -> None:
        """Write an uncompressed `.npz` archive."""
        with zipfile.ZipFile(file, "w") as archive:
            for tensor in tensors:
                with archive.open(f"{tensor.entry.name}.npy", "w", force_zip64=True) as member:
                    self.npy(member, tensor)

    def _stream(self, tensors: Sequence[Planned], file_for: Callable[[int], IO[bytes]]) -> None:
        """Write the tensors' bytes in order, each to the file for its position."""
        self._store.expect(planned.weight.values for planned in tensors)
        underflows = [Underflow()] * len(tensors)
        non_finite = set()  # by position
        total = sum(planned.weight.values.bytes for planned in tensors)
        tasks = self._tasks(tensors)
        is_remote = self._store.is_remote
        pieces = execute("converting", total, tasks, self._session, Reach.HERE, is_remote)
        for task, encoded in pieces:
            if isinstance(encoded, CkptscopeError):
                raise encoded
            file_for(task.position).writelines(part.data for part in encoded.data)
            underflows[task.position] = underflows[task.position].merged(encoded.underflow)
            if encoded.has_non_finite:
                non_finite.add(task.position)
        self.non_finite += [tensors[position].weight for position in sorted(non_finite)]
        for planned, lost in zip(tensors, underflows, strict=True):
            if lost.is_serious:
                self.underflows.append((planned.entry, lost))

    def _tasks(self, tensors: Sequence[Planned]) -> Iterator[PieceTask]:
        for position, planned in enumerate(tensors):
            dtype = planned.entry.dtype
            name = origin_of(planned.weight)
            is_suspect = any(map(planned.weight.has_step, (StepKind.DEQUANTIZE, StepKind.AVERAGE)))
            kernel = partial(encode, dtype=dtype, name=name, seek_non_finite=is_suspect)
            for task in piece_tasks(position, kernel, (Input(planned.weight.values, self._store),)):
                # A piece is held until those before it have been written.
                yield task._replace(memory=task.memory + dtype.bytes_for(len(task.piece)))


def _share_storages(tensors: Sequence[Planned]) -> tuple[list[Planned], dict[str, int]]:
    """Return a tensor for each storage to write, and by name the number of each tensor's."""
    stored: list[Planned] = []
    storages = {}
    numbers: dict[object, int] = {}
    seen = set()
    for tensor in tensors:
        weight = tensor.weight
        key: object = (derive.formula(weight.values), tensor.entry.dtype, weight.component)
        if (key, weight.stored.name) in seen:  # a map's copy, which must be free to train apart
            key = tensor.entry.name
        seen.add((key, weight.stored.name))
        if key not in numbers:
            numbers[key] = len(stored)
            stored.append(tensor)
        storages[tensor.entry.name] = numbers[key]
    return stored, storages


def _safetensors_header(entries: Sequence[WrittenTensor], metadata: Mapping[str, str]) -> bytes:
    """Return all that comes before the data: the header's length, and the padded header."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for entry in entries:
        header[entry.name] = {
            "dtype": CODE_BY_DTYPE[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [start, start + entry.bytes],
        }
        start += entry.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def prove_loadable(temporary: Path, final: Path, names: Iterable[str]) -> None:
    """Raise UsageError unless the safetensors library finds these names in a staged file."""
    try:
        with safe_open(temporary, "numpy") as opened:
            if set(opened.keys()) != set(names):
                raise SafetensorError("its names differ from those written")
    except SafetensorError as error:
        message = f"the safetensors library refuses what was to be {final}: {error}"
        hint = "rename or leave out the tensors at fault, or use --max-shard-size"
        raise UsageError(message, hint) from None
