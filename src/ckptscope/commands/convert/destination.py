"""The files that a conversion writes, and those that it would replace."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptscope.commands.convert.plan import Planned
from ckptscope.commands.convert.writers import CODE_BY_DTYPE, Writer, prove_loadable
from ckptscope.core.documents import Json
from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import plural, some_of
from ckptscope.layouts.names import loader_name
from ckptscope.sources.output import claim, staged
from ckptscope.sources.session import Target
from ckptscope.userfiles.convert_presets import ConvertPreset
from ckptscope.values.numbers import is_native

_NUMPY_DTYPES = frozenset(filter(is_native, DTYPES.values()))


class Destination:
    def __init__(
        self, output: Target | None, output_dir: Target | None, rules: ConvertPreset
    ) -> None:
        if output and output_dir:
            raise UsageError("both -o and --output-dir were given", "give one of them")
        if not (output or output_dir or rules.output_dir):
            raise UsageError("no output was named", "add -o model.safetensors")
        if "://" in os.fspath(output or output_dir or ""):
            raise UsageError("the output is a URL", "write to a local file, and upload that")
        path = Path(output or output_dir or rules.output_dir)
        is_folder = (
            not output or not path.suffix or os.path.isdir(path) or os.fspath(output)[-1] in "/\\"
        )
        self.path = path / rules.output_name if is_folder and path.suffix not in _SUFFIXES else path
        if self.path.suffix not in _SUFFIXES:
            raise UsageError(f"can't write {path}", f"end its name in {', '.join(_SUFFIXES)}")
        self.is_folder = self.path != path
        self.is_numpy = self.path.suffix != ".safetensors"
        self.storable = _NUMPY_DTYPES if self.is_numpy else CODE_BY_DTYPE
        self._has_default_name = self.is_folder and rules.output_name == ConvertPreset().output_name
        self.companion_names: set[str] = set()
        self.companions: dict[Path, bytes] = {}  # those that must be written
        self._shards: dict[Path, Sequence[Planned]] = {}

    @property
    def files(self) -> list[Path]:
        return [*self._shards, self._index] if len(self._shards) > 1 else list(self._shards)

    @property
    def _index(self) -> Path:
        return self.path.with_name(f"{self.path.name}.index.json")

    def rename(self, name: str) -> None:
        """Give the weights the name that their loader looks for, unless the user chose one."""
        if self._has_default_name:
            self.path = self.path.with_name(name)

    def add_companions(self, files: Mapping[str, bytes]) -> None:
        """Have these files written beside the weights, but for those that are there already."""
        self.companion_names.update(files)
        for name, data in files.items():
            path = self.path.parent / name
            with suppress(OSError):
                if path.read_bytes() == data:
                    continue
            self.companions[path] = data

    def refuse_leftovers(self, names: Iterable[str], reason: str) -> None:
        """Refuse a folder that has any of these files, which a loader would wrongly use."""
        if loader_name(self.path.name) is None:
            return
        if found := [name for name in names if os.path.lexists(self.path.parent / name)]:
            message = f"{self.path.parent} holds {some_of(found)}, {reason}"
            raise UsageError(message, "name an empty folder as the output")

    def assign(self, tensors: Sequence[Planned], max_shard_size: int | None) -> None:
        if self.is_numpy and max_shard_size:
            raise UsageError("only safetensors can be sharded", "drop --max-shard-size")
        if self.path.suffix == ".npy" and len(tensors) != 1:
            message = (
                f"a .npy file holds one tensor, and {plural(len(tensors), 'tensor')} are selected"
            )
            raise UsageError(message, "choose one with --include, or write a .npz")
        shards: list[list[Planned]] = [[]]
        size = 0
        for tensor in tensors:
            if max_shard_size and shards[-1] and size + tensor.entry.bytes > max_shard_size:
                shards.append([])
                size = 0
            shards[-1].append(tensor)
            size += tensor.entry.bytes
        names = (
            f"{self.path.stem}-{n:05}-of-{len(shards):05}.safetensors"
            for n in range(1, len(shards) + 1)
        )
        paths = map(self.path.with_name, names) if len(shards) > 1 else [self.path]
        self._shards = dict(zip(paths, shards, strict=True))

    def claim(self, force: bool) -> None:
        """Refuse the conversion if it would replace a file that it may not."""
        claim([*self._older_files(), *self.files, *self.companions], force)

    @contextmanager
    def writing(self, metadata: Mapping[str, str], writer: Writer, force: bool) -> Iterator[None]:
        """The block runs once all is staged. If it raises, everything is left as it was."""
        with staged(force, self._older_files) as staging:
            for path, data in self.companions.items():
                with staging.create(path) as file:
                    file.write(data)
            for path, tensors in self._shards.items():
                with staging.create(path) as file:
                    if path.suffix == ".npy":
                        writer.npy(file, tensors[0])
                    elif path.suffix == ".npz":
                        writer.npz(file, tensors)
                    else:
                        writer.safetensors(file, tensors, metadata)
                if not self.is_numpy:
                    prove_loadable(staging.temporary[path], path, (t.entry.name for t in tensors))
            if len(self._shards) > 1:
                with staging.create(self._index) as file:
                    file.write(json.dumps(self._index_document(), indent=2).encode() + b"\n")
            yield

    def _index_document(self) -> Json:
        weight_map = {
            t.entry.name: path.name for path, shard in self._shards.items() for t in shard
        }
        total = sum(tensor.entry.bytes for shard in self._shards.values() for tensor in shard)
        return {"metadata": {"total_size": total}, "weight_map": weight_map}

    def _older_files(self) -> list[Path]:
        """An earlier output of this name, sharded or not."""
        older = [self.path]
        if not self.is_numpy:
            shard = re.compile(re.escape(self.path.stem) + r"-\d{5}-of-\d{5}\.safetensors")
            with suppress(OSError):
                older += [
                    self._index,
                    *sorted(p for p in self.path.parent.iterdir() if shard.fullmatch(p.name)),
                ]
        return list(filter(os.path.lexists, older))


_SUFFIXES = (".safetensors", ".npz", ".npy")
