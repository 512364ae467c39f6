"""The open bytes behind a checkpoint's storages."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptscope.formats.contents import Opener
from ckptscope.model.errors import DamageError, UndecodableError, damage
from ckptscope.model.tensors import Address, Encoding, Storage, Tensor
from ckptscope.sources.base import Slice, Source


class Store:
    def __init__(self, openers: Mapping[Address, Opener]) -> None:
        self._openers = openers

    def open(self, address: Address) -> Source:
        return self._openers[address]()

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Says which tensors will be read, so that a remote file can fetch neighbours together."""
        local: set[str] = set()
        for tensor in tensors:
            storage = tensor.storage
            if storage and storage.encoding is Encoding.RAW and storage.address.file not in local:
                with suppress(KeyError, DamageError):  # reading it will say what is wrong
                    source, (start, end) = self.bytes_of(storage), tensor.byte_range
                    source.expect(start, end - start)
                    if not source.remote and storage.address.embedded is None:
                        local.add(storage.address.file)

    def bytes_of(self, storage: Storage) -> Source:
        """A storage as it is stored, which for some encodings is not yet its elements."""
        size = storage.size if storage.encoding is Encoding.RAW else storage.encoded_size
        return Slice(self.open(storage.address), storage.offset, size)


def stored(tensor: Tensor) -> Storage:
    """The storage of a tensor whose data is all there."""
    storage = tensor.storage
    if storage is None or storage.encoding is Encoding.ABSENT:
        raise UndecodableError("it has a shape but no data", "use a checkpoint that holds weights")
    if not tensor.complete:
        raise incomplete(tensor)
    return storage


def incomplete(tensor: Tensor) -> DamageError:
    where = tensor.storages[0].address.file
    return damage("truncated", f"{where} lacks data of {tensor.name}", tensors=[tensor.name])
