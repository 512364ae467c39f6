"""The files that a conversion writes, and those that it would replace."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptscope.commands.convert.plan import Planned
from ckptscope.commands.convert.torch_archive import TORCH_DTYPES
from ckptscope.commands.convert.writers import CODE_BY_DTYPE, Writer, prove_loadable
from ckptscope.commands.outputs import local_output
from ckptscope.core.documents import Json
from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UsageError, both_given
from ckptscope.core.formatting import plural, some_of
from ckptscope.layouts.names import loader_name
from ckptscope.sources.output import Staging, claim, staged
from ckptscope.sources.session import Target
from ckptscope.userfiles.presets import ConvertPreset
from ckptscope.values.numbers import is_native

_NUMPY_DTYPES = frozenset(filter(is_native, DTYPES.values()))
_DTYPES_BY_SUFFIX: dict[str, Container[str]] = {
    ".safetensors": CODE_BY_DTYPE,
    **dict.fromkeys((".pt", ".pth", ".bin"), TORCH_DTYPES),
    **dict.fromkeys((".npz", ".npy"), _NUMPY_DTYPES),
}
_SUFFIXES = tuple(_DTYPES_BY_SUFFIX)


class Destination:
    """Where a conversion goes: one file, or a folder with shards and the files beside them.

    Args:
        output: A file, or a folder.
        output_dir: A folder.
        rules: The preset, which may name a folder, and names the file in it.

    Attributes:
        path: The file of weights; where there are shards, the one that they are named after.
        is_folder: Whether the user named a folder.
        storable: The dtypes that its format has.
        companion_names: The names of the config and tokenizer files that go with the weights.
        has_default_name: Whether it is a folder, in which no preset names the weights.
        components: The folder within it for each component of a pipeline.
    """

    def __init__(
        self, output: Target | None, output_dir: Target | None, rules: ConvertPreset
    ) -> None:
        named = _named_path(output, output_dir, rules)
        self.is_folder = named.suffix not in _SUFFIXES and (not output or _means_folder(output))
        self.path = named / rules.output_name if self.is_folder else named
        if self.path.suffix not in _SUFFIXES:
            raise UsageError(f"can't write {named}", f"end its name in {', '.join(_SUFFIXES)}")
        self._is_safetensors = self.path.suffix == ".safetensors"
        self.has_default_name = self.is_folder and rules.output_name == ConvertPreset().output_name
        self.storable = _DTYPES_BY_SUFFIX[self.path.suffix]
        self.companion_names: set[str] = set()
        self.components: dict[str, Destination] = {}
        self._companions: dict[Path, bytes] = {}
        self._metadata: Mapping[str, str] = {}
        self._shards: dict[Path, Sequence[Planned]] = {}

    @property
    def files(self) -> list[Path]:
        """The files of weights, and last their index if they are several."""
        if self.components:
            return [path for own in self.components.values() for path in own.files]
        if len(self._shards) > 1:
            return [*self._shards, self._index]
        return list(self._shards)

    @property
    def companions(self) -> list[Path]:
        """The other files that are to be written, since they aren't there already."""
        within = (path for own in self.components.values() for path in own.companions)
        return [*self._companions, *within]

    def add_component(self, name: str) -> "Destination":
        """Return the folder for a pipeline's component, which is written along with this one."""
        self.components[name] = Destination(None, self.path.parent / name, ConvertPreset())
        return self.components[name]

    def rename(self, name: str) -> None:
        """Give the weights the name that their loader looks for, unless the user chose one."""
        if self.has_default_name:
            self.path = self.path.with_name(name)

    def add_companions(self, files: Mapping[str, bytes]) -> None:
        """Add files to write beside the weights. One that is there already, unchanged, stays."""
        self.companion_names.update(files)
        for name, data in files.items():
            path = self.path.parent / name
            with suppress(OSError):
                if path.read_bytes() == data:
                    continue
            self._companions[path] = data

    def refuse_leftovers(self, names: Iterable[str], reason: str) -> None:
        """Refuse a folder that has any of these files, which a loader would wrongly use."""
        if loader_name(self.path.name) is None:
            return
        if found := [name for name in names if os.path.lexists(self.path.parent / name)]:
            message = f"{self.path.parent} holds {some_of(found)}, {reason}"
            raise UsageError(message, "name an empty folder as the output")

    def assign(
        self, tensors: Sequence[Planned], metadata: Mapping[str, str], max_shard_size: int | None
    ) -> None:
        """Share the tensors out among files. Raise UsageError if the format can't hold them so."""
        self._metadata = metadata
        if not self._is_safetensors and max_shard_size:
            raise UsageError("only safetensors can be sharded", "drop --max-shard-size")
        if self.path.suffix == ".npy" and len(tensors) != 1:
            selected = plural(len(tensors), "tensor")
            message = f"a .npy file holds one tensor, and {selected} are selected"
            raise UsageError(message, "choose one with --include, or write a .npz")

        shards = _split(tensors, max_shard_size)
        if len(shards) == 1:
            self._shards = {self.path: tensors}
            return
        for number, shard in enumerate(shards, start=1):
            name = f"{self.path.stem}-{number:05}-of-{len(shards):05}.safetensors"
            self._shards[self.path.with_name(name)] = shard

    def claim(self, force: bool) -> None:
        """Refuse the conversion if it would replace a file that it may not."""
        claim([*self._older_files(), *self.files, *self.companions], force)

    @contextmanager
    def writing(self, writer: Writer, force: bool) -> Iterator[None]:
        """Stage every file, run the block, and only then give the files their names.

        If the block raises, everything is left as it was.
        """
        with staged(force, self._older_files) as staging:
            for destination in (self, *self.components.values()):
                destination._stage(staging, writer)
            yield

    def _stage(self, staging: Staging, writer: Writer) -> None:
        for path, data in self._companions.items():
            with staging.create(path) as file:
                file.write(data)
        for path, tensors in self._shards.items():
            with staging.create(path) as file:
                if self._is_safetensors:
                    writer.safetensors(file, tensors, self._metadata)
                elif path.suffix == ".npy":
                    writer.npy(file, tensors[0])
                elif path.suffix == ".npz":
                    writer.npz(file, tensors)
                else:
                    writer.torch(file, tensors)
            if self._is_safetensors:
                names = [tensor.entry.name for tensor in tensors]
                prove_loadable(staging.temporary[path], path, names)
        if len(self._shards) > 1:
            with staging.create(self._index) as file:
                file.write(json.dumps(self._index_document(), indent=2).encode() + b"\n")

    @property
    def _index(self) -> Path:
        return self.path.with_name(f"{self.path.name}.index.json")

    def _index_document(self) -> Json:
        weight_map = {}
        total_size = 0
        for path, shard in self._shards.items():
            for tensor in shard:
                weight_map[tensor.entry.name] = path.name
                total_size += tensor.entry.bytes
        return {"metadata": {"total_size": total_size}, "weight_map": weight_map}

    def _older_files(self) -> list[Path]:
        """Return the files of an earlier output of this name, sharded or not."""
        if self.components:
            return [path for own in self.components.values() for path in own._older_files()]
        older = [self.path]
        if self._is_safetensors:
            shard_name = re.compile(re.escape(self.path.stem) + r"-\d{5}-of-\d{5}\.safetensors")
            with suppress(OSError):  # the folder may not exist yet
                present = sorted(self.path.parent.iterdir())
                older.append(self._index)
                older += [path for path in present if shard_name.fullmatch(path.name)]
        return list(filter(os.path.lexists, older))


def _named_path(output: Target | None, output_dir: Target | None, rules: ConvertPreset) -> Path:
    if output and output_dir:
        raise both_given("-o", "--output-dir")
    named = output or output_dir or rules.output_dir
    if not named:
        raise UsageError("no output was named", "add -o model.safetensors")
    return local_output(named)


def _means_folder(output: Target) -> bool:
    ends_in_slash = os.fspath(output).endswith(("/", "\\"))
    return ends_in_slash or not Path(output).suffix or os.path.isdir(output)


def _split(tensors: Sequence[Planned], max_size: int | None) -> list[list[Planned]]:
    """Return the tensors in their order, as shards. One above the size has a shard to itself."""
    shards: list[list[Planned]] = [[]]
    size = 0
    for tensor in tensors:
        if max_size and shards[-1] and size + tensor.entry.bytes > max_size:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.entry.bytes
    return shards
