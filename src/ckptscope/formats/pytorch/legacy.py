"""What `torch.save` wrote before zip archives: a stream of pickles, and before that a tar."""

from struct import Struct
from typing import Any

from ckptscope.core.errors import malformed
from ckptscope.core.limits import MAX_RANK
from ckptscope.formats.contents import raw_range
from ckptscope.formats.paddle import FORMAT as PADDLE
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.paddle import PaddleSave, is_paddle
from ckptscope.formats.pytorch.records import STRUCTURE_ERRORS, Persistent
from ckptscope.formats.pytorch.storages import (
    Resolver,
    TypedStorage,
    checked_count,
    checked_view,
    declared_storages,
    storage_dtype,
    storage_id,
    storage_key,
)
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Memory, Source
from ckptscope.sources.cursor import Cursor

MAGIC = 0x1950A86A20F9469CFC6C
_COUNT = Struct("<Q")
_RANK = Struct("<I4x")


def is_unmarked_pickle(head: bytes, source: Source) -> bool:
    """Protocols 0 and 1 have no marker: this sees whether the head makes sense as a pickle."""
    trial = Pickle(Memory(source.address, head))
    if trial.damage is None:
        return bool(trial.globals) or trial.end == source.size > 3 or trial.root == MAGIC
    ran_out = trial.damage.finding.code == "truncated"
    return ran_out and bool(trial.calls or any("torch" in name for name in trial.globals))


def read_pickles(source: Source, unpickling: Unpickling) -> None:
    """A legacy stream, or else a plain pickle."""
    contents = unpickling.contents
    first = unpickling.load(source)
    if type(first.root) is int and first.root == MAGIC:
        contents.details["container"] = "legacy stream"
        main, resolve, end = _read_stream(source, first.end, unpickling)
        walk(unpickling, main, resolve)
    else:
        contents.details["container"] = "plain pickle"
        main, end = first, first.end
        _read_plain(main, unpickling)
    if main.damage:
        raise main.damage
    if end > source.size:
        contents.report_cut(source, end)
    elif end < source.size:
        contents.report_trailing(source, source.size - end)
        following = unpickling.load(source, end)  # a second pickle could hide its imports here
        if following.calls:
            stand_in = unread_data("further pickles", raw_range(source, end, source.size - end))
            contents.add_unread("<after the first pickle>", stand_in)


def _read_plain(pickle: Pickle, unpickling: Unpickling) -> None:
    if not is_paddle(pickle):
        walk(unpickling, pickle, lambda reference: None)
        return
    unpickling.contents.format = PADDLE.name
    save = PaddleSave(pickle)
    walk(unpickling, pickle, lambda reference: None, unwrap_tuple=save.unpaired)
    save.finish(unpickling.contents)


def read_nested_storage(unpickling: Unpickling, source: Source, start: int) -> Any:
    first = _whole(unpickling.load(source, start))
    main, resolve, end = _read_stream(source, first.end, unpickling)
    if type(_whole(main).root) is not Persistent or end > source.size:
        raise malformed(source, "a storage inside its pickle is damaged")
    try:
        return resolve(main.root.key)
    except STRUCTURE_ERRORS:
        return None


def _whole(pickle: Pickle) -> Pickle:
    if pickle.damage:
        raise pickle.damage
    return pickle


def _read_stream(
    source: Source, start: int, unpickling: Unpickling
) -> tuple[Pickle, Resolver, int]:
    """The main pickle, its storages, and where they end. Only the pickle knows their sizes."""
    version = _whole(unpickling.load(source, start))
    system = _whole(unpickling.load(source, version.end))
    main = unpickling.load(source, system.end)
    declared = declared_storages(main)
    listing = main if main.damage else unpickling.load(source, main.end)
    main.damage = listing.damage
    try:
        keys = list(declared) if main.damage else [storage_key(key) for key in listing.root]
        sizes = [declared[key].size for key in keys]
    except STRUCTURE_ERRORS:
        raise malformed(source, "its list of storages disagrees with its tensors") from None

    storages = {}
    end = source.size if main.damage else listing.end
    for key, size in zip(keys, sizes, strict=True):
        storages[key] = raw_range(source, end + _COUNT.size, size)
        end += _COUNT.size + size

    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        return found and TypedStorage(storages[found.key], found.dtype, found.offset)

    return main, resolve, end


def read_tar_members(members: dict[str, Source], unpickling: Unpickling) -> None:
    unpickling.contents.details["container"] = "legacy tar"
    objects: dict[str, Any] = {}
    try:
        _read_tar_storages(members["storages"], objects, unpickling)
        if "tensors" in members:
            _read_tar_tensors(members["tensors"], objects, unpickling)
    except STRUCTURE_ERRORS:
        raise malformed(members["storages"], "its tables make no sense") from None

    def resolve(reference: Any) -> Any:
        if found := storage_id(reference):
            return objects[found.key]
        return None if type(reference) is tuple else objects[storage_key(reference)]

    main = unpickling.load(members["pickle"])
    walk(unpickling, main, resolve)
    _whole(main)


def _next_value(cursor: Cursor, unpickling: Unpickling) -> Any:
    pickle = _whole(unpickling.load(cursor.source, cursor.position))
    cursor.position = pickle.end
    return pickle.root


def _read_tar_storages(source: Source, objects: dict[str, Any], unpickling: Unpickling) -> None:
    cursor = Cursor(source)
    unpickling.contents.keep(source)
    for _ in range(checked_count(_next_value(cursor, unpickling))):
        key, _, storage_class = _next_value(cursor, unpickling)
        dtype = storage_dtype(storage_class)
        size = checked_count(cursor.unpack(_COUNT)[0]) * dtype.block_bytes
        storage = raw_range(source, cursor.position, size)
        objects[storage_key(key)] = TypedStorage(storage, dtype)
        cursor.skip(size)
    if cursor.position < source.size:
        for key, root, offset, _ in _next_value(cursor, unpickling):
            objects[storage_key(key)] = objects[storage_key(root)]._replace(
                offset=checked_count(offset)
            )


def _read_tar_tensors(source: Source, objects: dict[str, Any], unpickling: Unpickling) -> None:
    cursor = Cursor(source)
    for _ in range(checked_count(_next_value(cursor, unpickling))):
        key, storage, _ = _next_value(cursor, unpickling)
        (rank,) = cursor.unpack(_RANK)
        base = objects[storage_key(storage)]
        if rank > MAX_RANK or type(base) is not TypedStorage:
            raise ValueError
        *numbers, offset = cursor.unpack(Struct(f"<{2 * rank + 1}q"))
        # That torch had no scalars: no dimensions meant no elements.
        shape, strides = (numbers[:rank], numbers[rank:]) if rank else ([0], [1])
        objects[storage_key(key)] = checked_view("", base, offset, shape, strides)
