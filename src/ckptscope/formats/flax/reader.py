"""Lists the arrays of a Flax file. Each is an extension: its shape, its dtype's name, its bytes."""

from collections.abc import Iterator
from itertools import count, islice, takewhile
from math import prod

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import DamageError, malformed, too_many_tensors
from ckptscope.core.limits import MAX_RANK, MAX_TENSORS
from ckptscope.core.recipes import Chained
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.flax.messagepack import Blob, Document, List, Scalar
from ckptscope.formats.jax_trees import Path, add_leaves
from ckptscope.formats.unread import is_unread, unknown_array, unread_data
from ckptscope.sources.base import Source

_ARRAY, _COMPLEX, _NUMPY_SCALAR = 1, 2, 3  # the codes of Flax's extensions
_CHUNKED = "__msgpack_chunked_array__"  # marks a map that holds the pieces of one large array
_PLACEHOLDER = "PLACEHOLDER://"  # what an older Orbax leaves in place of an array
_MOST_LEAVES_BEFORE_ARRAY = 100_000
_LONGEST_FIRST_PATH = 256  # bytes; a shorter file may be cut before its first array
_LONGEST_PLAIN_BYTES = 1024  # a longer binary string may be weights

Leaves = dict[Path, Tensor | Scalar]


def holds_arrays(source: Source) -> bool:
    """Return whether a file starts as a MessagePack tree with one of Flax's arrays in it."""
    try:
        leaves = islice(_leaves_of(Document(source)), _MOST_LEAVES_BEFORE_ARRAY)
        return any(isinstance(leaf, Tensor) and not is_unread(leaf) for _, leaf in leaves)
    except DamageError as error:
        return error.finding.code == "truncated" and source.size < _LONGEST_FIRST_PATH


def read_tree(source: Source, contents: Contents) -> None:
    """List a file's arrays. Its other leaves are metadata."""
    document = Document(source)
    leaves: Leaves = {}
    try:
        for path, leaf in _leaves_of(document):
            leaves[path] = leaf
            if len(leaves) > MAX_TENSORS:
                raise too_many_tensors(source)
    finally:
        leaves = _with_chunks_joined(leaves, source)
        _add(leaves, contents)
    if any(path[-1:] == (_CHUNKED,) for path in leaves):
        raise malformed(source, "the chunks of an array don't match its shape")
    if extra := source.size - document.cursor.position:
        contents.report_trailing(source, extra, ", but Flax refuses the file")


def _leaves_of(document: Document) -> Iterator[tuple[Path, Tensor | Scalar]]:
    for path, leaf in document.leaves():
        if not isinstance(leaf, Blob):
            yield path, leaf
        elif leaf.code in (_ARRAY, _NUMPY_SCALAR):
            yield path, _read_array(document, leaf)
        elif leaf.code == _COMPLEX:
            yield path, "<a complex number>"
        elif leaf.code is None and leaf.size <= _LONGEST_PLAIN_BYTES:
            yield path, f"<{leaf.size:,} bytes>"
        else:
            yield path, unread_data("raw bytes", raw_range(document.source, leaf.start, leaf.size))


def _read_array(document: Document, extension: Blob) -> Tensor:
    """Return the nameless array that an extension holds."""
    source = document.source
    fields, dimensions = document.next_token(), document.next_token()
    is_triple = isinstance(fields, List) and fields.length == 3
    if not (is_triple and isinstance(dimensions, List) and dimensions.length <= MAX_RANK):
        raise document.nonsense()
    shape = checked_shape([document.next_token() for _ in range(dimensions.length)], source)
    type_name, data = document.next_token(), document.next_token()
    if not (isinstance(type_name, str) and isinstance(data, Blob)):
        raise document.nonsense()
    if data.start + data.size != extension.start + extension.size:
        raise document.nonsense()

    storage = raw_range(source, data.start, data.size)
    dtype = DTYPES.get(type_name)
    if dtype is None or dtype.block_elements > 1 or not dtype.block_bytes:
        return unknown_array(type_name, storage, shape)
    if dtype.bytes_for(prod(shape)) != data.size:
        raise malformed(
            source, f"the array at byte {data.start:,} has the wrong size for its shape"
        )
    return Tensor("", dtype, shape, storage)


def _with_chunks_joined(leaves: Leaves, source: Source) -> Leaves:
    """Return the leaves, with one array for each map of chunks that make one up."""
    joined = {}
    for path in leaves:
        if path[-1:] == (_CHUNKED,) and (array := _joined(path[:-1], leaves, source)):
            joined[path[:-1]] = array
    result: Leaves = {}
    for path, leaf in leaves.items():
        owner = next((own for own in (path[:-1], path[:-2]) if own in joined), path)
        result[owner] = joined.get(owner, leaf)
    return result


def _joined(path: Path, leaves: Leaves, source: Source) -> Tensor | None:
    def items_of(key: str) -> list[Tensor | Scalar]:
        paths = ((*path, key, str(index)) for index in count())
        return [leaves[own] for own in takewhile(leaves.__contains__, paths)]

    shape = checked_shape(items_of("shape"), source)
    chunks = [chunk for chunk in items_of("chunks") if isinstance(chunk, Tensor)]
    dtypes = {chunk.dtype for chunk in chunks}
    if len(dtypes) != 1 or sum(chunk.elements for chunk in chunks) != prod(shape):
        return None
    return Tensor("", dtypes.pop(), shape, assembly=Derived(Chained(), tuple(chunks)))


def _add(leaves: Leaves, contents: Contents) -> None:
    arrays = {}
    for path, leaf in leaves.items():
        name = ".".join(path)
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            contents.add_unread(name, unread_data("an array that lies in another file"))
        elif not isinstance(leaf, Tensor):
            contents.metadata[name] = leaf
        elif is_unread(leaf):
            contents.add_unread(name, leaf)
        else:
            arrays[path] = leaf
    add_leaves(arrays, contents)
