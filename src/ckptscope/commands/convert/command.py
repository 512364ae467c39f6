"""`convert`: any checkpoint to clean safetensors or NumPy."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import takewhile
from math import prod
from operator import or_
from pathlib import Path
from typing import Literal, Unpack

import msgspec

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.commands.convert.companion_files import ConfigChanges, carry_companions
from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.folding import fold_kinds, with_folds
from ckptscope.commands.convert.merging import (
    check_place_of_merge,
    check_rounding,
    warnings_about,
    with_adapter,
)
from ckptscope.commands.convert.naming import Namer
from ckptscope.commands.convert.outgoing import Change, LeftOut, Outgoing, outgoing_of
from ckptscope.commands.convert.plan import Entry, plan
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.commands.convert.restoring import restored
from ckptscope.commands.convert.writers import Writer
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.errors import NotFoundError, UsageError
from ckptscope.core.formatting import some_of
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import claimed_by_name
from ckptscope.loading.adapters import open_applied
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import locate, main_locations, open_location, several
from ckptscope.model.conventions.onnx import clean_name
from ckptscope.scan.crc import CrcLog
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.convert_presets import ConvertPreset, float_dtype, read_convert_preset
from ckptscope.userfiles.name_maps import NameMap, read_renames
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.sizes import parse_size


@checked_arguments
@recording_inputs()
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
    adapter: Target | None = None,
    adapter_scale: float | None = None,
    fold: Sequence[str] = (),
    epsilon: float | None = None,
    names: Literal["transformers"] | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Writes the whole output, or raises and leaves everything as it was.

    The `adapter` is merged first; then come `names`, `fold` and the name map. With `strict`, any
    warning raises UsageError.
    """
    session, (rules, preset_names) = session_of(options), read_convert_preset(preset)
    rules, folds = _overridden(rules, layout, dtype, strip_prefix), fold_kinds(fold)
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
        needs_config = destination.is_folder or bool(adapter or folds or rules.dtype)
        opening = loading(options, dequantize=dequantize, seek_companions=needs_config)
        inputs = {
            graph: stack.enter_context(open_location(place, opening))
            for graph, place in _locations(source, rules, session)
        }
        first, *_ = opened = list(inputs.values())
        for checkpoint in opened:
            checkpoint.refuse_damage()
            if dequantize:
                checkpoint.model.refuse_unreadable_config()
        items = list(
            namer.recovered(
                item
                for graph, one in inputs.items()
                for item in outgoing_of(one, graph, dequantize)
            )
        )
        merging = (
            stack.enter_context(open_applied(adapter, first, adapter_scale, session))
            if adapter
            else None
        )
        if merging:
            items = merged = with_adapter(items, merging, first, dequantize)
            opened.append(merging.checkpoint)
            remarks.warnings += warnings_about(merging, session)
        items = restored(items, first, namer.left_out, remarks) if names else items
        store = reduce(or_, (checkpoint.store for checkpoint in opened))
        items = namer.final(with_folds(items, folds, epsilon, inputs, store, remarks))
        if not items:
            raise UsageError(
                f"{shown} has no tensors to convert", "check --include, --exclude and --state-key"
            )
        planned = [plan(item, rules, destination.storable, store) for item in items]
        entries = [item.entry for item in planned]
        remarks.on_inputs(inputs.values(), rules, dequantize)
        remarks.on_names(namer, rules, renames)
        if first.format.convention is ConventionName.LLAMA_CPP and not names:
            remarks.on_layout(first, items)
        if destination.is_folder and not (renames or preset_names or folds or len(inputs) > 1):
            stated = _main_dtype(entries, items) if rules.dtype or dequantize else None
            carry_companions(
                first, destination, ConfigChanges(stated, dequantize, merging), remarks
            )
        if merging:
            check_place_of_merge(merging, destination, remarks)
        destination.assign(planned, None if max_shard_size is None else parse_size(max_shard_size))
        destination.claim(force or dry_run)
        if merging and not dry_run:
            check_rounding(merged, merging, rules, store, session, remarks)
        remarks.stop_if_strict()
        if not dry_run:
            log = CrcLog(item for one in opened for item in one.contents.recorded_checksums())
            writer = Writer(log.watching(store), session)
            with destination.writing(_metadata(first, entries, rules, shown), writer, force):
                for checkpoint in opened:
                    refuse_corrupt(checkpoint, [item.values for item in planned], log, session)
                remarks.on_flushed(writer.flushed)
    written, carried = (
        list(map(str, paths)) for paths in (destination.files, destination.companions)
    )
    left_out = [*namer.left_out, *_unselected(inputs)]
    return Conversion(
        shown,
        written,
        entries,
        left_out,
        remarks.warnings,
        dry_run,
        carried,
        remarks.notes,
        namer.uncertain,
    )


def _overridden(
    rules: ConvertPreset,
    layout: Literal["torch", "stored"] | None,
    dtype: str | None,
    strip_prefix: Sequence[str],
) -> ConvertPreset:
    """A flag comes before the preset."""
    return msgspec.structs.replace(
        rules,
        layout=layout or rules.layout,
        dtype=str(float_dtype(dtype or rules.dtype)) if dtype or rules.dtype else "",
        strip_prefix=[*globs_of(strip_prefix), *listed(rules.strip_prefix)],
    )


def _main_dtype(entries: Sequence[Entry], items: Sequence[Outgoing]) -> str | None:
    weights = (
        entry for entry, item in zip(entries, items, strict=True) if not item.is_quantization
    )
    return main_float_dtype((entry.dtype, prod(entry.shape)) for entry in weights)


def _unselected(inputs: Mapping[str, Checkpoint]) -> Iterator[LeftOut]:
    for graph, checkpoint in inputs.items():
        for tensor in checkpoint.unselected:
            yield LeftOut(f"{graph}.{tensor.name}" if graph else tensor.name, "not selected", False)


def _locations(source: str, rules: ConvertPreset, session: Session) -> list[tuple[str, Location]]:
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
        (found := claimed_by_name(location.name)) and found.convention is ConventionName.ONNX
        for location in locations
    ):
        raise several(locations)
    folders = zip(*(Path(str(location)).parent.parts for location in locations), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, folders)))
    names = (".".join(Path(str(location)).with_suffix("").parts[shared:]) for location in locations)
    return list(zip(map(clean_name, names), locations, strict=True))


def _metadata(
    first: Checkpoint, entries: list[Entry], rules: ConvertPreset, source: str
) -> dict[str, str]:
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
