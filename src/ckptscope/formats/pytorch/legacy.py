"""Reads plain pickles, and what `torch.save` wrote before zips: a stream of pickles, or a tar."""

from struct import Struct
from typing import Any, NamedTuple

from ckptscope.core.errors import malformed
from ckptscope.core.limits import MAX_RANK
from ckptscope.formats.contents import raw_range
from ckptscope.formats.paddle import FORMAT as PADDLE
from ckptscope.formats.pytorch import LEGACY_MAGIC
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.paddle import PaddleSave, is_paddle
from ckptscope.formats.pytorch.records import STRUCTURE_ERRORS, Persistent
from ckptscope.formats.pytorch.storages import (
    Resolver,
    TypedStorage,
    checked_count,
    checked_view,
    declared_storages,
    resolve_nothing,
    storage_dtype,
    storage_id,
    storage_key,
)
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

_COUNT = Struct("<Q")  # of elements, before each storage's data
_RANK = Struct("<I4x")


class _Stream(NamedTuple):
    """A legacy stream's main pickle, the way to its storages, and the position after them."""

    main: Pickle
    resolve: Resolver
    end: int


def read_pickles(source: Source, unpickling: Unpickling) -> None:
    """List a file that starts with a pickle: a legacy stream, or else a plain pickle."""
    contents = unpickling.contents
    first = unpickling.load(source)
    if type(first.root) is int and first.root == LEGACY_MAGIC:
        contents.details["container"] = "legacy stream"
        main, resolve, end = _load_stream(source, first.end, unpickling)
        walk(unpickling, main, resolve)
    else:
        contents.details["container"] = "plain pickle"
        main = first
        end = first.end
        _read_plain(main, unpickling)
    if main.damage:
        raise main.damage
    if end > source.size:
        contents.report_cut(source, end)
    elif end < source.size:
        _read_trailing(source, end, unpickling)


def read_nested_storage(unpickling: Unpickling, source: Source, start: int) -> Any:
    """Return the one storage of a legacy stream that lies inside a pickle, or None."""
    magic = unpickling.load_whole(source, start)
    main, resolve, end = _load_stream(source, magic.end, unpickling)
    if main.damage:
        raise main.damage
    if type(main.root) is not Persistent or end > source.size:
        raise malformed(source, "a storage inside its pickle is damaged")
    try:
        return resolve(main.root.key)
    except STRUCTURE_ERRORS:
        return None


def _read_plain(pickle: Pickle, unpickling: Unpickling) -> None:
    if not is_paddle(pickle):
        walk(unpickling, pickle, resolve_nothing)
        return
    unpickling.contents.format = PADDLE.name
    save = PaddleSave(pickle)
    walk(unpickling, pickle, resolve_nothing, unwrap_tuple=save.unwrap_pair)
    save.finish(unpickling.contents)


def _read_trailing(source: Source, start: int, unpickling: Unpickling) -> None:
    """Report the bytes after the end, where a second pickle could hide imports or weights."""
    size = source.size - start
    unpickling.contents.report_trailing(source, size)
    following = unpickling.load(source, start)
    if following.calls:
        stand_in = unread_data("further pickles", raw_range(source, start, size))
        unpickling.contents.add_unread("<after the first pickle>", stand_in)


def _load_stream(source: Source, start: int, unpickling: Unpickling) -> _Stream:
    """Load the pickles that follow the magic number, and find the storages after them.

    The last pickle lists the storages' order. Only the main one knows their sizes.
    """
    version = unpickling.load_whole(source, start)
    system = unpickling.load_whole(source, version.end)
    main = unpickling.load(source, system.end)
    declared = declared_storages(main)
    # Without the list, the storages are placed past the end, and so are all missing.
    order: Any = declared
    end = source.size
    if not main.damage:
        listing = unpickling.load(source, main.end)
        main.damage = listing.damage
        if not listing.damage:
            order = listing.root
            end = listing.end

    storages = {}
    try:
        for key in map(storage_key, order):
            size = declared[key].size
            storages[key] = raw_range(source, end + _COUNT.size, size)
            end += _COUNT.size + size
    except STRUCTURE_ERRORS:
        raise malformed(source, "its list of storages disagrees with its tensors") from None

    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        if found is None:
            return None
        return TypedStorage(storages[found.key], found.dtype, found.offset)

    return _Stream(main, resolve, end)


def read_tar_members(members: dict[str, Source], unpickling: Unpickling) -> None:
    """List torch's oldest format: a tar of a pickle, and tables of its storages and tensors."""
    unpickling.contents.details["container"] = "legacy tar"
    try:
        objects = _read_tar_storages(members["storages"], unpickling)
        if "tensors" in members:
            _add_tar_tensors(members["tensors"], objects, unpickling)
    except STRUCTURE_ERRORS:
        raise malformed(members["storages"], "its tables make no sense") from None

    def resolve(reference: Any) -> Any:
        found = storage_id(reference)
        if found:
            return objects[found.key]
        if type(reference) is tuple:  # a module's class
            return None
        return objects[storage_key(reference)]

    main = unpickling.load(members["pickle"])
    walk(unpickling, main, resolve)
    if main.damage:
        raise main.damage


def _read_tar_storages(source: Source, unpickling: Unpickling) -> dict[str, Any]:
    """Return the storages by their keys, with the views of them that the table ends in."""
    cursor = Cursor(source)
    unpickling.contents.keep(source)
    storages = {}
    count = checked_count(_take_pickled(cursor, unpickling))
    for _ in range(count):
        key, _, storage_class = _take_pickled(cursor, unpickling)
        dtype = storage_dtype(storage_class)
        (elements,) = cursor.unpack(_COUNT)
        size = checked_count(elements) * dtype.block_bytes
        storages[storage_key(key)] = TypedStorage(raw_range(source, cursor.position, size), dtype)
        cursor.skip(size)
    if cursor.position < source.size:
        for key, base_key, offset, _ in _take_pickled(cursor, unpickling):
            base = storages[storage_key(base_key)]
            storages[storage_key(key)] = base._replace(offset=checked_count(offset))
    return storages


def _add_tar_tensors(source: Source, objects: dict[str, Any], unpickling: Unpickling) -> None:
    """Add the table's tensors to the storages in `objects`, with which they share their keys."""
    cursor = Cursor(source)
    count = checked_count(_take_pickled(cursor, unpickling))
    for _ in range(count):
        key, base_key, _ = _take_pickled(cursor, unpickling)
        (rank,) = cursor.unpack(_RANK)
        base = objects[storage_key(base_key)]
        if rank > MAX_RANK or type(base) is not TypedStorage:
            raise ValueError
        *numbers, offset = cursor.unpack(Struct(f"<{2 * rank + 1}q"))
        shape = numbers[:rank]
        strides = numbers[rank:]
        if rank == 0:  # that torch had no scalars: no dimensions meant no elements
            shape = [0]
            strides = [1]
        objects[storage_key(key)] = checked_view("", base, offset, shape, strides)


def _take_pickled(cursor: Cursor, unpickling: Unpickling) -> Any:
    """Return the value of the pickle at the cursor, and move past it."""
    pickle = unpickling.load_whole(cursor.source, cursor.position)
    cursor.position = pickle.end
    return pickle.root
