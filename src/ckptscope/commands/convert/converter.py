"""Converts open checkpoints: transforms the weights, plans the files, and writes them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import or_

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.checks.scales import refuse_non_finite
from ckptscope.commands.convert import merging, ranks, warnings
from ckptscope.commands.convert.companion_files import (
    ConfigChanges,
    carry_companions,
    name_for_loader,
)
from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.given_config import refuse_misfit
from ckptscope.commands.convert.plan import Planned, plan
from ckptscope.commands.convert.quantized_copies import refuse_misread_copies
from ckptscope.commands.convert.writers import Writer
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.errors import UsageError
from ckptscope.core.tensors import Role
from ckptscope.loading.opening import Components
from ckptscope.model.weights import Weight
from ckptscope.scan.crc import CrcLog
from ckptscope.sources.session import Session
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.dequantizing import dequantized_weights, weights_as_stored
from ckptscope.transforms.from_gguf import restore_transformers
from ckptscope.transforms.from_trainers import has_trainers_names, in_transformers_layout
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.transforms.naming import LeftOut, Namer, qualified
from ckptscope.transforms.norms import NormKind, fuse_norms
from ckptscope.userfiles.presets import ConvertPreset
from ckptscope.userfiles.renames import Renames

_COMFYUI_QUANTIZATION = "_quantization_metadata"


@dataclass(frozen=True)
class Request:
    """What `convert` was asked for, with its preset and its map read."""

    source: str
    rules: ConvertPreset
    renames: Renames
    preset_names: Renames
    dequantize: bool
    restore_names: bool
    has_given_config: bool
    norms: Collection[NormKind]
    epsilon: float | None
    keep_plumbing: bool
    max_shard_size: int | None
    dry_run: bool
    force: bool
    strict: bool


class Converter:
    """One conversion.

    Args:
        components: The source's checkpoints.
        adapter: One to merge into a source that has only one.
        request: What to do.
        destination: Where to write.
        session: The threads, messages and connections to use.
    """

    def __init__(
        self,
        components: Components,
        adapter: FittedAdapter | None,
        request: Request,
        destination: Destination,
        session: Session,
    ) -> None:
        self._components = components.checkpoints
        self._absent = components.absent
        self._adapter = adapter
        self._request = request
        self._destination = destination
        self._session = session

        self._inputs = list(self._components.values())
        if adapter:
            self._inputs.append(adapter.checkpoint)
        self._first = self._inputs[0]
        self._store = reduce(or_, (checkpoint.store for checkpoint in self._inputs))
        maps = [request.renames, request.preset_names]
        self._namer = Namer(request.rules, maps, request.keep_plumbing)
        self._messages = Messages()

    def run(self) -> Conversion:
        """Convert. All that can refuse does so before any file takes its name."""
        request, destination, messages = self._request, self._destination, self._messages
        for checkpoint in self._inputs:
            ranks.refuse_pieces(checkpoint)
        merged = self._merged(self._source_weights())
        weights = self._transformed(merged)
        if not weights:
            hint = "check --include, --exclude and --state-key"
            raise UsageError(f"{request.source} has no tensors to convert", hint)
        storable = destination.storable
        planned = [plan(weight, request.rules, storable, self._store) for weight in weights]
        self._warn_of_source_and_names(weights)

        if request.has_given_config:
            refuse_misfit(self._components, weights, self._is_translated(merged), messages)
        if destination.is_folder:
            self._furnish_folder(planned)
        if self._adapter:
            merging.check_place_of_merge(self._adapter, destination, messages)
        destination.assign(planned, request.max_shard_size)
        metadata = self._metadata(planned)
        refuse_misread_copies(
            self._components, planned, destination, metadata, self._store, self._session
        )
        destination.claim(request.force or request.dry_run)

        if self._adapter and not request.dry_run:
            rules, session = request.rules, self._session
            merging.check_rounding(merged, self._adapter, rules, self._store, session, messages)
        for checkpoint in self._inputs:
            ranks.check_ranks(checkpoint, request.dry_run, self._session, messages)
        self._stop_if_strict()
        if not request.dry_run:
            self._write(planned)
        return self._result(planned)

    def _source_weights(self) -> list[Weight]:
        """Return the selected weights of every component, under the source model's own names."""
        weights: list[Weight] = []
        for name, checkpoint in self._components.items():
            if self._request.dequantize:
                selected = dequantized_weights(checkpoint)
            else:
                selected = weights_as_stored(checkpoint)
            weights += self._namer.recover(selected, checkpoint.model.convention, name)
        return weights

    def _merged(self, weights: list[Weight]) -> list[Weight]:
        if self._adapter is None:
            return weights
        merging.refuse_unmergeable(self._adapter, self._first, self._request.dequantize)
        merging.warn_of_adapter(self._adapter, self._session, self._messages)
        return self._adapter.merge_into(weights)

    def _transformed(self, weights: list[Weight]) -> list[Weight]:
        """Return the weights after `--names`, `--fold` and the maps."""
        request, messages = self._request, self._messages
        if request.restore_names and len(self._components) > 1:
            message = f"--names is for one GGUF model, and {request.source} has several components"
            raise UsageError(message, "take one of them with --state-key")
        if request.restore_names:
            weights, left_out = restore_transformers(weights, self._first)
            self._namer.left_out += left_out
            messages.note(
                "a GGUF has no config.json or tokenizer files; put the original model's beside "
                "the weights"
            )
        if self._is_translated(weights):
            weights, left_out = in_transformers_layout(weights, self._first)
            self._namer.left_out += left_out
        norms, epsilon = request.norms, request.epsilon
        weights = fuse_norms(weights, norms, epsilon, self._components, self._store, messages)
        return self._namer.finish(weights)

    def _is_translated(self, weights: Sequence[Weight]) -> bool:
        """Return whether `--config` calls for a trainer's own names to become transformers'."""
        request = self._request
        return request.has_given_config and not request.renames and has_trainers_names(weights)

    def _warn_of_source_and_names(self, weights: Sequence[Weight]) -> None:
        request, rules, messages = self._request, self._request.rules, self._messages
        for name in self._absent:
            lack = f"{request.source} has no weights for its component {name}"
            messages.warn(WarningCode.LEFT_OUT, f"{lack}, so the output lacks them too")
        for checkpoint in self._components.values():
            warnings.warn_of_source(checkpoint, messages)
            if not request.dequantize:
                warnings.warn_of_quantized(checkpoint, bool(rules.dtype), messages)
        warnings.warn_of_globs(self._components.values(), rules, messages)
        warnings.warn_of_names(self._namer, rules, request.renames, messages)
        if self._first.model.convention.is_converted and not request.restore_names:
            warnings.warn_of_gguf_layout(self._first, weights, messages)

    def _furnish_folder(self, planned: Sequence[Planned]) -> None:
        """Name the weights for their loader, and add the other files that still describe them."""
        request, source = self._request, self._first
        if len(self._components) > 1:
            if not source.model.convention.is_exported:
                self._messages.warn(
                    WarningCode.FILE_NOT_WRITTEN,
                    "the components are written as one file, without their configs, so diffusers "
                    "won't load the folder; for that, convert each component's folder",
                )
            return
        is_given = request.has_given_config  # and then known to fit, whatever was changed
        if (request.renames or request.preset_names) and not is_given:
            return  # the names are another program's now
        name_for_loader(source, self._destination)
        if request.norms and not is_given:
            return
        dtype = None
        are_masters = "weights" in source.manifest.details
        if request.rules.dtype or request.dequantize or is_given or are_masters:
            dtype = _main_dtype(planned)
        changes = ConfigChanges(dtype, request.dequantize, self._adapter, self._namer.lost_prefixes)
        carry_companions(source, self._destination, changes, self._messages, is_given)

    def _write(self, planned: Sequence[Planned]) -> None:
        checksums = (one.contents.recorded_checksums() for one in self._inputs)
        log = CrcLog(checksum for recorded in checksums for checksum in recorded)
        writer = Writer(log.watching(self._store), self._session)
        with self._destination.writing(self._metadata(planned), writer, self._request.force):
            # These are known only once the values have been read.
            read = [tensor.weight.values for tensor in planned]
            for checkpoint in self._inputs:
                refuse_corrupt(checkpoint, read, log, self._session)
            refuse_non_finite(writer.non_finite, self._store, self._session)
            warnings.warn_of_underflows(writer.underflows, self._messages)
            self._stop_if_strict()

    def _stop_if_strict(self) -> None:
        if self._request.strict:
            warnings.stop_at_warnings(self._messages)

    def _metadata(self, planned: Sequence[Planned]) -> dict[str, str]:
        """Return the metadata for a safetensors header: the preset's, or else the source's."""
        if templates := self._request.rules.metadata:
            count, source = str(len(planned)), self._request.source
            return {
                key: template.replace("{tensor_count}", count).replace("{source}", source)
                for key, template in templates.items()
            }

        metadata = {"format": "pt"}
        if self._first.format.has_text_metadata and len(self._components) == 1:
            stated = self._first.manifest.metadata
            # An index adds numbers of its own, such as total_size.
            metadata |= {key: value for key, value in stated.items() if isinstance(value, str)}
        schemes = {tensor.entry.changes.get("dequantized", "") for tensor in planned} - {""}
        if schemes:
            metadata.pop(_COMFYUI_QUANTIZATION, None)
            metadata["dequantized"] = ", ".join(sorted(schemes))
        return metadata

    def _result(self, planned: Sequence[Planned]) -> Conversion:
        messages = self._messages
        return Conversion(
            source=self._request.source,
            files=[str(path) for path in self._destination.files],
            companions=[str(path) for path in self._destination.companions],
            tensors=[tensor.entry for tensor in planned],
            left_out=[*self._namer.left_out, *self._unselected()],
            warnings=[warning.message for warning in messages.warnings],
            warning_codes=[warning.code.value for warning in messages.warnings],
            notes=messages.notes,
            uncertain_names=self._namer.uncertain,
            dry_run=self._request.dry_run,
        )

    def _unselected(self) -> Iterator[LeftOut]:
        for component, checkpoint in self._components.items():
            for tensor in checkpoint.unselected:
                yield LeftOut(qualified(tensor.name, component), "not selected")


def _main_dtype(planned: Sequence[Planned]) -> str | None:
    """Return the float type that most of the written parameters have."""
    entries = [tensor.entry for tensor in planned if tensor.weight.role is not Role.QUANTIZATION]
    return main_float_dtype((entry.dtype, prod(entry.shape)) for entry in entries)
