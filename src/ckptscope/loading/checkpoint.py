"""An open checkpoint: its manifest, and its values on request."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from ckptscope.formats.contents import Contents
from ckptscope.loading.architecture import stated_architecture
from ckptscope.loading.files import OpenFiles
from ckptscope.loading.header_findings import header_findings
from ckptscope.loading.options import Options, globs_of
from ckptscope.model.errors import DamageError, UndecodableError, UsageError
from ckptscope.model.findings import Finding, worst_first
from ckptscope.model.layout import Rearrangement
from ckptscope.model.manifest import Manifest
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import clip, did_you_mean, some_of
from ckptscope.semantics import parameters, selection
from ckptscope.semantics.annotation import annotate
from ckptscope.semantics.trainer_state import without_lone_averages
from ckptscope.sources.location import Location
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Openers, Store

if TYPE_CHECKING:
    from ckptscope.values.lazy import Values
    from ckptscope.values.numbers import Array


class Checkpoint:
    """Use it in a `with` block: it holds its files open."""

    def __init__(
        self, contents: Contents, config: Mapping[str, Any], files: OpenFiles, options: Options
    ):
        self.contents = contents
        self.config = config
        reopeners = {file: partial(_reopen, origin) for file, origin in files.origins.items()}
        self.store = Store(contents.openers, reopeners)
        read = partial(read_scalars, store=self.store)
        self.annotations = annotate(contents.tensors, contents.entries, config, read)
        self._files = files
        self.manifest = self._select(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def read(self, name: str) -> "Array":
        """One tensor as a NumPy array. Quantized types come as float32."""
        from ckptscope.values.decode import read_array

        return read_array(self.values(name))

    def read_torch(self, name: str) -> Any:
        """One tensor as a `torch.Tensor`."""
        from ckptscope.values.to_torch import read_torch

        return read_torch(self.values(name))

    def values(self, name: str) -> "Values":
        from ckptscope.values.decode import open_values

        tensor, rearrangement = self.find(name)
        try:
            return open_values(tensor, self.store).rearranged(rearrangement)
        except UndecodableError as error:
            message = f"{self.manifest.path}: the values of {name} can't be read: {error.message}"
            raise UndecodableError(message, error.hint or "leave this tensor out") from None

    def find(self, name: str) -> tuple[Tensor, Rearrangement | None]:
        """A recovered name gives the tensor in torch's layout; a stored name, as it is stored."""
        if name not in self._by_name:
            hint = did_you_mean(name, self._by_name)
            raise UsageError(f"{self.manifest.path} has no tensor {clip(name)!r}", hint)
        return self._by_name[name]

    def refuse_damage(self) -> None:
        for item in self.manifest.findings:
            if item.is_damage:
                raise DamageError(item)

    def passed_over(self) -> Iterator[str]:
        """A warning, where the usual entry was taken and other weights lie outside it."""
        entry = self.manifest.state_key
        outside = [
            tensor.name
            for tensor in (
                self.contents.tensors if entry and entry == self.annotations.weights_entry else ()
            )
            if not tensor.name.startswith(f"{entry}.")
            and tensor.name not in self.annotations.trainer_state
            and tensor.dtype.holds_reals
            and tensor.elements > 1
        ]
        if outside:
            yield f"only `{entry}` of {self.manifest.path} was taken; --all adds {some_of(outside)}"

    @cached_property
    def _by_name(self) -> dict[str, tuple[Tensor, Rearrangement | None]]:
        found: dict[str, tuple[Tensor, Rearrangement | None]] = {}
        for tensor in (*self.manifest.tensors, *self.contents.tensors):
            found.setdefault(tensor.name, (tensor, None))
            for recovered in tensor.graph.recovered if tensor.graph else ():
                for name, rearrangement in (*recovered.parameters, (recovered.name, None)):
                    found.setdefault(name, (tensor, rearrangement))
        return found

    def _select(self, options: Options) -> Manifest:
        contents, label = self.contents, self.contents.label
        if options.get("all") and options.get("state_key"):
            raise UsageError("--all and --state-key contradict each other", "give one of them")
        entry = (
            options.get("state_key") if contents.tensors else None
        ) or self.annotations.weights_entry
        weights: Sequence[Tensor] = (
            selection.under(contents.tensors, entry, label) if entry else contents.tensors
        )
        findings = [*contents.findings, *header_findings(label, weights, contents.tensors)]
        if options.get("all"):
            entry, weights = None, contents.tensors
        include, exclude = globs_of(options.get("include")), globs_of(options.get("exclude"))
        tensors = selection.with_aliases(selection.matching(weights, include, exclude))
        prefix = entry.removesuffix(".") + "." if entry else ""
        trainer_state = without_lone_averages(self.annotations.trainer_state, weights, prefix)
        recounts = parameters.recounts_among(
            tensors, prefix, self.annotations.recounts, trainer_state
        )
        architecture = stated_architecture(contents.metadata, self.config)
        return Manifest(
            path=label,
            format=contents.format,
            files=tuple(contents.files),
            tensors=tensors,
            totals=parameters.total(tensors, recounts, contents.partial),
            metadata=contents.metadata,
            findings=worst_first(_relative(item, entry) for item in findings),
            details=({"architecture": architecture} if architecture else {}) | contents.details,
            state_key=entry,
            recounts=recounts,
        )


def _reopen(origin: Location) -> Openers:
    contents = OpenFiles().read(origin)
    members = {item.address: item.open for listed in contents.checksums for item in listed()}
    return members | contents.openers


def _relative(item: Finding, entry: str | None) -> Finding:
    if entry is None:
        return item
    return item._replace(tensors=tuple(name.removeprefix(entry + ".") for name in item.tensors))
