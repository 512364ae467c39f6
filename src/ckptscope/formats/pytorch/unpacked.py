"""Reads a `torch.save` archive that someone has unzipped into a folder."""

from collections.abc import Callable
from typing import Any

from ckptscope.core.errors import NotFoundError
from ckptscope.core.formatting import plural
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import Contents, raw_range
from ckptscope.formats.pytorch.legacy import read_pickles
from ckptscope.formats.pytorch.storages import TypedStorage, declared_storages, storage_id
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.sources.base import Source


def read_unpacked(
    source: Source, open_sibling: Callable[[str], Source], unpickling: Unpickling
) -> None:
    """List a `data.pkl`, whose storages are the files in the folder `data` beside it."""
    contents = unpickling.contents
    pickle = unpickling.load(source)
    if not declared_storages(pickle):  # then it is only a pickle with that name
        read_pickles(source, unpickling)
        return

    def open_storage(file: str, size: int) -> Storage:
        try:
            data = open_sibling(file)
        except NotFoundError:
            return Storage(Address(file), 0, size, missing=size)
        contents.keep(data)
        return raw_range(data, 0, size)

    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        if found is None:
            return None
        return TypedStorage(open_storage(f"data/{found.key}", found.size), found.dtype)

    contents.details["container"] = "unpacked archive"
    walk(unpickling, pickle, resolve)
    if pickle.damage:
        raise pickle.damage
    _report_unpacked(source, contents)


def _report_unpacked(source: Source, contents: Contents) -> None:
    contents.report(
        "loader-refuses",
        f"{source} is part of a checkpoint that was unpacked, and torch.load needs the archive",
        "load the original file, whatever its name; or `ckptscope convert` this folder",
    )
    lost = [tensor.name for tensor in contents.tensors if not tensor.complete]
    if lost:
        count = plural(len(lost), "tensor")
        message = f"{source}: the folder `data` beside it lacks data of {count}"
        contents.report("missing-file", message, "unpack the whole archive", lost)
