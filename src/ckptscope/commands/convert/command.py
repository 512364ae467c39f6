"""`convert`: any checkpoint to clean safetensors or NumPy."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple, Unpack

from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.naming import Input, LeftOut, Named, clean, name_tensors
from ckptscope.commands.convert.plan import Entry, plan
from ckptscope.loading.options import Options, globs_of, session_of
from ckptscope.loading.targets import locate, main_locations, open_location, several
from ckptscope.model.documents import Json, document
from ckptscope.model.errors import NotFoundError, UsageError
from ckptscope.model.words import some_of
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.convert_presets import Rules, float_dtype, parse_size, read_rules
from ckptscope.userfiles.name_maps import NameMap, Renames, read_renames

CHANGES = ("renamed", "transposed", "rearranged", "dequantized", "densified", "cast")


class Conversion(NamedTuple):
    source: str
    files: list[str]
    tensors: list[Entry]
    left_out: list[LeftOut]
    warnings: list[str]
    dry_run: bool

    @property
    def ok(self) -> bool:
        return True  # anything less raises, and writes nothing

    @property
    def summary(self) -> dict[str, int]:
        counts = Counter(kind for entry in self.tensors for kind in entry.changes)
        sizes = {"tensors": len(self.tensors), "bytes": sum(entry.bytes for entry in self.tensors)}
        return sizes | {kind: counts[kind] for kind in CHANGES} | {"left_out": len(self.left_out)}

    def to_json(self) -> Json:
        return document(
            source=self.source,
            files=self.files,
            dry_run=self.dry_run,
            summary=self.summary,
            tensors=[entry._asdict() | {"shape": list(entry.shape)} for entry in self.tensors],
            left_out=[item._asdict() for item in self.left_out],
            warnings=self.warnings,
        )


def convert(
    source: Target | None = None,
    output: Target | None = None,
    *,
    output_dir: Target | None = None,
    preset: Target | None = None,
    layout: Literal["torch", "stored"] | None = None,
    dtype: str | None = None,
    strip_prefix: Sequence[str] = (),
    name_map: NameMap | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    **options: Unpack[Options],
) -> Conversion:
    """Writes the whole output, or raises and leaves everything as it was."""
    session, rules = session_of(options), read_rules(preset)
    rules = rules._replace(
        layout=layout or rules.layout,
        dtype=float_dtype(dtype) if dtype else rules.dtype,
        strip_prefix=(*globs_of(strip_prefix), *rules.strip_prefix),
    )
    options["include"] = globs_of(options.get("include")) or rules.include
    options["exclude"] = [*globs_of(options.get("exclude")), *rules.exclude]
    source = os.fspath(source or rules.source)
    if not source:
        raise UsageError("no source was named", "name a checkpoint to convert")
    destination = Destination(
        output or ("." if dry_run and not output_dir else None), output_dir, rules
    )
    renames = read_renames(name_map, session)

    with ExitStack() as stack:
        inputs = []
        for graph, location in _locations(source, rules, session):
            inputs.append(Input(stack.enter_context(open_location(location, options)), graph))
            inputs[-1].checkpoint.refuse_damage()
        named, left_out = name_tensors(
            inputs, rules, renames, keep_plumbing=options.get("all", False)
        )
        shown = str(session.locate(source))
        if not named:
            raise UsageError(
                f"{shown} has no tensors to convert", "check --include, --exclude and --state-key"
            )
        planned = [plan(item, rules, destination.storable) for item in named]
        entries = [item.entry for item in planned]
        destination.assign(planned, None if max_shard_size is None else parse_size(max_shard_size))
        read = [file.path for item in inputs for file in item.checkpoint.manifest.files]
        destination.claim(read, force or dry_run)
        if not dry_run:
            for item in inputs:
                item.checkpoint.store.expect(one.tensor for one in named if one.input is item)
            destination.write(_metadata(inputs, entries, rules, shown), session)
        warnings = list(_warnings(inputs, named, left_out, rules, renames))
    return Conversion(
        shown, list(map(str, destination.files)), entries, left_out, warnings, dry_run
    )


def _locations(source: str, rules: Rules, session: Session) -> list[tuple[str, Location]]:
    """Each file to read, with the prefix for its tensors."""
    if rules.graphs:
        folder, entity = locate(source, session)
        present = folder.files(recursive=False) if entity is Entity.FOLDER else []
        if missing := [f"{graph}.onnx" for graph in rules.graphs if f"{graph}.onnx" not in present]:
            raise NotFoundError(
                f"{folder} lacks {some_of(missing, 10)}",
                "the preset needs a folder with all of its graphs",
            )
        return [(graph, folder.child(f"{graph}.onnx")) for graph in rules.graphs]
    locations = main_locations(source, session)
    if len(locations) == 1:
        return [("", locations[0])]
    if not all(location.name.endswith(".onnx") for location in locations):
        raise several(locations)
    folders = zip(*(Path(str(location)).parent.parts for location in locations), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, folders)))
    names = (".".join(Path(str(location)).with_suffix("").parts[shared:]) for location in locations)
    return list(zip(map(clean, names), locations, strict=True))


def _metadata(
    inputs: list[Input], entries: list[Entry], rules: Rules, source: str
) -> dict[str, str]:
    if rules.metadata:
        return {
            key: value.replace("{tensor_count}", str(len(entries))).replace("{source}", source)
            for key, value in rules.metadata.items()
        }
    manifest = inputs[0].checkpoint.manifest
    metadata = {"format": "pt"}
    if manifest.format == "safetensors":  # an index adds numbers of its own, such as total_size
        metadata |= {
            key: value for key, value in manifest.metadata.items() if isinstance(value, str)
        }
    if quantized := {entry.changes.get("dequantized") for entry in entries} - {None}:
        metadata["dequantized"] = ", ".join(sorted(map(str, quantized)))
    return metadata


def _warnings(
    inputs: list[Input], named: list[Named], left_out: list[LeftOut], rules: Rules, renames: Renames
) -> Iterator[str]:
    for item in inputs:
        yield from (
            found.message for found in item.checkpoint.manifest.findings if found.severity != "note"
        )
        yield from item.checkpoint.passed_over()
        for tensor in item.checkpoint.manifest.tensors:
            if tensor.unwrapped() != [tensor]:
                yield f"{tensor.name} is a tensor subclass, and was written as its parts"
    yield from (f"left out {item.name}: {item.reason}" for item in left_out if item.is_weight)
    yield from (
        f"{item.tensor.name} became {item.name}: {item.evidence}"
        for item in named
        if item.evidence.endswith(" was taken")
    )
    if renames.unused:
        yield f"no tensor matches these names in the map: {some_of(renames.unused, 10)}"
    for prefix in rules.strip_prefix:
        if not any(item.evidence and prefix in item.tensor.label for item in named):
            yield f"no name starts with {prefix}"
