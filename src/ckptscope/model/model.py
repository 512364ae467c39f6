"""The model that a checkpoint holds. Each fact about it is worked out here, for every command."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import declared
from ckptscope.layouts.companions import UNREADABLE, Companions, Unreadable
from ckptscope.model import selection
from ckptscope.model.conventions.pytorch import Convention
from ckptscope.model.parameters import KNOWN_BUFFER, recount, supposed_buffers, with_known_buffers
from ckptscope.model.quantization.records import Quantization
from ckptscope.model.roles import may_be_adapter
from ckptscope.model.settings.config import from_config, names_library_class
from ckptscope.model.settings.record import Settings
from ckptscope.model.training.trainer_state import trainer_state, without_trainer_state
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

if TYPE_CHECKING:
    from ckptscope.architectures.architecture import Architecture, Shapes
    from ckptscope.model.adapters.adapter import Adapter
    from ckptscope.model.tokenizer.tokenizer import Tokenizer
    from ckptscope.model.weights import Weight

_TINY_BYTES = 1024  # decoding may read such a tensor, for a shape


class Model:
    """A checkpoint's weights and settings, whatever a command selects of them.

    What a listing needs is worked out at once, from the headers. All else waits until it is asked
    for, and so do the imports that it takes.

    Attributes:
        contents: What the readers found.
        convention: How its framework names and lays out weights, and states settings.
        companions: The files beside it that its loader reads.
        read_scalars: Gives a small tensor's values.
        config_if_readable: Its config, which is empty if it has none or it can't be read.
        config_fault: Why the config can't be read. A listing does without; other code raises it.
        weights_entry: The entry that holds the weights, where the file holds more.
        trainer_state: What each tensor of optimizer state or averaged weights is, by whole path.
        quantization: Its quantized weights, by whole path.
        recounts: Each tensor whose elements are not one parameter each, by whole path.
        ties: Each set of stored tensors that its class makes one, by whole path. The original is
            the first.
    """

    def __init__(
        self,
        contents: Contents,
        companions: Companions,
        store: Store,
        weights_entry: str | None = None,
    ) -> None:
        self.contents = contents
        self.convention = convention_of(contents.format)
        self.companions = self.convention.describing_files(companions)
        self.read_scalars = partial(read_scalars, store=store)
        self._store = store

        self.config_if_readable: Mapping[str, Any] = {}
        self.config_fault: Unreadable | None = None
        try:
            self.config_if_readable = self.convention.config(contents, self.companions)
        except UNREADABLE as error:
            self.config_fault = error

        tensors, entries = contents.tensors, contents.entries
        self.weights_entry = weights_entry or self.convention.weights_entry(tensors, entries)
        self.trainer_state = trainer_state(tensors, entries, self.weights_entry)
        self.quantization = self._find_quantization()
        self.recounts = recount(tensors, self.quantization)
        self.ties: list[list[str]] = []
        self._follow_class()

    @property
    def prefix(self) -> str:
        """The weights' entry and a dot, which turn a weight's name into its whole path."""
        return selection.prefix_of(self.weights_entry)

    @property
    def config(self) -> Mapping[str, Any]:
        """Its config, which is empty if it has none. Raises if that can't be read."""
        self.refuse_unreadable_config()
        return self.config_if_readable

    def refuse_unreadable_config(self) -> None:
        """Raise AccessError or DamageError if the config is there, and can't be read."""
        if self.config_fault:
            raise self.config_fault

    @cached_property
    def settings(self) -> Settings:
        """Its settings in transformers' words, with its class's defaults where those are known."""
        return self.convention.settings(self.contents, self.config)

    @cached_property
    def stated_settings(self) -> Settings:
        """Only the settings that its files state, whatever its class makes of them."""
        if self.convention.is_self_describing or not self.config:
            return self.settings
        return from_config(self.config)

    @cached_property
    def architecture(self) -> "Architecture | None":
        """Its class, built with its config. None for remote code, or where that isn't known."""
        has_its_names = self.convention.has_torch_names and not self.convention.is_converted
        if not (has_its_names and names_library_class(self.config_if_readable)):
            return None
        from ckptscope.model.classes import built, class_config

        config = class_config(self.config_if_readable)
        return built(config) if config else None

    @cached_property
    def contradicts_class(self) -> bool:
        """Whether a weight is known to have another shape than its config and class give it."""
        if self.architecture is None or self.convention.is_exported:
            return False
        from ckptscope.model.placement import has_misshapen

        return has_misshapen(self.architecture, self.weight_shapes)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """Its tokenizer and chat templates. It has no tokens if there is none."""
        return self.convention.tokenizer(self.contents, self.companions, self.config_if_readable)

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """Its `generation_config.json`, which is empty if it has none."""
        return self.companions.of_whole_model().json("generation_config.json")

    @cached_property
    def weights(self) -> "list[Weight]":
        """Its weights under its own names, with the quantized ones as floats."""
        from ckptscope.model.weights import float_weights

        quantized = self.quantization.weights
        companions = (part for weight in quantized for part in weight.companions)
        self._store.expect(part for part in companions if part.bytes < _TINY_BYTES)
        tensors = selection.with_aliases(self._stored_tensors())
        return float_weights(tensors, self.prefix, self.quantization)

    @cached_property
    def weight_shapes(self) -> "Shapes":
        """The shape of each of its `weights`, or None for one that can't be decoded."""
        return {own.name: None if own.undecodable else own.shape for own in self.weights}

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The values of its `weights`, each under its name."""
        return [weight.tensor for weight in self.weights]

    @cached_property
    def embedding(self) -> Tensor | None:
        """The token embedding, where a name leaves no doubt; the longest, if there are several."""
        from ckptscope.model.names import is_surely_token_embedding

        named = self._matrices_named(is_surely_token_embedding)
        return max(named, key=lambda tensor: tensor.shape[0], default=None)

    @cached_property
    def head(self) -> Tensor | None:
        """The matrix that scores each token, where it is stored and its name leaves no doubt."""
        from ckptscope.model.names import is_output_head

        return next(self._matrices_named(is_output_head), None)

    @cached_property
    def is_head_tied(self) -> bool | None:
        """Whether its loader uses the embedding as the head. None where that isn't known."""
        if self.config_fault:
            return None
        from ckptscope.model.ties import tied_heads, with_head

        language_model = self.architecture and with_head(self.architecture)
        if language_model is None:
            return self._stated_tie
        # T5's class ties its head whatever the flag says, and unties it on finding that it differs.
        # In a model of several parts, the flag that counts may be another part's.
        if self._stated_tie is False and (self.head or not self.stated_settings.parts):
            return False
        return any(tied_heads(language_model))

    def tensors_under(self, entry: str | None) -> Sequence[Tensor]:
        """Return the stored tensors in an entry or at the root, without any trainer state.

        Raises:
            UsageError: The entry has no tensors.
        """
        contents = self.contents
        tensors: Sequence[Tensor] = contents.tensors
        if entry:
            tensors = selection.under(tensors, entry, contents.label)
        prefix = selection.prefix_of(entry)
        return without_trainer_state(tensors, prefix, self.trainer_state, contents.entries)

    def is_known_buffer(self, path: str) -> bool:
        """Return whether its class has a stored tensor as a buffer, which is not trained."""
        return self.recounts.get(path) == KNOWN_BUFFER

    def owner_of(self, name: str) -> "Model":
        """Return the model whose config describes a weight: this one, or its component's."""
        return self

    @property
    def component_tokenizers(self) -> "Mapping[str, Tokenizer]":
        """The tokenizers that a pipeline has as components, by name."""
        return {}

    @cached_property
    def adapter(self) -> "Adapter | None":
        """The LoRA or other adapter that it is; None for a whole model."""
        if not may_be_adapter(self.contents.tensors):
            return None
        from ckptscope.model.adapters.recognition import recognise

        tensors = self._stored_tensors()
        metadata = self.contents.metadata
        self._store.expect(tensor for tensor in tensors if tensor.elements == 1)  # its alphas
        try:
            config = self.adapter_config()
        except UNREADABLE as error:
            adapter = recognise(tensors, {}, metadata, self._store)
            return adapter and adapter._replace(not_applied=error.message)
        return recognise(tensors, config, metadata, self._store)

    def adapter_config(self) -> Mapping[str, Any]:
        """Return PEFT's config, which is empty if there is none. Raise if it can't be read."""
        return self.companions.json("adapter_config.json")

    def _matrices_named(self, is_named: Callable[[str], bool]) -> Iterator[Tensor]:
        """Yield the weights that have such a name, and are known to have two axes."""
        for weight in self.weights:
            if is_named(weight.name) and not weight.undecodable:
                tensor = weight.tensor
                if len(tensor.shape) == 2 and tensor.elements:
                    yield tensor

    @property
    def _stated_tie(self) -> bool | None:
        """Whether its files say that the head is tied."""
        return self.convention.is_head_tied(self.stated_settings, self.contents.tensors)

    def _follow_class(self) -> None:
        """Take the buffers and the ties from its class, where that is known."""
        if self.convention.is_exported or self.config_fault or not self.architecture:
            return
        from ckptscope.model.placement import place
        from ckptscope.model.ties import tied_groups, with_head

        architecture = self.architecture
        if not self.config.get("architectures"):  # then it may as well be loaded with its head
            architecture = with_head(architecture) or architecture
        groups = tied_groups(architecture, leave_head=self._stated_tie is False)
        supposed = supposed_buffers(self.recounts)
        placement = place(self.contents.tensors, self.prefix, architecture, groups, supposed)
        self.recounts = with_known_buffers(self.recounts, placement.is_buffer)
        self.ties = placement.ties

    def _stored_tensors(self) -> Sequence[Tensor]:
        return self.tensors_under(self.weights_entry)

    def _find_quantization(self) -> Quantization:
        config = self.config_if_readable
        quantization = self.convention.quantization(self.contents, config, self.read_scalars)
        fault = self.config_fault
        if fault is None:
            return quantization

        # The config says how to decode them, and the same shapes may mean several schemes.
        def refuse() -> Tensor:
            raise UndecodableError(fault.message, fault.hint)

        refused = [weight._replace(decoder=refuse) for weight in quantization.weights]
        return quantization._replace(weights=refused)


def convention_of(format_name: str | None) -> Convention:
    """Return the convention that a format declares. No other is imported."""
    module = import_module(f"ckptscope.model.conventions.{declared(format_name).convention}")
    convention: Convention = module.CONVENTION
    return convention
