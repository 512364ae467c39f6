"""Converts open checkpoints: transforms the weights, plans the files, and writes them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from ckptscope.checks.checksums import refuse_corrupt
from ckptscope.checks.scales import refuse_non_finite
from ckptscope.commands.convert import given_config, merging, pipelines, ranks, warnings
from ckptscope.commands.convert.agreement import refuse_other_adapters
from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.folder import Folder, warn_of_one_file
from ckptscope.commands.convert.plan import Planned, plan
from ckptscope.commands.convert.quantized_copies import refuse_misread_copies
from ckptscope.commands.convert.request import Request
from ckptscope.commands.convert.sources import Source
from ckptscope.commands.convert.writers import Writer
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import plural
from ckptscope.core.steps import StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.name_lists import names_text
from ckptscope.model.weights import Weight
from ckptscope.scan.crc import CrcLog
from ckptscope.sources.session import Session
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.combining import Contribution, average, graft
from ckptscope.transforms.dequantizing import dequantized_weights, weights_as_stored
from ckptscope.transforms.from_gguf import restore_transformers
from ckptscope.transforms.from_trainers import has_trainers_names, in_transformers_layout
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.transforms.naming import LeftOut, Namer, qualified
from ckptscope.transforms.norms import fuse_norms
from ckptscope.userfiles.presets import listed

_COMFYUI_QUANTIZATION = "_quantization_metadata"


class Merge(NamedTuple):
    """An adapter, and the base that it was fitted to: the source, or its components as one."""

    adapter: FittedAdapter
    base: Checkpoint


class Converter:
    """One conversion.

    Args:
        sources: One, or several with the same components.
        merge: An adapter to merge into a single source.
        request: What to do.
        destination: Where to write.
        session: The threads, messages and connections to use.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        merge: Merge | None,
        request: Request,
        destination: Destination,
        session: Session,
    ) -> None:
        self._sources = sources
        self._components = sources[0].checkpoints
        self._merge = merge
        self._adapter = merge.adapter if merge else None
        self._request = request
        self._destination = destination
        self._session = session

        self._checkpoints = [item for source in sources for item in source.checkpoints.values()]
        self._inputs = list(self._checkpoints)
        if self._adapter:
            self._inputs.append(self._adapter.checkpoint)
        self._first = self._inputs[0]
        self._store = reduce(or_, (checkpoint.store for checkpoint in self._inputs))
        maps = [request.renames, request.preset_names]
        self._namer = Namer(request.rules, maps, request.keep_plumbing)
        self._messages = Messages()
        self._integer_differences: Sequence[Tensor] = ()  # between the sources of an average

    def run(self) -> Conversion:
        """Convert. Any refusal comes before a file gets its final name."""
        request, destination, messages = self._request, self._destination, self._messages
        for checkpoint in self._inputs:
            ranks.refuse_pieces(checkpoint)
        merged = self._merged(self._combined_weights())
        weights = self._transformed(merged)
        if not weights:
            hint = "check --include, --exclude and --state-key"
            raise UsageError(f"{request.source} has no tensors to convert", hint)
        storable = destination.storable
        planned = [plan(weight, request.rules, storable, self._store) for weight in weights]
        self._warn_of_source_and_names(weights)

        if request.has_given_config:
            self._check_against_given_config(weights, needs_all=self._is_translated(merged))
        if self._stays_pipeline(planned):
            self._lay_out_pipeline(planned)
        else:
            self._lay_out(self._sources, planned, destination, self._adapter)
        destination.claim(request.force or request.dry_run)

        if not request.dry_run:
            self._check_values(merged)
        for checkpoint in self._inputs:
            ranks.check_ranks(checkpoint, request.dry_run, self._session, messages)
        self._stop_if_strict()
        if not request.dry_run:
            self._write(planned)
        return self._result(planned)

    def _combined_weights(self) -> list[Weight]:
        """Return the weights of the one source; or the average or the graft of several."""
        shares = self._request.shares
        sources = [Contribution(item.label, self._weights_of(item)) for item in self._sources]
        if len(sources) == 1:
            return list(sources[0].weights)
        refuse_other_adapters(self._checkpoints, is_average=shares is not None)
        if shares is None:
            return graft(sources)

        weights, whole, self._integer_differences = average(sources, shares)
        if len(set(shares)) > 1:
            total = sum(shares)
            parts = zip(shares, sources, strict=True)
            terms = [f"{share / total:.4g} × {source.label}" for share, source in parts]
            self._messages.note(f"the average is {' + '.join(terms)}")
        if whole:
            count = plural(len(whole), "tensor of integers is", "tensors of integers are")
            names = names_text(whole, 2)
            self._messages.note(f"{count} taken whole from {sources[0].label}: {names}")
        return weights

    def _weights_of(self, source: Source) -> list[Weight]:
        """Return the selected weights of every component, under the source model's own names."""
        weights: list[Weight] = []
        for name, checkpoint in source.checkpoints.items():
            if self._request.dequantize:
                selected = dequantized_weights(checkpoint)
            else:
                selected = weights_as_stored(checkpoint)
            weights += self._namer.recover(selected, checkpoint.model.convention, name)
        return weights

    def _merged(self, weights: list[Weight]) -> list[Weight]:
        if self._merge is None:
            return weights
        adapter, base = self._merge
        merging.refuse_unmergeable(adapter, base, self._request.dequantize)
        merging.warn_of_adapter(adapter, self._session, self._messages)
        dropped = [weight.name for weight in weights if weight.name in adapter.dropped]
        self._namer.left_out += [LeftOut(name, "unused with the new head") for name in dropped]
        if base.composite:
            return pipelines.merge_into_components(adapter, weights)
        return adapter.merge_into(weights)

    def _transformed(self, weights: list[Weight]) -> list[Weight]:
        """Return the weights after `--names`, `--fold` and the maps."""
        request, messages = self._request, self._messages
        if request.restore_names and len(self._components) > 1:
            message = f"--names is for one GGUF model, and {request.source} has several components"
            raise UsageError(message, "take one of them with --state-key")
        if request.restore_names:
            weights, left_out = restore_transformers(weights, self._first)
            self._namer.left_out += left_out
        if self._is_translated(weights):
            weights, left_out = in_transformers_layout(weights, self._first)
            self._namer.left_out += left_out
        weights = fuse_norms(weights, request.folding, self._components, self._store, messages)
        return self._namer.finish(weights)

    def _is_translated(self, weights: Sequence[Weight]) -> bool:
        """Return whether `--config` calls for a trainer's own names to become transformers'."""
        request = self._request
        return request.has_given_config and not request.renames and has_trainers_names(weights)

    def _warn_of_source_and_names(self, weights: Sequence[Weight]) -> None:
        request, rules, messages = self._request, self._request.rules, self._messages
        for name in self._sources[0].absent:
            lack = f"{request.source} has no weights for its component {name}"
            messages.warn(WarningCode.LEFT_OUT, f"{lack}, so the output lacks them too")
        for checkpoint in self._checkpoints:
            warnings.warn_of_source(checkpoint, messages)
            if not request.dequantize:
                warnings.warn_of_quantized(checkpoint, bool(rules.dtype), messages)
        warnings.warn_of_globs(self._checkpoints, rules, messages)
        warnings.warn_of_kept_dtypes(weights, listed(rules.keep_dtype), messages)
        warnings.warn_of_names(self._namer, rules, request.renames, messages)
        if self._first.model.convention.is_converted and not request.restore_names:
            warnings.warn_of_gguf_layout(self._first, weights, messages)

    def _check_against_given_config(self, weights: Sequence[Weight], needs_all: bool) -> None:
        """Refuse weights that would not load with the config, or not as they are."""
        source = self._first
        config = given_config.config_for_output(self._components, self._adapter)
        given_config.refuse_misfit(source, config, weights, needs_all, self._messages)
        given_config.warn_of_rowless_tokens(source, weights, self._messages)
        if not self._request.dry_run:
            given_config.refuse_broken_ties(source, config, weights, self._store, self._session)

    def _stays_pipeline(self, planned: Sequence[Planned]) -> bool:
        """Return whether the source is a pipeline, and the output too. Warn if that can't be."""
        if not (pipelines.pipeline_of(self._sources[0]) and self._destination.has_default_name):
            return False
        if reason := pipelines.why_not_whole(self._sources, planned, self._request):
            warn_of_one_file(reason, self._messages)
            return False
        return True

    def _lay_out_pipeline(self, planned: Sequence[Planned]) -> None:
        chosen = self._request.chosen_pipeline
        pipeline = pipelines.common_pipeline([chosen] if chosen else self._sources)
        givers = {
            name: pipelines.givers_of(name, self._sources, chosen) for name in self._components
        }
        first_givers = {name: sources[0] for name, sources in givers.items()}
        pipelines.carry_pipeline_files(pipeline, first_givers, self._destination)
        for name, sources in givers.items():
            folder = self._destination.add_component(name)
            own = pipelines.planned_for(name, planned)
            # An adapter that was fitted to the whole changes no component's config.
            adapter = self._adapter if len(self._components) == 1 else None
            self._lay_out([source.only(name) for source in sources], own, folder, adapter)

    def _lay_out(
        self,
        sources: Sequence[Source],
        planned: Sequence[Planned],
        destination: Destination,
        adapter: FittedAdapter | None,
    ) -> None:
        """Settle the files for some tensors, and in a folder the files beside them."""
        request, messages = self._request, self._messages
        components = sources[0].checkpoints
        if destination.is_folder and len(components) == 1:
            (name,) = components
            models = [source.checkpoints[name] for source in sources]
            folder = Folder(models, planned, destination, request, messages)
            folder.add_files(adapter, self._namer.lost_prefixes)
        if adapter:
            merging.check_place_of_merge(adapter, destination, messages)
        metadata = self._metadata(components, planned)
        destination.assign(planned, metadata, request.max_shard_size)
        if len(self._sources) == 1:  # several have no quantized weights to copy
            store, session = self._store, self._session
            refuse_misread_copies(components, planned, destination, metadata, store, session)

    def _check_values(self, merged: Sequence[Weight]) -> None:
        """Read what must be known before the output is worth writing."""
        store, session, messages = self._store, self._session, self._messages
        if self._adapter:
            rules = self._request.rules
            merging.check_rounding(merged, self._adapter, rules, store, session, messages)
        if self._integer_differences:
            warnings.warn_of_other_integers(self._integer_differences, store, session, messages)

    def _write(self, planned: Sequence[Planned]) -> None:
        checksums = (one.contents.recorded_checksums() for one in self._inputs)
        log = CrcLog(checksum for recorded in checksums for checksum in recorded)
        writer = Writer(log.watching(self._store), self._session)
        with self._destination.writing(writer, self._request.force):
            # These are known only once the values have been read.
            read = [tensor.weight.values for tensor in planned]
            for checkpoint in self._inputs:
                refuse_corrupt(checkpoint, read, log, self._session)
            decoded = [item for item in writer.non_finite if item.has_step(StepKind.DEQUANTIZE)]
            refuse_non_finite(decoded, self._store, self._session)
            warnings.warn_of_non_finite_means(writer.non_finite, self._messages)
            warnings.warn_of_underflows(writer.underflows, self._messages)
            self._stop_if_strict()

    def _stop_if_strict(self) -> None:
        if self._request.strict:
            warnings.stop_at_warnings(self._messages)

    def _metadata(
        self, components: Mapping[str, Checkpoint], planned: Sequence[Planned]
    ) -> dict[str, str]:
        """Return the metadata for a safetensors header: the preset's, or else the source's."""
        if templates := self._request.rules.metadata:
            count, source = str(len(planned)), self._request.source
            return {
                key: template.replace("{tensor_count}", count).replace("{source}", source)
                for key, template in templates.items()
            }

        metadata = {"format": "pt"}
        first, *others = components.values()
        if first.format.has_text_metadata and not others:
            stated = first.manifest.metadata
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
            sources=[source.label for source in self._sources],
            components=list(self._destination.components),
            files=[str(path) for path in self._destination.files],
            companions=[str(path) for path in self._destination.companions],
            tensors=[tensor.entry for tensor in planned],
            left_out=list(dict.fromkeys([*self._namer.left_out, *self._unselected()])),
            warnings=[warning.message for warning in messages.warnings],
            warning_codes=[warning.code.value for warning in messages.warnings],
            notes=messages.notes,
            uncertain_names=self._namer.uncertain,
            dry_run=self._request.dry_run,
        )

    def _unselected(self) -> Iterator[LeftOut]:
        """Yield each tensor that the selection leaves out, and that no other source gives."""
        for component in self._components:
            checkpoints = [source.checkpoints[component] for source in self._sources]
            selected = {name for checkpoint in checkpoints for name in checkpoint}
            for checkpoint in checkpoints:
                for tensor in checkpoint.unselected:
                    if tensor.name not in selected:
                        yield LeftOut(qualified(tensor.name, component), "not selected")
