"""Reads NumPy's `.npy`, a short header and then one array, and `.npz`, a zip of those."""

import re
from functools import partial
from math import prod
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.core.dtypes import DTYPES, DType, is_numpy_text, numpy_dtype
from ckptscope.core.errors import malformed, over_limit
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape, column_major, is_row_major
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents, checked_shape, checksums_of, raw_range
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe
from ckptscope.formats.unread import unknown_array, unread_data
from ckptscope.sources.base import Source

if TYPE_CHECKING:
    from ckptscope.formats.pytorch.object_arrays import ObjectArrays

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16
_LONGEST_NUMBER = 30  # digits; any more exceed the limit on elements too
# A type that NumPy lacks is written without its name, and only two can be recognised. NumPy's own
# anonymous bytes have no byte order (`|V2`); with one, two bytes are the bfloat16 of ml_dtypes or
# MLX. ml_dtypes calls no other type a one-byte float, but writes a dozen as `<V1`.
_EXTENSION_TYPES = {"<V2": "bfloat16", ">V2": "bfloat16", "<f1": "float8_e5m2"}


class _Header(NamedTuple):
    """What a `.npy` says of its array, whose data starts at `end`."""

    byte_order: str
    code: str  # such as `f4`; empty for records, which have a list of fields
    is_fortran: bool
    shape: Shape
    end: int

    @property
    def dtype(self) -> DType | None:
        """The dtype, unless it is one that we don't decode."""
        extension = _EXTENSION_TYPES.get(self.byte_order + self.code)
        if extension:
            return DTYPES[extension]
        return numpy_dtype(self.code)

    @property
    def strides(self) -> Shape | None:
        """The strides, unless they are row-major."""
        if not self.is_fortran:
            return None
        strides = column_major(self.shape)
        if is_row_major(self.shape, strides):
            return None
        return strides


def _recognises(probe: Probe) -> bool:
    if not probe.is_zip:
        return probe.head.startswith(_MAGIC)
    if not probe.first_zip_member.endswith(".npy"):  # which saves reading other zips' indexes
        return False
    return all(name.endswith(".npy") for name in probe.zip_names)


def _read(probe: Probe, contents: Contents) -> None:
    reader = _Reader(contents)
    try:
        if probe.is_zip:
            reader.read_archive(probe)
        else:
            reader.read_file(probe.source)
    finally:
        reader.finish()


class _Reader:
    """The reader of one `.npy` or `.npz`."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._object_arrays: ObjectArrays | None = None

    def read_file(self, source: Source) -> None:
        """List a `.npy`, whose array is named after the file."""
        name = PurePath(source.address.file).stem
        end = self._read_array(source, name, prefix="")
        if end > source.size:
            self._contents.report_cut(source, end)
        elif end < source.size:
            self._contents.report_trailing(source, source.size - end)

    def read_archive(self, probe: Probe) -> None:
        """List a `.npz`, whose arrays are named after its members."""
        from ckptscope.sources.zip import open_member

        contents = self._contents
        source = probe.source
        entries, is_whole = probe.zip
        contents.details["container"] = "npz"
        contents.checksums.append(partial(checksums_of, source, entries))
        # Of two members with one name, NumPy takes the last.
        by_name = {entry.name: entry for entry in probe.zip_files}
        for entry in by_name.values():
            with contents.surviving_damage():
                member = open_member(source, entry)
                contents.openers[member.address] = partial(open_member, source, entry)
                name = entry.name.removesuffix(".npy")
                end = self._read_array(member, name, prefix=name)
                if end > entry.size:
                    raise malformed(member, "its shape disagrees with the data's size")
        if not is_whole:
            contents.partial = True
            contents.report_cut(source, source.size + 1, exact=False)

    def finish(self) -> None:
        """Report on the file's arrays of objects, if it has any."""
        if self._object_arrays:
            self._object_arrays.finish()

    def _read_array(self, source: Source, name: str, prefix: str) -> int:
        """List the array that a source holds, and return the position where it ends.

        The tensors inside an array of objects are named under `prefix`.
        """
        header = _read_header(source)
        if header.code == "O":
            return self._read_objects(source, header.end, name, prefix)
        if is_numpy_text(header.code):
            self._contents.metadata[name] = "<an array of text or dates>"
            self._note_no_numbers(name, "text or dates")
            return source.size
        dtype = header.dtype
        if dtype is None:
            return self._add_unread(source, header, name)
        size = dtype.bytes_for(prod(header.shape))
        storage = raw_range(source, header.end, size, big_endian=header.byte_order == ">")
        self._contents.add(Tensor(name, dtype, header.shape, storage, strides=header.strides))
        return header.end + size

    def _read_objects(self, source: Source, start: int, name: str, prefix: str) -> int:
        from ckptscope.formats.pytorch.object_arrays import ObjectArrays

        if self._object_arrays is None:
            self._object_arrays = ObjectArrays(self._contents)
        tensors_before = len(self._contents.tensors)
        end = self._object_arrays.read(source, start, prefix)
        if len(self._contents.tensors) == tensors_before:
            self._note_no_numbers(name, "pickled objects, with no array among them")
        return end

    def _add_unread(self, source: Source, header: _Header, name: str) -> int:
        """List a stand-in for an array that we don't decode, and return where it ends."""
        sized_code = re.fullmatch(r"[A-Za-z](\d{1,19})", header.code)
        if sized_code:
            item_size = int(sized_code[1])
            storage = raw_range(source, header.end, item_size * prod(header.shape))
            stand_in = unknown_array(header.code, storage, header.shape)
        else:
            storage = raw_range(source, header.end, source.size - header.end)
            stand_in = unread_data("records", storage, header.shape)
        self._contents.add_unread(name, stand_in)
        return header.end + storage.size

    def _note_no_numbers(self, name: str, held: str) -> None:
        message = f"{self._contents.label}: {clip(name)}, which holds {held}"
        self._contents.report("not-checked", message)


def _read_header(source: Source) -> _Header:
    """Read a header, which is a Python dictionary's text, without evaluating it."""
    prefix = source.read_at(0, 12)
    if not prefix.startswith(_MAGIC):
        raise malformed(source, "it is not a NumPy array")
    major_version = prefix[6]
    start = 10 if major_version == 1 else 12  # later versions have a longer length
    length = int.from_bytes(prefix[8:start], "little")
    if length > _LONGEST_HEADER:
        raise over_limit(source, f"a header of {length:,} bytes")
    text = source.read_at(start, length).decode("latin-1")
    description = re.search(r"""['"]descr['"]: *(?:['"]([<>|=]?)(\w+)|\[)""", text)
    order = re.search(r"""['"]fortran_order['"]: *(True|False)""", text)
    dimensions = re.search(r"""['"]shape['"]: *\(([0-9L, ]*)\)""", text)
    if not (description and order and dimensions):
        raise malformed(source, "its header lacks the dtype, the order or the shape")
    sizes = [int(digits[:_LONGEST_NUMBER]) for digits in re.findall(r"\d+", dimensions[1])]
    return _Header(
        byte_order=description[1] or "",
        code=description[2] or "",
        is_fortran=order[1] == "True",
        shape=checked_shape(sizes, source),
        end=start + length,
    )


FORMAT = Format("numpy", (".npy", ".npz"), _recognises, _read, found_in_folders=False)
