"""Joins the components of a pipeline, or a folder's graphs, into one checkpoint.

Each component is first opened by itself, with its own config. All that is then known of it is
carried over under names that start with the component's, and nothing is worked out again.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ckptscope.core.findings import Finding
from ckptscope.core.tensors import GraphFacts, QuantizedInput, Recovered, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.layout import Composite
from ckptscope.loading.checkpoint import Checkpoint, unread_config
from ckptscope.loading.options import Loading
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.model import Model
from ckptscope.model.quantization.records import Quantization, Quantized
from ckptscope.model.settings.config import PIPELINE_PART
from ckptscope.values.store import Store

if TYPE_CHECKING:
    from ckptscope.model.tokenizer.tokenizer import Tokenizer
    from ckptscope.model.weights import Weight

Fact = TypeVar("Fact")
OptionalName = TypeVar("OptionalName", str, str | None)


class CompositeCheckpoint(Checkpoint):
    """Several checkpoints as one, in which each tensor's name starts with its component's.

    Args:
        composite: The folder's layout.
        checkpoints: Each component, open, with none of its weights left out.
        files: All of their files.
        options: Select among the tensors of the whole.
    """

    def __init__(
        self,
        composite: Composite,
        checkpoints: Mapping[str, Checkpoint],
        files: OpenFiles,
        options: Loading,
    ) -> None:
        self.composite: Composite = composite
        self._components = [_Component(name, item) for name, item in checkpoints.items()]
        self._config_faults = [
            item.model.config_fault for item in checkpoints.values() if item.model.config_fault
        ]
        contents = _join_contents(composite, self._components)
        if composite.is_pipeline or not _share_a_folder(checkpoints):
            companions = Companions(None)
            contents.config = self._join_configs(composite, contents, companions)
        else:
            companions = self._components[0].checkpoint.companions
        super().__init__(composite.folder, contents, companions, files, options)

    def passed_over(self) -> Iterator[str]:
        """Yield each component's warning about weights that were skipped."""
        for component in self._components:
            yield from component.checkpoint.passed_over()

    def _build_model(self) -> Model:
        model = CompositeModel(
            self.contents,
            self.companions,
            self.store,
            self._options.get("weights_entry"),
            self.composite,
            self._components,
        )
        if self._config_faults:
            model.config_fault = self._config_faults[0]
        return model

    def _find_faults(self, weights: Sequence[Tensor]) -> Iterator[Finding]:
        return iter(self.contents.findings)  # these are all of the components' findings

    def _join_configs(
        self, composite: Composite, contents: Contents, companions: Companions
    ) -> dict[str, Any]:
        """Return the components' configs as the parts of one, and note the unreadable ones."""
        config = {PIPELINE_PART: dict(composite.settings)}
        for component in self._components:
            checkpoint = component.checkpoint
            config[f"{component.name}_config"] = dict(checkpoint.model.config_if_readable)
            companions.forbidden |= checkpoint.companions.forbidden
        for name, file in composite.other_configs.items():
            beside = Companions(file)
            try:
                config[f"{name}_config"] = beside.json(file.name)
            except UNREADABLE as error:
                self._config_faults.append(error)
                contents.findings.append(unread_config(str(file.parent), error))
            companions.forbidden |= beside.forbidden
        return {key: part for key, part in config.items() if part}


class CompositeModel(Model):
    """The model of a `CompositeCheckpoint`.

    Quantization and counts are its components', under the names of the whole. For what a config
    says of one weight, such as a tie, ask `owner_of`.
    """

    def __init__(
        self,
        contents: Contents,
        companions: Companions,
        store: Store,
        weights_entry: str | None,
        composite: Composite,
        components: "Sequence[_Component]",
    ) -> None:
        self._components = components
        self._composite = composite
        self._models = {item.name: item.checkpoint.model for item in components}
        super().__init__(contents, companions, store, weights_entry)
        if len({model.convention for model in self._models.values()}) > 1:
            self.convention = _MixedConvention(self)
        self.trainer_state = {}
        self.recounts = {}
        self.ties = []
        for component in components:
            model = component.checkpoint.model
            self.trainer_state |= component.rename_keys(model.trainer_state)
            self.recounts |= component.rename_keys(model.recounts)
            listed = (group for group in model.ties if all(map(component.lists, group)))
            self.ties += [list(map(component.rename, group)) for group in listed]

    def owner_of(self, name: str) -> Model:
        """Return the model of the component that a weight's name starts with."""
        component = self._composite.component_of(name)
        return self._models[component] if component else self

    @cached_property
    def component_tokenizers(self) -> "Mapping[str, Tokenizer]":
        """The tokenizer in each component's folder that has one. Raises if one can't be read."""
        from ckptscope.model.tokenizer.from_files import FolderTokenizer

        return {
            name: FolderTokenizer(Companions(config))
            for name, config in self._composite.tokenizer_configs.items()
        }

    def _find_quantization(self) -> Quantization:
        weights: list[Quantized] = []
        state: set[str] = set()
        unknown = None
        for component in self._components:
            own = component.checkpoint.model.quantization
            listed = [weight for weight in own.weights if component.lists(weight.packed.name)]
            weights += map(component.rename_quantized, listed)
            state.update(component.rename(path) for path in own.state if component.lists(path))
            unknown = unknown or own.unknown
        return Quantization(weights, frozenset(state), unknown)


class _MixedConvention(Convention):
    """The convention of a pipeline whose components come from several frameworks."""

    def __init__(self, model: CompositeModel) -> None:
        self._model = model

    def parameters_in(self, weight: "Weight", in_torch_layout: bool = True) -> "list[Weight]":
        owner = self._model.owner_of(weight.stored.name)
        if owner is self._model:
            return [weight]
        return owner.convention.parameters_in(weight, in_torch_layout)


class _Component:
    """One checkpoint of several. It puts its own name before its tensors' names."""

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self._entry = checkpoint.prefix

    def lists(self, path: str) -> bool:
        """Return whether a tensor is under the component's state key."""
        return path.startswith(self._entry)

    def rename(self, path: str) -> str:
        """Return the name in the whole of a tensor that has this path from its file's root."""
        return f"{self.name}.{path.removeprefix(self._entry)}"

    def rename_keys(self, facts: Mapping[str, Fact]) -> dict[str, Fact]:
        return {self.rename(path): fact for path, fact in facts.items() if self.lists(path)}

    def rename_tensor(self, tensor: Tensor) -> Tensor:
        name = self.rename(tensor.name)
        if tensor.graph is None:
            return tensor._replace(name=name)
        return tensor._replace(name=name, graph=self._rename_in_graph(tensor.graph))

    def rename_quantized(self, weight: Quantized) -> Quantized:
        return weight._replace(
            name=self.rename(weight.name),
            packed=self.rename_tensor(weight.packed),
            companions=tuple(map(self.rename_tensor, weight.companions)),
            scales=tuple(map(self.rename_tensor, weight.scales)),
            decoder=lambda: self.rename_tensor(weight.decoder()),
        )

    def tensors(self) -> Iterator[Tensor]:
        for tensor in self.checkpoint.contents.tensors:
            if self.lists(tensor.name):
                yield self.rename_tensor(tensor)

    def findings(self) -> Iterator[Finding]:
        for item in self.checkpoint.manifest.findings:  # whose names lack the entry already
            yield item.in_component(self.name)

    def _rename_in_graph(self, graph: GraphFacts) -> GraphFacts:
        """Rename the values and the nodes, whose names another graph may well use too."""
        uses = [use._replace(node=self._rename_if_named(use.node)) for use in graph.uses]
        return graph._replace(
            recovered=tuple(map(self._rename_recovered, graph.recovered)),
            folded_from=tuple(map(self.rename, graph.folded_from)),
            quantization=self._rename_scales(graph.quantization),
            uses=tuple(uses),
            normalized=tuple(map(self._rename_if_named, graph.normalized)),
        )

    def _rename_recovered(self, recovered: Recovered) -> Recovered:
        parameters = [item._replace(name=self.rename(item.name)) for item in recovered.parameters]
        return recovered._replace(name=self.rename(recovered.name), parameters=tuple(parameters))

    def _rename_scales(self, node: QuantizedInput | None) -> QuantizedInput | None:
        if node is None:
            return None
        return node._replace(
            scale=self._rename_if_named(node.scale),
            zero_point=self._rename_if_named(node.zero_point),
            group_index=self._rename_if_named(node.group_index),
        )

    def _rename_if_named(self, name: OptionalName) -> OptionalName:
        if not name:
            return name
        return self.rename(name)


def _join_contents(composite: Composite, components: Sequence[_Component]) -> Contents:
    """Return the components' files, tensors and findings, with each one's metadata as an entry."""
    whole = Contents(str(composite.folder))
    whole.findings += composite.faults
    whole.partial = bool(composite.faults or composite.absent)
    for name in composite.absent:
        message = f"{whole.label}: its component {name}, since the folder has no weights for it"
        whole.report("not-checked", message, "download them, if you need that component")

    for component in components:
        part = component.checkpoint.contents
        whole.format = whole.format or part.format
        whole.partial |= part.partial
        whole.files += [file for file in part.files if file not in whole.files]
        whole.openers |= part.openers
        whole.checksums += part.checksums
        whole.findings += component.findings()
        if part.metadata:
            whole.metadata[component.name] = part.metadata
        for key, read_array in part.long_arrays.items():
            whole.long_arrays[f"{component.name}.{key}"] = read_array
        with whole.surviving_damage():  # together they may pass the limit on tensors
            for tensor in component.tensors():
                whole.add(tensor)

    whole.details["components"] = {item.name: item.checkpoint.manifest.path for item in components}
    return whole


def _share_a_folder(checkpoints: Mapping[str, Checkpoint]) -> bool:
    """Return whether all are in one folder, and so have the same config and tokenizer."""
    return len({checkpoint.companions.folder for checkpoint in checkpoints.values()}) == 1
