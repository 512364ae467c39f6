"""The open bytes behind a checkpoint's storages."""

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
    """Opens addresses. It can be pickled: another process then reopens the files that it needs.

    `reopeners` has, for each file, a picklable function that reads its headers again.
    `can_be_inherited` says that a forked process can use it as it is.
    """

    def __init__(
        self,
        openers: Openers,
        reopeners: Mapping[str, Callable[[], Openers]] | None = None,
        can_be_inherited: bool = False,
    ) -> None:
        self.can_be_inherited = can_be_inherited
        self._openers = openers
        self._reopeners = reopeners or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, ({}, self._reopeners)

    def __or__(self, other: "Store") -> "Store":
        """For tensors of two checkpoints."""
        return Store(
            {**self._openers, **other._openers},
            {**self._reopeners, **other._reopeners},
            self.can_be_inherited and other.can_be_inherited,
        )

    @cached_property
    def can_travel(self) -> bool:
        """Whether another process could open all of it. Arrays in memory it could not."""
        return all(address.file in self._reopeners for address in self._openers)

    def open(self, address: Address) -> Source:
        if address not in self._openers:
            return self._reopeners[address.file]()[address]()
        return self._openers[address]()

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Says which tensors will be read, so that a remote file can fetch neighbours together."""
        local: set[str] = set()
        for tensor in with_parts(tensors):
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


def with_parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        if tensor.assembly:
            yield from with_parts(tensor.assembly.parts)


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
