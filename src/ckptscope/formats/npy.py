"""NumPy's `.npy`, a short header and then one array, and `.npz`, a zip of those."""

import re
from functools import partial
from math import prod
from pathlib import PurePath

from ckptscope.formats.contents import Contents, checked_shape, checksums_of, raw_range
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe
from ckptscope.model.dtypes import numpy_dtype
from ckptscope.model.errors import malformed, over_limit
from ckptscope.model.layout import is_row_major, row_major
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import clip
from ckptscope.sources.base import Source

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16


def _recognises(probe: Probe) -> bool:
    if probe.is_zip:
        return probe.first_zip_member.endswith(".npy") and all(
            name.endswith(".npy") for name in probe.zip_names
        )
    return probe.head.startswith(_MAGIC)


def _read(probe: Probe, contents: Contents) -> None:
    source = probe.source
    if not probe.is_zip:
        end = _read_array(source, PurePath(source.address.file).stem, contents)
        if end > source.size:
            contents.report_cut(source, end)
        elif end < source.size:
            contents.report_trailing(source, source.size - end)
        return
    from ckptscope.sources.zip import open_member

    entries, is_whole = probe.zip
    contents.details["container"] = "npz"
    contents.checksums.append(partial(checksums_of, source, entries))
    for entry in entries:
        with contents.surviving_damage():
            member = open_member(source, entry)
            contents.openers[member.address] = partial(open_member, source, entry)
            if _read_array(member, entry.name.removesuffix(".npy"), contents) > entry.size:
                raise malformed(member, "its shape disagrees with the data's size")
    if not is_whole:
        contents.partial = True
        contents.report_cut(source, source.size + 1, exact=False)


def _read_array(source: Source, name: str, contents: Contents) -> int:
    """Lists the array that a source holds, and gives the position where it ends."""
    prefix = source.read_at(0, 12)
    if not prefix.startswith(_MAGIC):
        raise malformed(source, "it is no NumPy array")
    header_start = 10 if prefix[6] == 1 else 12
    length = int.from_bytes(prefix[8:header_start], "little")
    if length > _LONGEST_HEADER:
        raise over_limit(source, f"a header of {length:,} bytes")
    header, start = source.read_at(header_start, length).decode("latin-1"), header_start + length
    description = re.search(r"""['"]descr['"]: *(?:['"]([<>|=]?)(\w+)|\[)""", header)
    order = re.search(r"""['"]fortran_order['"]: *(True|False)""", header)
    dimensions = re.search(r"""['"]shape['"]: *\(((?: *\d{1,19}L? *,?)*)\)""", header)
    if not (description and order and dimensions):
        raise malformed(source, "its header lacks the dtype, the order or the shape")
    shape = checked_shape([int(size) for size in re.findall(r"\d+", dimensions[1])], source)
    dtype = numpy_dtype(description[2] or "")
    if dtype is None:
        kind = "pickled objects" if description[2] == "O" else "text, dates or records"
        contents.metadata[name] = f"<an array of {kind}>"
        message = f"{contents.label}: {clip(name)}, which holds {kind}"
        contents.report("not-checked", message)
        return source.size
    strides = row_major(shape[::-1])[::-1]
    is_fortran = order[1] == "True" and not is_row_major(shape, strides)
    storage = raw_range(source, start, dtype.bytes_for(prod(shape)), description[1] == ">")
    contents.add(Tensor(name, dtype, shape, storage, strides=strides if is_fortran else None))
    return start + storage.size


FORMAT = Format("numpy", (".npy", ".npz"), _recognises, _read, found_in_folders=False)
