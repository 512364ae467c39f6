"""What any of a loader's quantizers does: it picks layers, and gives each one other tensors."""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.ties import reporting_models
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.settings.config import pattern_matches

FLOAT_LAYERS = Path(__file__).with_name("float_layers.json")  # by scripts/make_float_layers.py
FLOATS = ("float16", "bfloat16", "float32")
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)
FUSED_WITH_SCALES = "transformers fuses or splits its layers, and may refuse to do so with scales"

Options = Mapping[str, Any]
OptionTypes = Mapping[str, tuple[type, ...]]
OptionValues = Mapping[str, Sequence[object]]


class Layer(NamedTuple):
    """One of a model's matrices, or a stack of experts' matrices.

    Attributes:
        tensor: Its name in the model, which a file's need not be.
        kind: Its module's, such as `Linear`.
        shape: As the float model has it.
        is_converted: Whether the loader fuses, splits or transposes stored tensors to fill it.
    """

    tensor: str
    kind: str
    shape: Shape
    is_converted: bool

    @property
    def module(self) -> str:
        """The name of its module."""
        return self.tensor.rpartition(".")[0]

    @property
    def is_in_block(self) -> bool:
        """Whether it lies in one of the model's numbered blocks."""
        return any(level.isdecimal() for level in self.module.split("."))

    @property
    def is_stack_of_experts(self) -> bool:
        """Whether it has a matrix for each expert."""
        return len(self.shape) == 3 and self.module.endswith(".experts")


class Treatment(Enum):
    """What a quantizer does with a layer."""

    REPLACED = auto()
    EXEMPTED = auto()  # by the config
    LEFT = auto()  # whatever the config says
    NOT_KNOWN = auto()


class Part(NamedTuple):
    """A tensor that a quantized layer has. A shape of None, like no dtypes, allows any."""

    shape: Shape | None = None
    dtypes: Sequence[str] = ()
    is_optional: bool = False

    def allows(self, tensor: Tensor | None) -> bool:
        """Return whether a stored tensor, or the lack of one, will do for it."""
        if tensor is None:
            return self.is_optional
        has_dtype = not self.dtypes or tensor.dtype in self.dtypes
        return has_dtype and self.shape in (None, tensor.shape)


Layout = Mapping[str, Part]  # by each tensor's name within its module


class Variant(NamedTuple):
    """A config's options with one changed.

    Attributes:
        key: The one that is changed.
        stated: The value that the config has.
        value: The other value.
        options: All of them, after the change.
    """

    key: str
    stated: object
    value: object
    options: Options


class Quantizer:
    """The quantizer that a loader makes of a `quantization_config`, for one model.

    Attributes:
        method: As `methods.toml` names it.
        exempting_key: The option that lists the layers to leave as floats.
        option_types: The types that the loader takes for each option, if it is stated.
        other_values: The values to try for each option, where the weights don't fit the stated one.
        dequantizes_without_gpu: Whether the loader then decodes what it finds, whatever is stated.
        defaults: Those of the options in `other_values`.
    """

    method: ClassVar[str]
    exempting_key: ClassVar[str] = "modules_to_not_convert"
    option_types: ClassVar[OptionTypes] = {}
    other_values: ClassVar[OptionValues] = {}
    dequantizes_without_gpu: ClassVar[bool] = False
    defaults: ClassVar[Options] = {}

    def __init__(self, options: Options, architecture: Architecture) -> None:
        self.options = options
        self.architecture = architecture

    def treatment(self, layer: Layer) -> Treatment:
        """Return what it does with a layer. Raise DamageError for a pattern that isn't valid."""
        raise NotImplementedError

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return the tensors that a file needs for a stored weight, or None if that isn't known.

        Args:
            layer: The one that the weight fills, alone or with others.
            shape: The weight's own, as floats. A matrix has its outputs first.
        """
        raise NotImplementedError

    @property
    def refuses_some_floats(self) -> bool:
        """Whether a few float layers among those that it replaces are sure to break the model."""
        return True

    def doubt(self, layers: Sequence[Layer], stored: Mapping[str, Shape]) -> str:
        """Return why a model may not load though each layer is as it needs; or else nothing.

        Args:
            layers: Those that it replaces.
            stored: The shape of each stored tensor, by its name.
        """
        return ""

    def option(self, key: str) -> Any:
        """Return an option's value, or its default."""
        return self.options.get(key, self.defaults.get(key))

    @property
    def mistyped_option(self) -> str | None:
        """The first option whose value has a type that the loader may not take."""
        for key, types in self.option_types.items():
            if key in self.options and type(self.options[key]) not in types:
                return key
        return None

    def variants(self) -> Iterator[Variant]:
        """Yield the options with each other value that may explain the weights."""
        for key, values in self.other_values.items():
            for value in values:
                yield Variant(key, self.option(key), value, {**self.options, key: value})

    @property
    def own_list(self) -> object:
        """The config's list of layers to leave as floats. It may be empty; None if it has none."""
        return self.options.get(self.exempting_key)

    @cached_property
    def exemptions(self) -> list[str]:
        """What the config lists as not quantized."""
        return texts_in(self.own_list)

    @cached_property
    def kept_in_float32(self) -> list[str]:
        """What the model's classes keep from any quantizer."""
        classes = [model.class_name for model in reporting_models(self.architecture.skeleton)]
        kept = float_layers()["kept_in_float32"]
        names = [self.architecture.class_name, *classes]
        return [pattern for name in names for pattern in kept.get(name, ())]

    @cached_property
    def extends_linear(self) -> bool:
        """Whether some `Linear` layers are of a subclass, which some quantizers skip."""
        classes = {model.class_name for model in self.architecture.skeleton.submodels}
        return not classes.isdisjoint(float_layers()["extending_linear"])

    @property
    def has_fused_layers(self) -> bool:
        """Whether the loader has a rule that fuses or splits any tensors but experts'."""
        fusions = self.architecture.on_load().fusions
        return any("experts" not in fusion.targets[0] for fusion in fusions)

    def usual_treatment(self, layer: Layer, always_spares_head: bool = False) -> Treatment:
        """Return what transformers does with a layer of a kind that the quantizer takes.

        A list in the config takes the place of the default one, which has the head.
        """
        if _is_listed(layer.module, self.exemptions):
            return Treatment.EXEMPTED
        if _is_listed(layer.module, self.kept_in_float32):
            return Treatment.LEFT
        if self.own_list is not None and not always_spares_head:
            return Treatment.REPLACED
        if _is_listed(layer.module, self._spared_by_default):
            return Treatment.LEFT
        if self._may_be_head(layer):
            return Treatment.NOT_KNOWN
        return Treatment.REPLACED

    @cached_property
    def _spared_by_default(self) -> list[str]:
        """The tied tensors, the last parameter and `lm_head`."""
        tensors, ties = self.architecture.tensors, self.architecture.ties
        own = [name for name in tensors if not tensors[name].is_buffer and name not in ties]
        names = [*self.architecture.tied, *own[-1:]]
        if "lm_head.weight" in tensors:
            names.append("lm_head")
        return [name.removesuffix(".weight") for name in names]

    def _may_be_head(self, layer: Layer) -> bool:
        """Return whether a layer may be what the class gives as its output embeddings."""
        if layer.is_in_block:
            return False
        return bool(layer.shape[0] == self.architecture.config.text.get("vocab_size"))


def texts_in(value: object) -> list[str]:
    """Return the texts in a config's list, or none if the value is not a list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, str)]


def _is_listed(module: str, patterns: Sequence[str]) -> bool:
    """Return whether a module ends as one of the texts, or starts with levels that match one."""
    if not patterns:
        return False
    if module.endswith(tuple(patterns)):
        return True
    return pattern_matches(rf"(?:{'|'.join(patterns)})(?:(?<=\.)|(?=\.|$))", module)


@cache
def float_layers() -> Mapping[str, Any]:
    """Return what the libraries' classes keep from their quantizers."""
    facts: Mapping[str, Any] = json.loads(FLOAT_LAYERS.read_text("utf-8"))
    return facts
