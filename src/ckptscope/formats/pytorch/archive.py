"""Reads the zip archives of `torch.save` and of TorchScript."""

import re
from collections import Counter
from functools import partial
from typing import Any

from ckptscope.core.errors import damage, malformed, too_many_tensors
from ckptscope.core.formatting import clip, size_text
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.tensors import Role, Storage
from ckptscope.formats.contents import Checksum, checksums_of
from ckptscope.formats.probe import MACOS_RECORDS
from ckptscope.formats.pytorch import ZIP_MARKS
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.script_code import ScriptCode
from ckptscope.formats.pytorch.storages import TypedStorage, declared_storages, storage_id
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.sources.base import Source
from ckptscope.sources.zip import Entry, Salvage, open_header, open_member, read_index

_LEAST_TENSOR_BYTES = 32  # of opcodes
_LEAST_INDEX_BYTES = 22  # a zip's end record
_TAIL_BYTES = 64
_STORAGE_REFERENCE = re.compile(rb"tr....QK", re.S)


class Archive:
    """One of torch's zip archives, whole or cut.

    Attributes:
        index: The zip's index; None where the archive was cut before it.
        members: The entries, named without the one folder that torch puts them in.
    """

    def __init__(self, source: Source, unpickling: Unpickling) -> None:
        self.source = source
        self.unpickling = unpickling
        self.contents = unpickling.contents
        self._salvaged_pickles: dict[str, Pickle] = {}
        self._missing_bytes: dict[str, int] = {}  # of each storage
        self.index = read_index(source)
        if self.index:
            self._entries = self.index.entries
        else:
            self._entries = self._salvage()
        folder = self._folder = self._find_folder()
        self.members = {
            entry.name[len(folder) :]: entry
            for entry in self._entries
            if entry.name.startswith(folder) and not entry.name.endswith("/")
        }
        self._refuse_duplicates()
        self._big_endian = self._is_big_endian()
        self.contents.checksums.append(self._checksums)

    def open(self, name: str) -> Source:
        """Open a member that is to be parsed."""
        entry = self.members[name]
        source = open_header(self.source, entry)
        self.contents.openers[source.address] = partial(open_member, self.source, entry)
        return source

    def load(self, name: str) -> Pickle:
        """Load a member that is a pickle."""
        if name in self._salvaged_pickles:
            return self._salvaged_pickles.pop(name)
        source = self.open(name)
        if source.size > _LEAST_TENSOR_BYTES * MAX_TENSORS:  # counting beats interpreting
            references = sum(len(_STORAGE_REFERENCE.findall(part)) for part in source.chunks())
            if references > MAX_TENSORS:
                raise too_many_tensors(self.source)
        return self.unpickling.load(source, repeats=True)

    def storage(self, name: str, size: int) -> Storage:
        """Return the storage of `size` bytes in a member, which may be short or absent."""
        entry = self.members.get(name)
        address = self.source.member_address(self._folder + name)
        present = 0
        if entry:
            self.contents.openers[address] = partial(open_member, self.source, entry)
            present = entry.size - entry.missing
        missing = 0
        if present < size:
            missing = size - present
            self._missing_bytes[name] = missing
        return Storage(address, 0, size, missing, self._big_endian)

    def report_damage(self) -> None:
        """Report what the archive lacks or has in excess, once its tensors are listed."""
        contents = self.contents
        source = self.source
        if self.index is None:
            self._report_lost_index()
            return
        if self._missing_bytes:
            missing = size_text(sum(self._missing_bytes.values()))
            message = f"{source} is malformed: {missing} of its tensors' data is not in the archive"
            contents.report("malformed", message, tensors=self._incomplete_tensors())
        if self.index.trailing:
            contents.report_trailing(source, self.index.trailing)
        if not any(entry.crc for entry in self._entries):
            contents.report("not-checked", f"{source} was saved without CRC checksums")

    def _report_lost_index(self) -> None:
        source = self.source
        tail = source.read_some(max(0, source.size - _TAIL_BYTES), _TAIL_BYTES)
        if any(tail):
            expected = source.size + sum(self._missing_bytes.values()) + _LEAST_INDEX_BYTES
            self.contents.report_cut(source, expected, exact=False)
            return
        message = f"{source} is truncated: it ends in zeros where its zip index should be"
        hint = "a download reserved the space and never filled it; download it again"
        self.contents.report("truncated", message, hint, self._incomplete_tensors())

    def _incomplete_tensors(self) -> list[str]:
        return [tensor.name for tensor in self.contents.tensors if not tensor.complete]

    def _salvage(self) -> list[Entry]:
        """Return the entries, read from the front, of an archive whose index isn't at its end.

        `data.pkl` comes first, and gives the sizes of the members that follow it.
        """
        entries = []
        sizes: dict[str, int] = {}
        salvage = Salvage(self.source, sizes.get)
        for entry in salvage:
            entries.append(entry)
            folder, _, name = entry.name.rpartition("/")
            if name == "data.pkl" and len(entries) == 1:
                pickle = self.unpickling.load(open_header(self.source, entry))
                self.contents.keep(pickle.source)
                self._salvaged_pickles[name] = pickle
                for key, declared in declared_storages(pickle).items():
                    sizes[f"{folder}/data/{key}"] = declared.size
        self.index = salvage.index()
        if self.index:
            return self.index.entries
        return entries

    def _find_folder(self) -> str:
        """Return the outermost folder that has one of torch's members, with its slash."""
        marked = [entry.name for entry in self._entries if entry.name.endswith(ZIP_MARKS)]
        folders = []
        for path in marked:
            folder, slash, name = path.rpartition("/")
            if name in ZIP_MARKS and not path.startswith(MACOS_RECORDS):
                folders.append(folder + slash)
        if folders:
            return min(folders, key=len)
        if self.index:
            raise malformed(self.source, "its zip archive holds no pickle")
        message = f"{self.source} is a truncated zip archive: it ends before any tensor is named"
        raise damage("truncated", message)

    def _refuse_duplicates(self) -> None:
        """Refuse two members of one name, of which torch may pick another than a scanner does."""
        names = Counter([entry.name.lower() for entry in self._entries])  # torch ignores the case
        if len(names) < len(self._entries):
            repeated, _ = names.most_common(1)[0]
            raise malformed(self.source, f"it has two members named {clip(repeated)}")

    def _is_big_endian(self) -> bool:
        if "byteorder" not in self.members:
            return False
        if "data.pkl" in self.members:  # one request then brings both
            entry = self.members["data.pkl"]
            self.source.prefetch(entry.header_offset, entry.stored_size + 4096)
        return self.open("byteorder").read_some(0, 8) == b"big"

    def _checksums(self) -> list[Checksum]:
        return checksums_of(self.source, self._entries)


def read_saved(archive: Archive, prefix: str = "") -> None:
    """List an archive that has a `data.pkl`. What `torch.save` wrote is named under `prefix`."""
    members = archive.members
    if "constants.pkl" in members or any(name.startswith("code/") for name in members):
        _read_script(archive)
    else:
        archive.contents.details.setdefault("container", "zip")
        _read_pickle(archive, "data", prefix)


def _read_pickle(archive: Archive, stem: str, prefix: str) -> None:
    """List the member `STEM.pkl`, whose storages are in the folder `STEM`."""

    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        if found is None:
            return None
        return TypedStorage(archive.storage(f"{stem}/{found.key}", found.size), found.dtype)

    pickle = archive.load(f"{stem}.pkl")
    walk(archive.unpickling, pickle, resolve, prefix)
    if pickle.damage is None:
        return
    if archive.index is None:  # the archive reports that it was cut
        archive.contents.partial = True
    elif pickle.damage.finding.code == "truncated":
        raise malformed(pickle.source, "it ends early")
    else:
        raise pickle.damage


def _read_script(archive: Archive) -> None:
    def read_code(member: str) -> bytes:
        if member not in archive.members:
            return b""
        return archive.open(member).read_all()

    contents = archive.contents
    contents.details["container"] = "TorchScript"
    archive.unpickling.find_script_class = ScriptCode(read_code).find_class
    _read_pickle(archive, "data", "")
    if "constants.pkl" in archive.members:
        _read_script_constants(archive)
    message = f"{archive.source} holds TorchScript code, which was not examined"
    contents.report("not-checked", message)


def _read_script_constants(archive: Archive) -> None:
    """List the constants: a frozen module's weights or, beside parameters, a trace's own values."""
    contents = archive.contents
    has_parameters = any(tensor.role is Role.WEIGHT for tensor in contents.tensors)
    first = len(contents.tensors)
    _read_pickle(archive, "constants", "constants")
    contents.metadata.pop("constants", None)
    if has_parameters:
        constants = contents.tensors[first:]
        contents.tensors[first:] = [tensor._replace(role=Role.BUFFER) for tensor in constants]
