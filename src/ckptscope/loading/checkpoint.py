"""An open checkpoint: its manifest, and its values on request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import DamageError, UndecodableError, UnknownTensorError, UsageError
from ckptscope.core.findings import Finding, finding, worst_first
from ckptscope.core.formatting import clip, did_you_mean, plural, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.core.shapes import Rearrangement
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import declared
from ckptscope.layouts.companions import Companions, stated_architecture
from ckptscope.layouts.files import OpenFiles
from ckptscope.loading.header_findings import header_findings, misstated_parameters
from ckptscope.loading.options import Loading, globs_of
from ckptscope.model import parameters, selection
from ckptscope.model.model import Model
from ckptscope.model.quantization.floats import always_decoded
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.training.summary import Training, describe_training
from ckptscope.model.training.trainer_state import without_lone_averages
from ckptscope.values.store import Store

if TYPE_CHECKING:
    from ckptscope.values.excerpts import Index
    from ckptscope.values.lazy import Values
    from ckptscope.values.numbers import Array

_Findable = dict[str, tuple[Tensor, Rearrangement | None]]


class Checkpoint:
    """Use it in a `with` block: it holds its files open. It reads like a mapping of arrays."""

    def __init__(
        self, contents: Contents, companions: Companions, files: OpenFiles, options: Loading
    ):
        self.contents = contents
        self.companions = companions
        self.format = declared(contents.format)
        self.store = Store(
            contents.openers, files.reopeners(), not any(place.remote for place in files.locations)
        )
        self.model = Model(contents, companions, self.store, options.get("weights_entry"))
        self.files, self._options = files, options
        self.unmatched_globs: list[str] = []
        self.unselected: list[Tensor] = []  # by --include and --exclude
        self.manifest = self._select(options)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.manifest.path}: {plural(len(self), 'tensor')}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.files.close()

    def __len__(self) -> int:
        return len(self.manifest.tensors)

    def __bool__(self) -> bool:
        return True  # also with no tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> "Array":
        return self.read(name)

    def keys(self) -> list[str]:
        return [tensor.name for tensor in self.manifest.tensors]

    def items(self) -> "Iterator[tuple[str, Array]]":
        """Reads one tensor at a time."""
        return ((name, self.read(name)) for name in self)

    def get(self, name: str, default: Any = None) -> Any:
        return self.read(name) if name in self else default

    def values(self, name: str | None = None) -> Any:
        """Each tensor's array in turn; or with a name, that tensor's values, not yet read."""
        return map(self.read, self) if name is None else self.lazy(name)

    @checked_arguments
    def read(self, name: str, *, dequantize: bool = False, index: "Index | None" = None) -> "Array":
        """One tensor as a NumPy array, or its part at an `index` such as `numpy.s_[:2]`.

        GGUF's and torch's quantized types come as float32. With `dequantize` so do weights that
        are stored as several tensors, under their float names.
        """
        from ckptscope.values.excerpts import read_index

        return read_index(self.lazy(name, dequantize), index, name)

    @checked_arguments
    def read_torch(
        self, name: str, *, dequantize: bool = False, index: "Index | None" = None
    ) -> Any:
        """As `read`, but gives a `torch.Tensor`."""
        from ckptscope.values.to_torch import read_torch

        return read_torch(self.lazy(name, dequantize), index, name)

    def lazy(self, name: str, dequantize: bool = False) -> "Values":
        from ckptscope.values.decode import open_values

        tensor, rearrangement = self.find(name, dequantize)
        try:
            return open_values(tensor, self.store).rearranged(rearrangement)
        except UndecodableError as error:
            message = f"{self.manifest.path}: the values of {name} can't be read: {error.message}"
            raise UndecodableError(message, error.hint or "leave this tensor out") from None

    def find(self, name: str, dequantize: bool = False) -> tuple[Tensor, Rearrangement | None]:
        """A recovered name gives the tensor in torch's layout; a stored name, as it is stored."""
        dequantize = dequantize or self._options.get("dequantize", False)
        if (dequantize or name in self._always_decoded) and name in self._as_floats:
            return self._as_floats[name]
        if name not in self._by_name:
            hint = did_you_mean(name, self._by_name)
            if name in self._as_floats:
                hint = "it is stored quantized; --dequantize, or dequantize=True, gives it"
            raise UnknownTensorError(f"{self.manifest.path} has no tensor {clip(name)!r}", hint)
        return self._by_name[name]

    @property
    def prefix(self) -> str:
        """What the names in the manifest lack of their whole paths."""
        entry = self.manifest.state_key
        return entry.removesuffix(".") + "." if entry else ""

    @cached_property
    def quantized(self) -> list[Quantized]:
        """The quantized weights among the selected tensors. Their names are whole paths."""
        weights = self.model.quantization.weights
        names = {self.prefix + tensor.name for tensor in self.manifest.tensors} if weights else ()
        return [weight for weight in weights if weight.packed.name in names or weight.name in names]

    @cached_property
    def training(self) -> Training | None:
        if not self.format.holds_trainer_state:
            return None
        return describe_training(
            self.contents.tensors,
            self.model.weights_entry or self.manifest.state_key,
            self.model.trainer_state,
            self.manifest.metadata,
            sum(file.bytes for file in self.manifest.files),
            self.store,
        )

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
                self.contents.tensors if entry and entry == self.model.weights_entry else ()
            )
            if not tensor.name.startswith(f"{entry}.")
            and tensor.name not in self.model.trainer_state
            and tensor.dtype.holds_reals
            and tensor.elements > 1
        ]
        if outside:
            yield f"only `{entry}` of {self.manifest.path} was taken; --all adds {some_of(outside)}"

    @cached_property
    def _by_name(self) -> _Findable:
        return _findable((*self.manifest.tensors, *self.contents.tensors))

    @cached_property
    def _always_decoded(self) -> Mapping[str, Quantized]:
        return always_decoded(self.model.quantization)

    @cached_property
    def _as_floats(self) -> _Findable:
        """Each quantized weight, under its float name and under that of its packed tensor."""
        found: _Findable = {}
        for weight in self.model.quantization.weights:
            tensor = weight.decoded()
            found |= _findable([tensor])
            for name in (weight.name, weight.packed.name):
                found.setdefault(name.removeprefix(self.prefix), (tensor, None))
        return found

    def _select(self, options: Loading) -> Manifest:
        contents, label = self.contents, self.contents.label
        if options.get("all") and options.get("state_key"):
            raise UsageError("--all and --state-key contradict each other", "give one of them")
        entry = (options.get("state_key") if contents.tensors else None) or self.model.weights_entry
        weights: Sequence[Tensor] = (
            selection.under(contents.tensors, entry, label) if entry else contents.tensors
        )
        findings = [*contents.findings, *header_findings(contents, weights)]
        findings += misstated_parameters(contents, self.model.recounts)
        if fault := self.model.config_fault:
            message = f"{label}: what its config says, since {fault.message}"
            findings.append(finding("not-checked", message, fault.hint))
        if options.get("all"):
            entry, weights = None, contents.tensors
        prefix = entry.removesuffix(".") + "." if entry else ""
        recounted = self.model.recounts
        if options.get("dequantize") and (quantization := self.model.quantization).weights:
            from ckptscope.model.weights import float_weights

            weights = [weight.tensor for weight in float_weights(weights, prefix, quantization)]
            decodable = {w.packed.name for w in quantization.weights if w.fault() is None}
            recounted = {name: item for name, item in recounted.items() if name not in decodable}
        include, exclude = globs_of(options.get("include")), globs_of(options.get("exclude"))
        chosen, self.unselected = selection.matching(weights, include, exclude)
        names = (name for tensor in weights for name in (tensor.name, tensor.label))
        self.unmatched_globs = selection.unmatched([*include, *exclude], names)
        tensors = selection.with_aliases(chosen)
        trainer_state = without_lone_averages(self.model.trainer_state, weights, prefix)
        recounts = parameters.recounts_among(tensors, prefix, recounted, trainer_state)
        architecture = stated_architecture(contents.metadata, self.model.config_if_readable)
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


def _findable(tensors: Iterable[Tensor]) -> _Findable:
    found: _Findable = {}
    for tensor in tensors:
        found.setdefault(tensor.name, (tensor, None))
        for recovered in tensor.graph.recovered if tensor.graph else ():
            for name, step in (*recovered.parameters, (recovered.name, None)):
                found.setdefault(name, (tensor, step and step.rearrangement))
    return found


def _relative(item: Finding, entry: str | None) -> Finding:
    if entry is None:
        return item
    return item._replace(tensors=tuple(name.removeprefix(entry + ".") for name in item.tensors))
