"""PyTorch's convention, as Hugging Face's libraries save a model. Every other one extends it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import Companions
from ckptscope.model import selection
from ckptscope.model.quantization.config_files import QUANTIZATION_KEYS, with_quantizer_config
from ckptscope.model.quantization.records import NO_QUANTIZATION, Quantization, ReadScalars
from ckptscope.model.settings.config import PIPELINE_PART, from_config, names_library_class
from ckptscope.model.settings.record import Settings

if TYPE_CHECKING:
    from ckptscope.model.tokenizer.tokenizer import Tokenizer
    from ckptscope.model.weights import Weight

TIE_SETTING = "tie_word_embeddings"


class Counterparts(NamedTuple):
    """A PyTorch tensor and the one that a converter makes of it: equal after their steps."""

    original: str
    converted: str
    original_steps: tuple[Step, ...] = ()
    converted_steps: tuple[Step, ...] = ()


class AxisOrder(NamedTuple):
    """A permutation of a weight's axes, and its shape once neighbouring ones are then joined."""

    axes: Shape
    shape: Shape

    @classmethod
    def of(cls, shape: Shape, axes: Shape) -> "AxisOrder":
        """Return the one that only permutes a weight of this shape."""
        return cls(axes, tuple(shape[axis] for axis in axes))

    @classmethod
    def as_it_is(cls, shape: Shape) -> "AxisOrder":
        """Return the one that changes nothing."""
        return cls(tuple(range(len(shape))), shape)


class TorchForm(NamedTuple):
    """A weight's name in PyTorch, and each layout that it may have there, the usual one first."""

    name: str
    orders: Sequence[AxisOrder]


class Convention:
    """How a framework names a model's weights, orders their axes and states its settings.

    This class is PyTorch's way, in which a tensor is stored as the model has it and the settings
    are in files in the same folder. Another framework's subclass overrides what differs.

    Attributes:
        settings_source: Where the settings are stated, for messages.
        has_torch_names: Whether a class of transformers or diffusers may have its weights' names.
        is_converted: Whether a converter renames and changes the weights by rules of its own, so
            that neither their names nor the settings are PyTorch's.
        is_exported: Whether the weights lie in a graph, among constants that an exporter made.
        is_self_describing: Whether the file itself holds the settings and the tokenizer.
        may_lack_weights: Whether a sound file may hold no weights, as a graph may.
        unquantized_dtypes: Types that are not a sign of a quantization scheme.
    """

    settings_source = "config.json"
    has_torch_names = True
    is_converted = False
    is_exported = False
    is_self_describing = False
    may_lack_weights = False
    unquantized_dtypes = frozenset({"float16", "bfloat16", "float32", "int64"})

    def describing_files(self, companions: Companions) -> Companions:
        """Return the files beside a checkpoint that the framework's loader reads."""
        return companions

    def weights_entry(self, tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
        """Return the entry that holds the model's weights, where a file holds more."""
        return selection.weights_entry(tensors, entries)

    def config(self, contents: Contents, companions: Companions) -> Mapping[str, Any]:
        """Return the model's config, which is empty if it has none. Raise if it can't be read."""
        if contents.config or not contents.tensors:
            return contents.config
        return with_quantizer_config(companions.config(), contents.tensors, companions)

    def settings(
        self, contents: Contents, config: Mapping[str, Any], with_tokens: bool = False
    ) -> Settings:
        """Return the settings in transformers' words, as the config's class has them if known.

        `with_tokens` also reads a vocabulary that is kept among them, which takes time.
        """
        if not (names_library_class(config) or PIPELINE_PART in config):
            return from_config(config)
        from ckptscope.model.settings.defaults import with_defaults

        return with_defaults(config)

    def tokenizer(
        self, contents: Contents, companions: Companions, config: Mapping[str, Any]
    ) -> "Tokenizer":
        """Return the tokenizer that its loader would use. Raise if a file of it can't be read."""
        from ckptscope.model.tokenizer.from_files import FolderTokenizer

        return FolderTokenizer(companions.of_whole_model(), str(config.get("model_type", "")))

    def is_head_tied(self, settings: Settings, tensors: Sequence[Tensor]) -> bool | None:
        """Return whether the loader uses the embedding as the head; None if that isn't known."""
        flags = (settings.values.get(TIE_SETTING), settings.text.values.get(TIE_SETTING))
        stated = {flag for flag in flags if isinstance(flag, bool)}
        if len(stated) == 1:
            return stated.pop()
        # transformers 4 leaves the flag out when it is true. In a part's config it leaves out
        # that class's own default, whichever that is.
        is_version_4 = str(settings.values.get("transformers_version")).startswith("4.")
        if not stated and is_version_4 and settings.text is settings:
            return True
        return None

    def quantization(
        self, contents: Contents, config: Mapping[str, Any], read: ReadScalars
    ) -> Quantization:
        """Return the weights that are stored as several tensors: codes, scales and zero points."""
        dtypes = set(map(attrgetter("dtype"), contents.tensors)) - self.unquantized_dtypes
        has_narrow_tensors = any(dtype.kind is not Kind.BLOCK for dtype in dtypes)
        if not (has_narrow_tensors or _mentions_quantization(config)):
            return NO_QUANTIZATION  # as most models have, which then import no scheme
        from ckptscope.model.quantization.schemes import find_quantization

        return find_quantization(contents.tensors, config, contents.metadata, read)

    def parameters_in(self, weight: "Weight", in_torch_layout: bool = True) -> "list[Weight]":
        """Return the source model's parameters that a stored weight holds, as the file tells."""
        return [weight]

    def torch_form(self, name: str, shape: Shape) -> TorchForm:
        """Return what a weight would be called in PyTorch, and how it may be laid out there."""
        return TorchForm(name, [AxisOrder.as_it_is(shape)])

    def counterparts(
        self,
        originals: Mapping[str, Shape],
        converted: Mapping[str, Shape],
        metadata: Mapping[str, Any],
    ) -> Iterator[Counterparts]:
        """Pair a PyTorch model's tensors with those that the framework's converter makes of them.

        Args:
            originals: The shape of each of the PyTorch model's tensors.
            converted: The same, for the file in this convention.
            metadata: That file's.
        """
        return iter(())

    def may_hold_codes(self, tensor: Tensor) -> bool:
        """Return whether a tensor may be a quantized weight, though no scheme was found for it."""
        return False

    def may_be_all_zero(self, tensor: Tensor) -> bool:
        """Return whether the framework itself leaves such a matrix of zeros in a sound file."""
        return False

    def may_hold_infinity(self, tensor: Tensor) -> bool:
        """Return whether the framework itself leaves infinities in such a tensor."""
        return False


def _mentions_quantization(config: Mapping[str, Any]) -> bool:
    parts = [part for part in config.values() if isinstance(part, dict)]
    return any(key in table for table in (config, *parts) for key in QUANTIZATION_KEYS)


CONVENTION = Convention()
