"""Collects what a reader finds in a file. Whatever it holds when damage stops it is kept."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptscope.core.dtypes import UNREAD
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
from ckptscope.sources.base import Source

if TYPE_CHECKING:
    from ckptscope.core.ranks import Piece, Replica
    from ckptscope.sources.zip import Entry

Opener = Callable[[], Source]

# The path of a piece of a file that was split to fit a host's limit, such as `a.gguf.part1of2`.
PIECE_PATH = r"(?:.*[/\\])?(?P<whole>.*)\.part(?P<number>\d+)of(?P<count>\d+)"


class Checksum(NamedTuple):
    """The CRC that an archive records for one of its members, or an index for a tensor."""

    address: Address
    size: int
    crc32: int  # 0 where none was recorded
    open: Opener
    is_castagnoli: bool = False  # CRC-32C, rather than zip's CRC-32


def _no_sibling(name: str) -> Source:
    raise NotFoundError(f"{name} does not exist")


class Contents:
    """The tensors, metadata and findings of a file, or of several files that are one checkpoint.

    Attributes:
        label: Its path, for messages.
        open_sibling: Opens a file in the same folder, such as a graph's external data.
        format: The name of its format, once that is known.
        main: The file, or the member of it, that has that format.
        parts: The number of files that it says it was split into.
        has_index: Whether an index lists its shards.
        index_has_metadata: Whether that index has a `metadata` object, even an empty one.
        pickle_protocol: The newest that any of its pickles has; 0 if none states one.
        promised: Tensors that an index lists, and that no shard has.
        files: Each file behind it.
        tensors: All that it holds, under their whole paths.
        prepacked: The copies of weights that ONNX Runtime has added to a graph's data files.
        pieces: By name, where each tensor that one rank saved of a larger one lies in that.
        replicas: In a save by several ranks, the values that more than one file holds.
        may_lack_last_rank: Whether a lost last rank would leave no trace in the other files.
        entries: The paths of its nested containers, such as `state_dict`; not mere name prefixes.
        metadata: What it holds besides tensors.
        metadata_types: The type that each key is stored as, where the format has its own types.
        config: Its config, where the target is one, or is made of several.
        long_arrays: For each metadata array, a function that reads all of it.
        details: Facts about the file, rather than the model.
        findings: What its readers reported.
        partial: Whether tensors are missing from the list.
        openers: For each address of a storage, a function that opens it.
        checksums: Functions that list the recorded CRCs, which few commands need.
        read_epsilons: Reads from an exported program each norm's epsilon, by the name of its
            running variance.
    """

    def __init__(self, label: str, open_sibling: Callable[[str], Source] = _no_sibling) -> None:
        self.label = label
        self.open_sibling = open_sibling
        self.format: str | None = None
        self.main: Address | None = None
        self.parts = 1
        self.has_index = False
        self.index_has_metadata = False
        self.pickle_protocol = 0
        self.promised: list[str] = []
        self.files: list[File] = []
        self.tensors: list[Tensor] = []
        self.prepacked: list[Storage] = []
        self.pieces: dict[str, Piece] = {}
        self.replicas: list[Replica] = []
        self.may_lack_last_rank = False
        self.entries: set[str] = set()
        self.metadata: dict[str, Any] = {}
        self.metadata_types: dict[str, str] = {}
        self.config: Mapping[str, Any] = {}
        self.long_arrays: dict[str, Callable[[], list[Any]]] = {}
        self.details: dict[str, Any] = {}
        self.findings: list[Finding] = []
        self.partial = False
        self.openers: dict[Address, Opener] = {}
        self.checksums: list[Callable[[], Iterable[Checksum]]] = []
        self.read_epsilons: Callable[[], Mapping[str, float]] = dict
        self._uses: dict[str, int] = {}
        self._flagged: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, tensor: Tensor) -> Tensor:
        """List a tensor, and return it as listed. The second use of a name becomes `name#2`."""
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
        """List all of a file's tensors at once, where their names are known to differ."""
        if len(tensors) > MAX_TENSORS:
            raise too_many_tensors(self.label)
        self.tensors = tensors

    def absorb(self, shard: "Contents") -> None:
        """Merge in everything from a shard but its tensors. On a conflict, the first shard wins."""
        self.format = self.format or shard.format
        self.main = self.main or shard.main
        self.partial |= shard.partial
        self.pickle_protocol = max(self.pickle_protocol, shard.pickle_protocol)
        self.files += shard.files
        self.entries |= shard.entries
        self.metadata |= shard.metadata | self.metadata
        self.metadata_types = shard.metadata_types | self.metadata_types
        self.long_arrays = shard.long_arrays | self.long_arrays
        self.details |= shard.details | self.details
        self.findings += shard.findings
        self.openers |= shard.openers
        self.checksums += shard.checksums

    def recorded_checksums(self) -> list[Checksum]:
        """Return the CRCs that its archives record."""
        return [checksum for listed in self.checksums for checksum in listed()]

    def has(self, code: str) -> bool:
        """Return whether a finding of this code has been reported."""
        return any(item.code == code for item in self.findings)

    def keep(self, source: Source) -> Address:
        """Make a source's bytes available to the tensors stored at its address."""
        self.openers[source.address] = lambda: source
        return source.address

    def report(self, code: str, message: str, hint: str = "", tensors: Iterable[str] = ()) -> None:
        """Add a finding, whose message names the file. The arguments are those of `finding`."""
        self.findings.append(finding(code, message, hint, tensors))

    def flag(self, code: str, problem: str, name: str) -> None:
        """Report a tensor's problem, in one finding with all others that have it."""
        self._flagged[code, problem].append(name)

    def report_cut(self, source: Source, expected: int, exact: bool = True) -> None:
        """Report a source that is shorter than its headers say, and the incomplete tensors."""
        lost = [
            tensor.name
            for tensor in self.tensors
            if not tensor.complete
            and any(part.address.file == source.address.file for part in tensor.storages)
        ]
        expected_text = f"{expected:,} bytes"
        missing_text = f"{size_text(expected - source.size)} missing"
        if not exact:
            expected_text = f"at least {expected_text}"
            missing_text = f"at least {missing_text}"
        message = (
            f"{source} is truncated: expected {expected_text}, found {source.size:,} "
            f"({missing_text})"
        )
        if lost:
            message += f"; {len(lost):,} of {plural(len(self.tensors), 'tensor')} incomplete"
        hint = ""
        piece = re.fullmatch(PIECE_PATH, source.address.file)
        if piece and int(piece["number"]) == 1:
            message += f"; it is only the first of {piece['count']} pieces"
            hint = joining_hint(piece["whole"])
        self.report("truncated", message, hint, lost)

    def report_trailing(self, source: Source, count: int, consequence: str = "") -> None:
        """Report `count` bytes after the last tensor."""
        message = f"{source} has {plural(count, 'trailing byte')}; all tensors are complete"
        self.report("trailing-bytes", message + consequence)

    @contextmanager
    def surviving_damage(self) -> Iterator[None]:
        """Turn damage inside the block into a finding, and mark the list as partial."""
        try:
            yield
        except DamageError as error:
            self.findings.append(error.finding)
            self.partial = True

    def finish(self) -> None:
        """Report the problems that were flagged, each once."""
        for (code, problem), names in self._flagged.items():
            message = f"{problem} in {plural(len(names), 'tensor')} ({some_of(names)})"
            self.findings.append(finding(code, message, tensors=names, path=self.label))
        self._flagged.clear()


def raw_range(source: Source, offset: int, size: int, big_endian: bool = False) -> Storage:
    """Return the storage at a range of a source, which may reach past its end."""
    beyond = offset + size - source.size
    missing = 0
    if beyond > 0:
        missing = min(size, beyond)
    return Storage(source.address, offset, size, missing, big_endian)


def checked_shape(dimensions: object, where: object) -> Shape:
    """Return dimensions from a file as a shape. Raise DamageError if they are invalid or huge."""
    if not isinstance(dimensions, tuple | list):
        raise malformed(where, "a shape is not a list of dimensions")
    for size in dimensions:
        if type(size) is not int or size < 0:
            raise malformed(where, "a dimension is negative or not a whole number")
    if len(dimensions) > MAX_RANK:
        raise over_limit(where, f"a tensor of more than {MAX_RANK} dimensions")
    elements = prod(dimensions)
    if elements == 0:  # an empty tensor's other dimensions must be within the limit too
        elements = prod(size for size in dimensions if size)
    if elements > MAX_ELEMENTS:
        raise over_limit(where, "a tensor of more than 2^62 elements")
    return tuple(dimensions)


def checksums_of(archive: Source, entries: "list[Entry]") -> list[Checksum]:
    """Return the checksums of those members of a zip archive that are all there."""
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
    """Return the remedy for a file that was cut into pieces to fit a host's limit."""
    return f"join the pieces first: `cat {whole}.part*of* > {whole}`"
