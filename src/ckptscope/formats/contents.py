"""What a reader fills in. Whatever it holds when damage stops the reader is kept."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptscope.core.errors import (
    DamageError,
    NotFoundError,
    malformed,
    over_limit,
    too_many_tensors,
)
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.limits import MAX_ELEMENTS, MAX_RANK, MAX_TENSORS
from ckptscope.core.manifest import File
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Storage, Tensor
from ckptscope.formats.unread import UNREAD
from ckptscope.sources.base import Source

if TYPE_CHECKING:
    from ckptscope.sources.zip import Entry

Opener = Callable[[], Source]


class Checksum(NamedTuple):
    address: Address
    size: int
    crc32: int  # 0 where none was recorded
    open: Opener


def _no_sibling(name: str) -> Source:
    raise NotFoundError(f"{name} does not exist")


class Contents:
    def __init__(self, label: str, open_sibling: Callable[[str], Source] = _no_sibling) -> None:
        self.label = label
        self.open_sibling = open_sibling
        self.format: str | None = None
        self.main: Address | None = None  # the file, or the member of it, that has that format
        self.parts = 1  # the number of files that it says it was split into
        self.has_index = False
        self.promised: list[str] = []  # tensors that an index lists, and that no shard has
        self.files: list[File] = []
        self.tensors: list[Tensor] = []
        self.entries: set[str] = set()  # names that are containers, as against mere prefixes
        self.metadata: dict[str, Any] = {}
        self.config: Mapping[str, Any] = {}  # where the target is one, or is made of several
        self.long_arrays: dict[str, Callable[[], list[Any]]] = {}
        self.details: dict[str, Any] = {}
        self.findings: list[Finding] = []
        self.partial = False
        self.openers: dict[Address, Opener] = {}
        self.checksums: list[Callable[[], Iterable[Checksum]]] = []
        self._uses: dict[str, int] = {}
        self._flagged: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, tensor: Tensor) -> Tensor:
        """Lists a tensor. The second use of a name becomes `name#2`."""
        if len(self.tensors) >= MAX_TENSORS:
            raise too_many_tensors(self.label)
        name = tensor.name
        while tensor.name in self._uses:
            self._uses[name] += 1
            tensor = tensor._replace(name=f"{name}#{self._uses[name]}")
        self._uses[tensor.name] = 1
        self.tensors.append(tensor)
        return tensor

    def add_unread(self, name: str, stand_in: Tensor) -> None:
        """List a stand-in from `formats.unread`, and report that its data was not read."""
        name = self.add(stand_in._replace(name=name)).name
        self.partial = True
        if stand_in.dtype == UNREAD:
            self.flag("not-checked", "records or raw data that were not read,", name)
        else:
            self.flag(
                "unknown-dtype", f"elements that were not read, of dtype {stand_in.dtype},", name
            )

    def set_tensors(self, tensors: list[Tensor]) -> None:
        """Lists all of a file's tensors at once, where their names are known to differ."""
        if len(tensors) > MAX_TENSORS:
            raise too_many_tensors(self.label)
        self.tensors = tensors

    def absorb(self, shard: "Contents") -> None:
        """Takes in all of a shard but its tensors. Of two that state a fact, the first stands."""
        self.format = self.format or shard.format
        self.main = self.main or shard.main
        self.partial |= shard.partial
        self.files += shard.files
        self.entries |= shard.entries
        self.metadata |= shard.metadata | self.metadata
        self.long_arrays = shard.long_arrays | self.long_arrays
        self.details |= shard.details | self.details
        self.findings += shard.findings
        self.openers |= shard.openers
        self.checksums += shard.checksums

    def recorded_checksums(self) -> list[Checksum]:
        return [checksum for listed in self.checksums for checksum in listed()]

    def has(self, code: str) -> bool:
        return any(item.code == code for item in self.findings)

    def keep(self, source: Source) -> Address:
        """Makes a source's bytes available to the tensors stored at its address."""
        self.openers[source.address] = lambda: source
        return source.address

    def report(self, code: str, message: str, hint: str = "", tensors: Iterable[str] = ()) -> None:
        self.findings.append(finding(code, message, hint, tensors))

    def flag(self, code: str, problem: str, name: str) -> None:
        """Reports a tensor's problem, in one finding with all others that have it."""
        self._flagged[code, problem].append(name)

    def report_cut(self, source: Source, expected: int, exact: bool = True) -> None:
        """Reports a source that is shorter than its headers say, and the tensors that suffer."""
        lost = [
            tensor.name
            for tensor in self.tensors
            if not tensor.complete
            and any(part.address.file == source.address.file for part in tensor.storages)
        ]
        about = "" if exact else "at least "
        message = (
            f"{source} is truncated: expected {about}{expected:,} bytes, found {source.size:,} "
            f"({about}{size_text(expected - source.size)} missing)"
        )
        if lost:
            message += f"; {len(lost):,} of {plural(len(self.tensors), 'tensor')} incomplete"
        piece = re.fullmatch(r"(?:.*[/\\])?(.*)\.part0*1of(\d+)", source.address.file)
        if piece:
            message += f"; it is only the first of {piece[2]} pieces"
        self.report("truncated", message, joining_hint(piece[1]) if piece else "", lost)

    def report_trailing(self, source: Source, count: int, consequence: str = "") -> None:
        message = f"{source} has {plural(count, 'trailing byte')}; all tensors are complete"
        self.report("trailing-bytes", message + consequence)

    @contextmanager
    def surviving_damage(self) -> Iterator[None]:
        """Damage inside becomes a finding, and what it hid is missing from the totals."""
        try:
            yield
        except DamageError as error:
            self.findings.append(error.finding)
            self.partial = True

    def finish(self) -> None:
        for (code, problem), names in self._flagged.items():
            what = f"{problem} in {plural(len(names), 'tensor')}"
            self.report(code, f"{self.label}: {what} ({some_of(names)})", tensors=names)
        self._flagged.clear()


def raw_range(source: Source, offset: int, size: int, big_endian: bool = False) -> Storage:
    """A range of a source, which may reach past its end."""
    beyond = offset + size - source.size
    return Storage(source.address, offset, size, min(size, beyond) if beyond > 0 else 0, big_endian)


def checked_shape(dimensions: object, where: object) -> Shape:
    """Dimensions from a file, proven to be few, whole and not negative."""
    if not isinstance(dimensions, tuple | list):
        raise malformed(where, "a shape is not a list of dimensions")
    for size in dimensions:
        if type(size) is not int or size < 0:
            raise malformed(where, "a dimension is negative or not a whole number")
    if len(dimensions) > MAX_RANK:
        raise over_limit(where, f"a tensor of more than {MAX_RANK} dimensions")
    if (prod(dimensions) or prod(filter(None, dimensions))) > MAX_ELEMENTS:
        raise over_limit(where, "a tensor of more than 2^62 elements")
    return tuple(dimensions)


def checksums_of(archive: Source, entries: "list[Entry]") -> list[Checksum]:
    """For the members of a zip archive that are all there."""
    from ckptscope.sources.zip import open_member

    return [
        Checksum(
            archive.member_address(entry.name),
            entry.size,
            entry.crc,
            partial(open_member, archive, entry),
        )
        for entry in entries
        if entry.size and not entry.missing
    ]


def joining_hint(whole: str) -> str:
    """For a file that was cut into pieces to fit a host's limit."""
    return f"join the pieces first: `cat {whole}.part*of* > {whole}`"
