"""The zip archive of `torch.save` and of TorchScript."""

import re
from collections import Counter
from functools import cache, partial
from typing import Any

from ckptscope.core.errors import damage, malformed, too_many_tensors
from ckptscope.core.formatting import clip, size_text
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.tensors import Role, Storage
from ckptscope.formats.contents import Checksum, Contents, checksums_of
from ckptscope.formats.pytorch.format import ZIP_MARKS
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.storages import TypedStorage, declared_storages, storage_id
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.sources.base import Source
from ckptscope.sources.zip import Entry, Salvage, open_header, open_member, read_index

_LEAST_TENSOR_BYTES = 32  # of opcodes
_STORAGE_REFERENCE = re.compile(rb"tr....QK", re.S)
_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]", re.M)


class Archive:
    """A zip's members, named without the one folder that torch puts them in."""

    def __init__(self, source: Source, unpickling: Unpickling) -> None:
        self.source = source
        self.unpickling = unpickling
        self.contents = unpickling.contents
        self._pickles: dict[str, Pickle] = {}
        self._declared: dict[str, int] = {}
        self._lost: dict[str, int] = {}
        self.index = read_index(source)
        self._entries = self.index.entries if self.index else self._salvage()
        prefix = self._prefix()
        self.members = {
            entry.name[len(prefix) :]: entry
            for entry in self._entries
            if entry.name.startswith(prefix) and not entry.name.endswith("/")
        }
        self._address_prefix = prefix
        self._refuse_duplicates()
        self.big_endian = "byteorder" in self.members and self._is_big_endian()
        self.contents.checksums.append(self._checksums)

    def open(self, name: str) -> Source:
        """A member that is to be parsed."""
        source = open_header(self.source, self.members[name])
        self.contents.openers[source.address] = partial(
            open_member, self.source, self.members[name]
        )
        return source

    def load(self, name: str) -> Pickle:
        if name in self._pickles:
            return self._pickles.pop(name)
        source = self.open(name)
        if source.size > _LEAST_TENSOR_BYTES * MAX_TENSORS:  # counting beats interpreting
            references = sum(len(_STORAGE_REFERENCE.findall(part)) for part in source.chunks())
            if references > MAX_TENSORS:
                raise too_many_tensors(self.source)
        return self.unpickling.load(source, repeats=True)

    def storage(self, name: str, size: int) -> Storage:
        entry = self.members.get(name)
        address = self.source.member_address(self._address_prefix + name)
        present = 0
        if entry:
            self.contents.openers[address] = partial(open_member, self.source, entry)
            present = entry.size - entry.missing
        if present < size:
            self._lost[name] = size - present
        return Storage(address, 0, size, size - present if present < size else 0, self.big_endian)

    def report_damage(self) -> None:
        contents, source = self.contents, self.source
        if self.index is None:
            if source.read_some(source.size - min(64, source.size), 64).strip(b"\0"):
                contents.report_cut(
                    source, source.size + sum(self._lost.values()) + 22, exact=False
                )
            else:
                hint = "a download reserved the space and never filled it; download it again"
                lost = [tensor.name for tensor in contents.tensors if not tensor.complete]
                message = f"{source} is truncated: it ends in zeros where its zip index should be"
                contents.report("truncated", message, hint, lost)
            return
        if self._lost:
            lost = [tensor.name for tensor in contents.tensors if not tensor.complete]
            why = (
                f"{size_text(sum(self._lost.values()))} of its tensors' data is not in the archive"
            )
            contents.report("malformed", f"{source} is malformed: {why}", tensors=lost)
        if self.index.trailing:
            contents.report_trailing(source, self.index.trailing)
        if not any(entry.crc for entry in self._entries):
            contents.report("not-checked", f"{source} was saved without CRC checksums")

    def _salvage(self) -> list[Entry]:
        """`data.pkl` comes first, and gives the sizes of the members that follow it."""
        entries = []
        salvage = Salvage(self.source, self._declared.get)
        for entry in salvage:
            entries.append(entry)
            folder, _, name = entry.name.rpartition("/")
            if name == "data.pkl" and len(entries) == 1:
                pickle = self.unpickling.load(open_header(self.source, entry))
                self.contents.keep(pickle.source)
                self._pickles[name] = pickle
                for key, declared in declared_storages(pickle).items():
                    self._declared[f"{folder}/data/{key}"] = declared.size
        self.index = salvage.index()
        return self.index.entries if self.index else entries

    def _prefix(self) -> str:
        names = [entry.name for entry in self._entries if not entry.name.startswith("__MACOSX/")]
        marked = (name.rpartition("/") for name in names if name.endswith(ZIP_MARKS))
        folders = [folder + slash for folder, slash, name in marked if name in ZIP_MARKS]
        if folders:
            return min(folders, key=len)
        if self.index:
            raise malformed(self.source, "its zip archive holds no pickle")
        message = f"{self.source} is a truncated zip archive: it ends before any tensor is named"
        raise damage("truncated", message)

    def _refuse_duplicates(self) -> None:
        """torch ignores letter case, and may pick another of two members than a scanner does."""
        names = Counter([entry.name.lower() for entry in self._entries])
        if len(names) < len(self._entries):
            raise malformed(
                self.source, f"it has two members named {clip(names.most_common(1)[0][0])}"
            )

    def _is_big_endian(self) -> bool:
        if "data.pkl" in self.members:  # one request then brings both
            entry = self.members["data.pkl"]
            self.source.prefetch(entry.header_offset, entry.stored_size + 4096)
        return self.open("byteorder").read_some(0, 8) == b"big"

    def _checksums(self) -> list[Checksum]:
        return checksums_of(self.source, self._entries)


def read_saved(archive: Archive, prefix: str = "") -> None:
    contents = archive.contents
    if "constants.pkl" in archive.members or any(name[:5] == "code/" for name in archive.members):
        _read_script(archive, contents)
    else:
        contents.details.setdefault("container", "zip")
        _read_pickle(archive, "data", prefix)


def _read_pickle(archive: Archive, stem: str, prefix: str) -> None:
    def resolve(reference: Any) -> TypedStorage | None:
        found = storage_id(reference)
        return found and TypedStorage(
            archive.storage(f"{stem}/{found.key}", found.size), found.dtype
        )

    pickle = archive.load(f"{stem}.pkl")
    walk(archive.unpickling, pickle, resolve, prefix)
    if pickle.damage and archive.index:
        raise malformed(pickle.source, "it ends early") if _is_cut(pickle) else pickle.damage
    archive.contents.partial |= pickle.damage is not None


def _is_cut(pickle: Pickle) -> bool:
    return pickle.damage is not None and pickle.damage.finding.code == "truncated"


def _read_script(archive: Archive, contents: Contents) -> None:
    @cache
    def classes_in(module: str) -> dict[str, set[str]]:
        name = f"code/{module.replace('.', '/')}.py"
        code = (
            archive.open(name).read_all().decode(errors="replace")
            if name in archive.members
            else ""
        )
        return {
            found: set(re.findall(r'"([^"]*)"', names))
            for found, names in _SCRIPT_CLASS.findall(code)
        }

    def parameters_of(class_name: str) -> set[str] | None:
        module, _, name = class_name.rpartition(".")
        return classes_in(module).get(name)

    contents.details["container"] = "TorchScript"
    archive.unpickling.script_parameters = parameters_of
    _read_pickle(archive, "data", "")
    if "constants.pkl" in archive.members:
        # Freezing moves every weight here. Beside parameters, these are a trace's own values.
        frozen = not any(tensor.role is Role.WEIGHT for tensor in contents.tensors)
        first = len(contents.tensors)
        _read_pickle(archive, "constants", "constants")
        contents.metadata.pop("constants", None)
        if not frozen:
            contents.tensors[first:] = [
                t._replace(role=Role.BUFFER) for t in contents.tensors[first:]
            ]
    contents.report(
        "not-checked", f"{archive.source} holds TorchScript code, which was not examined"
    )
