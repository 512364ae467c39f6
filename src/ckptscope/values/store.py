"""Opens the bytes behind a checkpoint's storages."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from ckptscope.core.errors import DamageError, UndecodableError, damage
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor
from ckptscope.formats.contents import Opener
from ckptscope.sources.base import Slice, Source

Openers = Mapping[Address, Opener]


class Store:
    """The means to open each address of a checkpoint.

    It can be pickled: another process then reopens the files that it needs.
    `reopeners` has, for each file, a picklable function that reads its headers again.
    `can_be_inherited` says that a forked process can use it as it is.
    `is_remote` says that a read may cost a round trip.
    """

    def __init__(
        self,
        openers: Openers,
        reopeners: Mapping[str, Callable[[], Openers]] | None = None,
        can_be_inherited: bool = False,
        is_remote: bool = False,
    ) -> None:
        self.is_remote = is_remote
        self.can_be_inherited = can_be_inherited
        self._openers = openers
        self._reopeners = reopeners or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, ({}, self._reopeners)

    def __or__(self, other: "Store") -> "Store":
        """Return a store for the tensors of both. `other` opens an address that they share."""
        return Store(
            {**self._openers, **other._openers},
            {**self._reopeners, **other._reopeners},
            self.can_be_inherited and other.can_be_inherited,
            self.is_remote or other.is_remote,
        )

    @cached_property
    def can_travel(self) -> bool:
        """Whether another process could open every address, which arrays in memory rule out."""
        return all(address.file in self._reopeners for address in self._openers)

    def open(self, address: Address) -> Source:
        """Open the file or the archive member at an address."""
        if address not in self._openers:
            openers = self._reopeners[address.file]()
            return openers[address]()
        return self._openers[address]()

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Say which tensors will be read, so that a remote file can fetch neighbours together."""
        local_files: set[str] = set()  # these have no use for the hint
        for tensor in with_parts(tensors):
            storage = tensor.storage
            if not storage or storage.encoding is not Encoding.RAW:
                continue
            if storage.address.file in local_files:
                continue
            with suppress(KeyError, DamageError):  # reading it will say what is wrong
                source = self.bytes_of(storage)
                start, end = tensor.byte_range
                source.expect(start, end - start)
                if not source.remote and storage.address.embedded is None:
                    local_files.add(storage.address.file)

    def bytes_of(self, storage: Storage) -> Source:
        """Open a storage as it is stored, which for some encodings is not yet its elements."""
        size = storage.size
        if storage.encoding is not Encoding.RAW:
            size = storage.encoded_size
        return Slice(self.open(storage.address), storage.offset, size)


def with_parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield each tensor, and after it those that it is made from, at any depth."""
    for tensor in tensors:
        yield tensor
        if tensor.assembly:
            yield from with_parts(tensor.assembly.parts)


def stored(tensor: Tensor) -> Storage:
    """Return the storage of a tensor whose data is all there.

    Raises:
        UndecodableError: It never had any data.
        DamageError: Some of it is lost.
    """
    storage = tensor.storage
    if storage is None or storage.encoding is Encoding.ABSENT:
        raise UndecodableError("it has a shape but no data", "use a checkpoint that holds weights")
    if not tensor.complete:
        raise incomplete(tensor)
    return storage


def incomplete(tensor: Tensor) -> DamageError:
    """Return the error for a tensor that lacks some of its data."""
    file = tensor.storages[0].address.file
    return damage("truncated", f"{file} lacks data of {tensor.name}", tensors=[tensor.name])
