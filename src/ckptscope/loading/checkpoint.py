"""An open checkpoint: its manifest, its model, and its values on request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, DamageError, UndecodableError, UnknownTensorError
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import clip, did_you_mean, plural, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import declared
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.layout import Composite
from ckptscope.loading.header_findings import header_findings
from ckptscope.loading.manifests import select
from ckptscope.loading.options import Loading
from ckptscope.model.model import Model
from ckptscope.model.quantization.records import Quantized, always_decoded, how_to_decode
from ckptscope.model.selection import prefix_of
from ckptscope.model.training.summary import Training, describe_training
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

if TYPE_CHECKING:
    from ckptscope.model.weights import Weight
    from ckptscope.values.arrays import Index
    from ckptscope.values.lazy import Values
    from ckptscope.values.numbers import Array


class Checkpoint:
    """An open checkpoint, which reads like a mapping of names to NumPy arrays.

    It holds its files open, so use it in a `with` block. `ckptscope.open` makes one.

    Attributes:
        manifest: The selected tensors, and all else that the headers say.
        location: The file or folder that it was opened by; None for arrays in memory.
        contents: What the readers found, whatever is selected.
        model: The model that it holds, whatever is selected.
        format: Its format's declaration.
        companions: The files beside it.
        files: Its own files.
        store: The bytes of its tensors.
        composite: Its components, if it is a pipeline or a folder of graphs.
        component: Its name in a larger model, or else nothing.
        unselected: The tensors that `include` and `exclude` left out.
        unmatched_globs: The globs of those options that match no tensor.
    """

    composite: Composite | None = None

    def __init__(
        self,
        location: Location | None,
        contents: Contents,
        companions: Companions,
        files: OpenFiles,
        options: Loading,
    ) -> None:
        self.location = location
        self.contents = contents
        self.companions = companions
        self.files = files
        self.component = options.get("component", "")
        self._options = options
        self.format = declared(contents.format)
        self.store = Store(
            contents.openers,
            files.reopeners(),
            can_be_inherited=not files.is_remote,
            is_remote=files.is_remote,
        )
        self.model = self._build_model()
        selected = select(self.model, options, self._find_faults)
        self.manifest, self.unselected, self.unmatched_globs = selected

    def __repr__(self) -> str:
        return f"<Checkpoint {self.manifest.path}: {plural(len(self), 'tensor')}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its files. The manifest stays usable."""
        self.files.close()

    def __len__(self) -> int:
        return len(self.manifest.tensors)

    def __bool__(self) -> bool:
        return True  # also with no tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self._as_stored

    def __getitem__(self, name: str) -> "Array":
        return self.read(name)

    def keys(self) -> list[str]:
        """Return the names of the selected tensors, in the file's order."""
        return [tensor.name for tensor in self.manifest.tensors]

    def items(self) -> "Iterator[tuple[str, Array]]":
        """Yield each name with its array, reading one tensor at a time."""
        return ((name, self.read(name)) for name in self)

    def values(self) -> "Iterator[Array]":
        """Yield each array, reading one tensor at a time."""
        return map(self.read, self)

    def get(self, name: str, default: Any = None) -> Any:
        """Read a tensor, or return `default` if there is none of that name."""
        if name not in self:
            return default
        return self.read(name)

    @checked_arguments
    def read(self, name: str, *, dequantize: bool = False, index: "Index | None" = None) -> "Array":
        """Read one tensor, or a part of it.

        Args:
            name: Its stored name; or one recovered from a graph, which gives it in torch's layout.
            dequantize: Decode a weight that is stored as several tensors. Its float name will do.
            index: The part to read, such as `numpy.s_[:2]`.

        Returns:
            A NumPy array. GGUF's and torch's quantized types come as float32.

        Raises:
            KeyError: There is no such tensor. This is a UsageError too.
            UndecodableError: Its values can't be known.
            DamageError: Its data is not all there.
        """
        from ckptscope.values.arrays import read_index

        return read_index(self.lazy(name, dequantize), index, name)

    @checked_arguments
    def read_torch(
        self, name: str, *, dequantize: bool = False, index: "Index | None" = None
    ) -> Any:
        """Read one tensor, or a part of it, as a `torch.Tensor`.

        It takes and raises what `read` does, and needs the `torch` extra.
        """
        from ckptscope.values.arrays import read_torch

        return read_torch(self.lazy(name, dequantize), index, name)

    def lazy(self, name: str, dequantize: bool = False) -> "Values":
        """Return a tensor's values, of which none is read yet."""
        from ckptscope.values.decode import open_values

        weight = self.find(name, dequantize)
        try:
            return open_values(weight.values, self.store)
        except UndecodableError as error:
            message = f"{self.manifest.path}: the values of {name} can't be read: {error.message}"
            raise UndecodableError(message, error.hint or "leave this tensor out") from None

    def find(self, name: str, dequantize: bool = False) -> "Weight":
        """Return the weight that a name stands for, or raise UnknownTensorError."""
        wants_floats = dequantize or self._options.get("dequantize") or name in self.always_decoded
        if wants_floats and name in self._as_floats:
            return self._as_floats[name]
        if name in self._as_stored:
            return self._as_stored[name]
        if name in self._as_floats:
            hint = "it is stored quantized; --dequantize, or dequantize=True, gives it"
        else:
            hint = did_you_mean(name, self._as_stored)
        raise UnknownTensorError(f"{self.manifest.path} has no tensor {clip(name)!r}", hint)

    @property
    def prefix(self) -> str:
        """The state key and its dot, which the names in the manifest leave out."""
        return prefix_of(self.manifest.state_key)

    @cached_property
    def quantized(self) -> list[Quantized]:
        """The quantized weights among the selected tensors. Their names are whole paths."""
        weights = self.model.quantization.weights
        if not weights:
            return []
        prefix = self.prefix
        paths = {prefix + tensor.name for tensor in self.manifest.tensors}
        return [weight for weight in weights if weight.packed.name in paths or weight.name in paths]

    @cached_property
    def float_names(self) -> dict[str, str]:
        """The name of each selected quantized weight as floats, by the name of its codes."""
        listed = {tensor.name for tensor in self.manifest.tensors}
        names = {}
        for weight in self.quantized:
            codes = weight.packed.name.removeprefix(self.prefix)
            if codes in listed:
                names[codes] = weight.name.removeprefix(self.prefix)
        return names

    @cached_property
    def always_decoded(self) -> Mapping[str, Quantized]:
        """The weights that are never given without their scale, by their names in the manifest."""
        weights = always_decoded(self.model.quantization)
        return {path.removeprefix(self.prefix): weight for path, weight in weights.items()}

    @cached_property
    def training(self) -> Training | None:
        """What it holds of a training run, if anything."""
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
        """Raise DamageError if any of its tensors is lost or unreadable."""
        for item in self.manifest.findings:
            if item.is_damage:
                raise DamageError(item)

    def passed_over(self) -> Iterator[str]:
        """Yield a warning if the usual entry was taken, and other weights are outside it."""
        entry = self.manifest.state_key
        if entry != self.model.weights_entry or self._options.get("all"):
            return
        taken = self._paths_in_entry()
        outside = [
            tensor.name
            for tensor in self.contents.tensors
            if tensor.name not in taken and self._may_be_weight(tensor)
        ]
        if outside:
            what = f"`{entry}`" if entry else "the root"
            yield f"only {what} of {self.manifest.path} was taken; --all adds {some_of(outside)}"

    def mention_set_apart(self, session: Session) -> None:
        """Tell the user of a trainer's tensors that are among the weights, and aren't listed."""
        if self._options.get("all") or not self.model.trainer_state:
            return
        taken = self._paths_in_entry()
        state = self.model.trainer_state
        if apart := [name for name in state if name.startswith(self.prefix) and name not in taken]:
            what = f"{plural(len(apart), 'tensor')} of an optimizer or an averaged copy"
            session.notify(f"leaving out {what} ({some_of(apart, 1)}); --all adds them")

    def _paths_in_entry(self) -> set[str]:
        """Return the whole paths of the weights under the manifest's state key."""
        tensors = self.model.tensors_under(self.manifest.state_key)
        return {self.prefix + tensor.name for tensor in tensors}

    def _may_be_weight(self, tensor: Tensor) -> bool:
        if tensor.name in self.model.trainer_state:
            return False
        return tensor.dtype.holds_reals and tensor.elements > 1

    def _build_model(self) -> Model:
        return Model(self.contents, self.companions, self.store, self._options.get("weights_entry"))

    def _find_faults(self, weights: Sequence[Tensor]) -> Iterator[Finding]:
        """Yield what the readers found wrong, and what the headers show of how it was saved."""
        yield from self.contents.findings
        yield from header_findings(self.model, weights)
        if self.model.config_fault:
            yield unread_config(self.contents.label, self.model.config_fault)

    @cached_property
    def _as_stored(self) -> "dict[str, Weight]":
        """Each tensor under its name in the manifest, and under its whole path."""
        selected = self.manifest.tensors
        names = {tensor.name for tensor in selected}
        others = [tensor for tensor in self.contents.tensors if tensor.name not in names]
        return self._by_name([*selected, *others])

    @cached_property
    def _as_floats(self) -> "dict[str, Weight]":
        """Each quantized weight, under its float name and under that of its packed tensor."""
        found: dict[str, Weight] = {}
        for quantized in self.model.quantization.weights:
            floats = quantized.decoded()
            found |= self._by_name([floats])
            for path in (quantized.name, quantized.packed.name):
                found.setdefault(path.removeprefix(self.prefix), found[floats.name])
        return found

    def _by_name(self, tensors: Iterable[Tensor]) -> "dict[str, Weight]":
        """Index tensors by their stored names, and by those of the parameters that they hold."""
        from ckptscope.model.weights import Weight

        parameters_in = self.model.convention.parameters_in
        found: dict[str, Weight] = {}
        for stored in map(Weight.of, tensors):
            in_torch_layout = parameters_in(stored, in_torch_layout=True)
            as_exported = parameters_in(stored, in_torch_layout=False)
            for weight in (stored, *in_torch_layout, *as_exported):
                found.setdefault(weight.name, weight)
        return found


def unread_config(label: str, fault: CkptscopeError) -> Finding:
    """Return the note that a checkpoint is listed without its config, which can't be read."""
    message = f"{label}: what its config says, since {fault.message}"
    return finding("not-checked", message, fault.hint)


def mention_quantized(weights: Sequence[Quantized], session: Session) -> None:
    """Tell the user that a command shows these weights as they are stored, undecoded."""
    as_stored = [weight for weight in weights if not weight.is_always_decoded]
    if not as_stored:
        return
    schemes = some_of(dict.fromkeys(weight.label for weight in as_stored))
    what = plural(len(as_stored), "weight is", "weights are")
    session.notify(f"{what} quantized ({schemes}) and taken as stored; {how_to_decode(as_stored)}")
