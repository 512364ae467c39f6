"""Streams planned tensors into safetensors or NumPy files."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from ckptscope.commands.convert.casting import encode
from ckptscope.commands.convert.plan import Entry, Planned
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.formats.safetensors.types import DTYPE_BY_CODE
from ckptscope.scan.executor import Reach, execute
from ckptscope.scan.passes import Input, PieceTask, piece_tasks
from ckptscope.scan.underflow import Underflow
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

CODE_BY_DTYPE = {dtype: code for code, dtype in DTYPE_BY_CODE.items()}


class Writer:
    def __init__(self, store: Store, session: Session) -> None:
        self._store, self._session = store, session
        self.flushed: list[tuple[Entry, Underflow]] = []  # where a cast made many values zero

    def safetensors(
        self, file: IO[bytes], tensors: Sequence[Planned], metadata: Mapping[str, str]
    ) -> None:
        # Widest first, so that every tensor is aligned for a loader that maps the file.
        ordered = sorted(tensors, key=lambda planned: -planned.entry.dtype.bits)
        header: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for entry in (planned.entry for planned in ordered):
            offsets = [end, end := end + entry.bytes]
            header[entry.name] = {
                "dtype": CODE_BY_DTYPE[entry.dtype],
                "shape": entry.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._stream(file, ordered)

    def npy(self, file: IO[bytes], tensor: Planned) -> None:
        entry = tensor.entry
        descriptor = np.dtype(entry.dtype.name).newbyteorder("<").str
        np.lib.format.write_array_header_1_0(
            file, {"descr": descriptor, "fortran_order": False, "shape": entry.shape}
        )
        self._stream(file, [tensor])

    def npz(self, file: IO[bytes], tensors: Sequence[Planned]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for tensor in tensors:
                with archive.open(f"{tensor.entry.name}.npy", "w", force_zip64=True) as member:
                    self.npy(member, tensor)

    def _stream(self, file: IO[bytes], tensors: Sequence[Planned]) -> None:
        def tasks() -> Iterator[PieceTask]:
            for position, (entry, values, origin) in enumerate(tensors):
                kernel = partial(encode, dtype=entry.dtype, name=origin)
                for task in piece_tasks(position, kernel, (Input(values, self._store),)):
                    # A piece is held until those before it have been written.
                    yield task._replace(memory=task.memory + entry.dtype.bytes_for(len(task.piece)))

        self._store.expect(planned.values for planned in tensors)
        underflows = [Underflow()] * len(tensors)
        total = sum(planned.values.bytes for planned in tensors)
        for task, encoded in execute("converting", total, tasks(), self._session, Reach.HERE):
            if isinstance(encoded, CkptscopeError):
                raise encoded
            file.writelines(part.data for part in encoded.data)
            underflows[task.position] = underflows[task.position].merged(encoded.underflow)
        for planned, lost in zip(tensors, underflows, strict=True):
            if lost.is_serious:
                self.flushed.append((planned.entry, lost))


def prove_loadable(temporary: Path, final: Path, names: Iterable[str]) -> None:
    try:
        with safe_open(temporary, "numpy") as opened:
            if set(opened.keys()) != set(names):
                raise SafetensorError("its names differ from those written")
    except SafetensorError as error:
        message = f"the safetensors library refuses what was to be {final}: {error}"
        raise UsageError(
            message, "rename or leave out the tensors at fault, or use --max-shard-size"
        ) from None
