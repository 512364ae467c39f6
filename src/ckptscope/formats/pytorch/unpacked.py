"""A `torch.save` archive that someone has unzipped into a folder."""

from collections.abc import Callable
from typing import Any

from ckptscope.core.errors import NotFoundError
from ckptscope.core.formatting import plural
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import raw_range
from ckptscope.formats.pytorch import legacy
from ckptscope.formats.pytorch.storages import TypedStorage, declared_storages, storage_id
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.sources.base import Source


def read_unpacked(
    source: Source, open_sibling: Callable[[str], Source], unpickling: Unpickling
) -> None:
    """`source` is a `data.pkl`. Each storage is a file in the folder `data` beside it."""
    contents, pickle = unpickling.contents, unpickling.load(source)
    if not declared_storages(pickle):  # then it is only a pickle with that name
        legacy.read_pickles(source, unpickling)
        return

    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        if found is None:
            return None
        try:
            data = open_sibling(f"data/{found.key}")
        except NotFoundError:
            return TypedStorage(
                Storage(Address(f"data/{found.key}"), 0, found.size, found.size), found.dtype
            )
        contents.keep(data)
        return TypedStorage(raw_range(data, 0, found.size), found.dtype)

    contents.details["container"] = "unpacked archive"
    walk(unpickling, pickle, resolve)
    if pickle.damage:
        raise pickle.damage
    message = (
        f"{source} is part of a checkpoint that was unpacked, and torch.load needs the archive"
    )
    hint = "load the original file, whatever its name; or `ckptscope convert` this folder"
    contents.report("loader-refuses", message, hint)
    if lost := [tensor.name for tensor in contents.tensors if not tensor.complete]:
        message = (
            f"{source}: the folder `data` beside it lacks data of {plural(len(lost), 'tensor')}"
        )
        contents.report("missing-file", message, "unpack the whole archive", lost)
