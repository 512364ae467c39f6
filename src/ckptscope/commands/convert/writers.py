"""Streams planned tensors into safetensors or NumPy files."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from ckptscope.commands.convert.plan import Planned
from ckptscope.formats.safetensors.types import DTYPE_BY_CODE
from ckptscope.model.errors import UsageError
from ckptscope.sources.session import Advance
from ckptscope.sources.threads import in_parallel
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, pack

CODE_BY_DTYPE = {dtype: code for code, dtype in DTYPE_BY_CODE.items()}


class Writer:
    def __init__(self, jobs: int, advance: Advance) -> None:
        self._jobs = jobs
        self._advance = advance

    def safetensors(
        self, file: IO[bytes], tensors: Sequence[Planned], metadata: Mapping[str, str]
    ) -> None:
        # Widest first, so that every tensor is aligned for a loader that maps the file.
        ordered = sorted(tensors, key=lambda planned: -planned.entry.dtype.bits)
        header: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for entry, _ in ordered:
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

    def _stream(self, file: IO[bytes], tensors: Iterable[Planned]) -> None:
        def pieces() -> Iterator[tuple[Values, range]]:
            for tensor in tensors:
                values = tensor.open()
                yield from ((values, piece) for piece in values.pieces())

        def encode(task: tuple[Values, range]) -> Array:
            values, piece = task
            bits = values.read(piece.start, piece.stop)
            if values.dtype.block_elements > 1:
                return pack(bits, values.dtype)
            return np.ascontiguousarray(bits, bits.dtype.newbyteorder("<"))

        for _, data in in_parallel(
            encode, pieces(), self._jobs, lambda task: task[0].bytes_held(len(task[1]))
        ):
            file.write(data.data)
            self._advance(data.nbytes)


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
