"""`convert`: any checkpoint to clean safetensors or NumPy."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import takewhile
from math import prod
from operator import or_
from pathlib import Path
from typing import Literal, NamedTuple, Unpack

import msgspec

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.commands.convert.carrying import carried_files, main_float_dtype, placed
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.naming import Namer
from ckptscope.commands.convert.outgoing import Change, LeftOut, outgoing_of
from ckptscope.commands.convert.plan import Entry, plan
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.commands.convert.writers import Writer
from ckptscope.formats.registry import claimed_by_name
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import locate, main_locations, open_location, several
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.documents import Json, document
from ckptscope.model.errors import NotFoundError, UsageError
from ckptscope.model.words import some_of
from ckptscope.scan.crc import CrcLog
from ckptscope.semantics.names import clean
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.convert_presets import Rules, float_dtype, read_rules
from ckptscope.userfiles.name_maps import NameMap, read_renames
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.sizes import parse_size


class Conversion(NamedTuple):
    source: str
    files: list[str]
    tensors: list[Entry]
    left_out: list[LeftOut]
    warnings: list[str]
    dry_run: bool
    companions: list[str]  # config and tokenizer files, written beside the weights
    notes: list[str]

    @property
    def ok(self) -> bool:
        return True  # anything less raises, and writes nothing

    @property
    def summary(self) -> dict[str, int]:
        counts = Counter(kind for entry in self.tensors for kind in entry.changes)
        sizes = {"tensors": len(self.tensors), "bytes": sum(entry.bytes for entry in self.tensors)}
        return (
            sizes | {kind.value: counts[kind] for kind in Change} | {"left_out": len(self.left_out)}
        )

    def details_of(self, change: Change) -> list[str]:
        return list(
            dict.fromkeys(
                entry.changes[change] for entry in self.tensors if change in entry.changes
            )
        )

    def to_json(self) -> Json:
        return document(
            source=self.source,
            files=self.files,
            dry_run=self.dry_run,
            summary=self.summary,
            tensors=[entry._asdict() | {"shape": list(entry.shape)} for entry in self.tensors],
            left_out=[item._asdict() for item in self.left_out],
            warnings=self.warnings,
            companions=self.companions,
            notes=self.notes,
        )


@checked_arguments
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
    strict: bool = False,
    dequantize: bool = False,
    **options: Unpack[Options],
) -> Conversion:
    """Writes the whole output, or raises and leaves everything as it was.

    With `strict`, any warning raises UsageError.
    """
    session, (rules, preset_names) = session_of(options), read_rules(preset)
    rules = msgspec.structs.replace(
        rules,
        layout=layout or rules.layout,
        dtype=str(float_dtype(dtype or rules.dtype)) if dtype or rules.dtype else "",
        strip_prefix=[*globs_of(strip_prefix), *listed(rules.strip_prefix)],
    )
    options["include"] = globs_of(options.get("include")) or listed(rules.include)
    options["exclude"] = [*globs_of(options.get("exclude")), *listed(rules.exclude)]
    source = os.fspath(source or rules.source)
    if not source:
        raise UsageError("no source was named", "name a checkpoint to convert")
    destination = Destination(
        output or ("." if dry_run and not output_dir else None), output_dir, rules
    )
    renames = read_renames(name_map, session)
    namer = Namer(rules, [renames, preset_names], keep_plumbing=options.get("all", False))
    remarks, shown = Remarks(strict), str(session.locate(source))
    with ExitStack() as stack:
        opening = loading(options, dequantize=dequantize, seek_companions=destination.is_folder)
        inputs = {
            graph: stack.enter_context(open_location(place, opening))
            for graph, place in _locations(source, rules, session)
        }
        first, store = (
            next(iter(inputs.values())),
            reduce(or_, (item.store for item in inputs.values())),
        )
        for checkpoint in inputs.values():
            checkpoint.refuse_damage()
        items = list(
            namer.recovered(
                item
                for graph, one in inputs.items()
                for item in outgoing_of(one, graph, dequantize)
            )
        )
        items = namer.final(items)
        if not items:
            raise UsageError(
                f"{shown} has no tensors to convert", "check --include, --exclude and --state-key"
            )
        planned = [plan(item, rules, destination.storable, store) for item in items]
        entries = [item.entry for item in planned]
        remarks.on_inputs(inputs.values(), rules, dequantize)
        remarks.on_names(namer, rules, renames)
        destination.assign(planned, None if max_shard_size is None else parse_size(max_shard_size))
        destination.claim(
            [file.path for one in inputs.values() for file in one.manifest.files], force or dry_run
        )
        if destination.is_folder and not (renames or preset_names or len(inputs) > 1):
            sizes = (
                (e.dtype, prod(e.shape))
                for e, item in zip(entries, items, strict=True)
                if not item.is_quantization
            )
            files = carried_files(
                first.companions,
                main_float_dtype(sizes) if rules.dtype or dequantize else None,
                dequantize,
            )
            destination.companions = placed(
                files, destination.path.parent, first.companions, force, remarks.warnings.append
            )
        remarks.stop_if_strict()
        if not dry_run:
            log = CrcLog(
                item for one in inputs.values() for item in one.contents.recorded_checksums()
            )
            writer = Writer(log.watching(store), session)
            with destination.writing(_metadata(first, entries, rules, shown), writer, force):
                for checkpoint in inputs.values():
                    refuse_corrupt(checkpoint, [item.values for item in planned], log, session)
                remarks.on_flushed(writer.flushed)
    unselected = [
        LeftOut(f"{graph}.{tensor.name}" if graph else tensor.name, "not selected", False)
        for graph, checkpoint in inputs.items()
        for tensor in checkpoint.unselected
    ]
    written, carried = (
        list(map(str, paths)) for paths in (destination.files, destination.companions)
    )
    return Conversion(
        shown,
        written,
        entries,
        namer.left_out + unselected,
        remarks.warnings,
        dry_run,
        carried,
        remarks.notes,
    )


def _locations(source: str, rules: Rules, session: Session) -> list[tuple[str, Location]]:
    """Each file to read, with the prefix for its tensors."""
    if rules.graphs:
        folder, entity = locate(source, session)
        present = folder.files(recursive=False) if entity is Entity.FOLDER else []
        if missing := [
            f"{graph}.onnx" for graph in listed(rules.graphs) if f"{graph}.onnx" not in present
        ]:
            raise NotFoundError(
                f"{folder} lacks {some_of(missing, 10)}",
                "the preset needs a folder with all of its graphs",
            )
        return [(graph, folder.child(f"{graph}.onnx")) for graph in listed(rules.graphs)]
    locations = main_locations(source, session)
    if len(locations) == 1:
        return [("", locations[0])]
    if not all(
        (found := claimed_by_name(location.name)) and found.holds_graph for location in locations
    ):
        raise several(locations)
    folders = zip(*(Path(str(location)).parent.parts for location in locations), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, folders)))
    names = (".".join(Path(str(location)).with_suffix("").parts[shared:]) for location in locations)
    return list(zip(map(clean, names), locations, strict=True))


def _metadata(first: Checkpoint, entries: list[Entry], rules: Rules, source: str) -> dict[str, str]:
    if rules.metadata:
        return {
            key: value.replace("{tensor_count}", str(len(entries))).replace("{source}", source)
            for key, value in rules.metadata.items()
        }
    metadata = {"format": "pt"}
    if first.format.has_text_metadata:  # an index adds numbers of its own, such as total_size
        metadata |= {
            key: value for key, value in first.manifest.metadata.items() if isinstance(value, str)
        }
    if quantized := {
        entry.changes[Change.DEQUANTIZED]
        for entry in entries
        if Change.DEQUANTIZED in entry.changes
    }:
        metadata.pop("_quantization_metadata", None)  # ComfyUI's
        metadata["dequantized"] = ", ".join(sorted(quantized))
    return metadata
