"""The model that peft makes of a base and a LoRA's config: its targets, and its tensors."""

import re
from functools import cached_property

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError
from ckptscope.checks.loading.peft.lora_config import LoraConfig
from ckptscope.checks.loading.peft.parameter_layers import ParameterLayers
from ckptscope.checks.loading.peft.token_layers import ROWS, WRAPPER, TokenLayers
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape
from ckptscope.model.adapters.peft_config import ModuleSettings
from ckptscope.model.adapters.token_rows import OPTION as TOKENS_OPTION
from ckptscope.model.names import layer_of

ROOT = "base_model.model."

_LINEAR = ("Linear", "NonDynamicallyQuantizableLinear", "Conv1D")
_KINDS = (*_LINEAR, "Embedding", "Conv1d", "Conv2d", "Conv3d")
_TIED_BY_NAME = ("embed_tokens", "lm_head")
# Their fused kernels would ignore an update to these layers.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_MAMBA_LAYERS = ("out_proj", "conv1d")
# What peft takes in a name and doesn't write: the adapter's own name, and a magnitude's `.weight`.
_OPTIONAL_LEVELS = re.compile(r"(\.lora_\w+)\.default(?=\.|$)")
# With `bias="all"`, peft also writes the biases of a saved module under these levels.
_WRAPPERS = ("original_module", "modules_to_save", "modules_to_save.default")
_MAGNITUDE = ".lora_magnitude_vector"


class PeftModel:
    """A base with a LoRA's layers. Its names are without peft's root.

    Its methods raise NotKnownError where peft does something that is not modelled here, and
    DamageError for a pattern that isn't valid.
    """

    def __init__(self, architecture: Architecture, config: LoraConfig) -> None:
        self.architecture = architecture
        self.config = config
        self.parameter_layers = ParameterLayers(architecture, config)
        self._settings = ModuleSettings(config.stated)
        self._conversions = architecture.on_load()

    @cached_property
    def modules(self) -> dict[str, str]:
        """The kind of each module that has tensors. It is empty for one that holds others."""
        kinds: dict[str, str] = {}
        for name, tensor in self.architecture.tensors.items():
            *levels, own = name.split(".")
            for count in range(1, len(levels) + 1):
                kinds.setdefault(".".join(levels[:count]), "")
            if own == "weight" and levels:
                kinds[".".join(levels)] = tensor.layer
        return kinds

    @cached_property
    def targets(self) -> list[str]:
        """The modules that peft tries to give an update."""
        if self.config.targets_all_linear:
            named = self._linear_layers()
        else:
            named = list(filter(self.config.names, self.modules))
        targets = [module for module in named if not self.config.spares(module)]
        if any(layer_of(module) and module in self._tied for module in targets):
            raise NotKnownError("it targets layers that share their weights")
        if unusual := next(filter(self._is_unusual_matrix, targets), None):
            raise NotKnownError(f"whether peft can adapt {clip(unusual)} is not known")
        if not self._tied.isdisjoint(targets) and self._keeps_tie and not self._saves_tied:
            targets += sorted(self._tied.difference(targets))
        return targets

    def _is_unusual_matrix(self, module: str) -> bool:
        """Return whether a module may be a subclass of a layer that peft takes."""
        weight = self.architecture.tensors.get(f"{module}.weight")
        return weight is not None and weight.layer not in _KINDS and len(weight.shape or ()) != 1

    def _linear_layers(self) -> list[str]:
        if "lm_head" not in self.modules:
            raise NotKnownError("it targets all linear layers but the head, which isn't known")
        return [
            name for name, kind in self.modules.items() if kind in _LINEAR and name != "lm_head"
        ]

    @cached_property
    def _tied(self) -> set[str]:
        """The modules that share their weight with another."""
        names = self.architecture.tied
        return {name.removesuffix(".weight") for name in names if name.endswith(".weight")}

    @cached_property
    def _keeps_tie(self) -> bool:
        """Whether peft does to a tied head what the config asks for the embedding."""
        if not self.config.stated.get("ensure_weight_tying"):
            return False
        has_usual_names = sorted(map(_last_level, self._tied)) == list(_TIED_BY_NAME)
        lists_targets = isinstance(self.config.targets, list)
        has_rank_pattern = self.config.stated.get("rank_pattern")
        has_head_bias = "lm_head.bias" in self.architecture.tensors
        if not (has_usual_names and lists_targets) or has_rank_pattern or has_head_bias:
            raise NotKnownError("what ensure_weight_tying does to this model is not checked")
        return True

    @cached_property
    def _saves_tied(self) -> bool:
        return any(map(self.config.saves, self._tied)) and self._keeps_tie

    @cached_property
    def refused(self) -> list[str]:
        """The targets on which peft raises."""
        is_mamba = self.architecture.config.get("model_type") in _MAMBAS
        has_bias = self.config.stated.get("lora_bias")
        return [
            module
            for module in self.targets
            if self.modules[module] not in _KINDS
            or (is_mamba and _last_level(module) in _MAMBA_LAYERS)
            or (has_bias and self.modules[module] == "Embedding")
        ]

    @cached_property
    def updates(self) -> dict[str, Shape]:
        """The tensors of the updates, which start random or as zeros."""
        shapes: dict[str, Shape] = {}
        for module in self.targets:
            if module not in self.refused:
                parts = self._update_of(module)
                shapes |= {f"{module}.{name}": shape for name, shape in parts.items()}
        return shapes | self.parameter_layers.updates()

    def _update_of(self, module: str) -> dict[str, Shape]:
        kind, rank = self.modules[module], self._settings.get(module, "r")
        shape = self.architecture.tensors[f"{module}.weight"].shape
        if shape is None or not isinstance(rank, int) or rank < 1:
            raise NotKnownError(f"the shape of the update to {clip(module)} is not known")
        if kind in ("Conv1D", "Embedding"):
            shape = shape[::-1]
        outputs, inputs, *kernel = shape
        down, up = (rank, inputs, *kernel), (outputs, rank, *(1 for _ in kernel))

        parts: dict[str, Shape] = {"lora_A.weight": down, "lora_B.weight": up}
        if kind == "Embedding":
            parts = {"lora_embedding_A": down, "lora_embedding_B": up}
        if self.config.stated.get("lora_bias"):
            parts["lora_B.bias"] = (outputs,)
        if self.config.stated.get("use_dora"):
            parts["lora_magnitude_vector"] = (1, outputs, *up[2:]) if kernel else (outputs,)
        return parts

    @cached_property
    def token_layers(self) -> TokenLayers:
        """The layers that have trained tokens."""
        layers = TokenLayers(self.architecture, self.config.stated.get(TOKENS_OPTION))
        is_saved = any(map(self.config.saves, (*layers.ids, *layers.tied)))
        if is_saved or not layers.ids.keys().isdisjoint(self.targets):
            raise NotKnownError("it trains tokens in a layer that it also targets or saves whole")
        return layers

    @cached_property
    def token_rows(self) -> dict[str, Shape]:
        """The tensors with the rows of trained tokens, which the adapter must have."""
        layers = self.token_layers
        return {f"{module}.{ROWS}": layers.shape_of_rows(module) for module in layers.ids}

    @cached_property
    def tied_token_rows(self) -> dict[str, Shape]:
        """The copies of those that peft writes for a tied head, when it saves that whole."""
        layers = self.token_layers
        return {f"{module}.{ROWS}": layers.shape_of_rows(module) for module in layers.tied}

    @cached_property
    def saved_whole(self) -> list[str]:
        """The base's tensors that the adapter must have a copy of."""

        def is_saved(module: str) -> bool:
            return self.config.saves(module) or (self._saves_tied and module in self._tied)

        return [name for name in self.architecture.tensors if is_saved(name.rpartition(".")[0])]

    @cached_property
    def base_tensors(self) -> dict[str, str]:
        """The base's name for each of its tensors, which an adapter may replace, by peft's name."""
        targets = set(self.targets)
        names = {}
        for name in self.architecture.tensors:
            module, _, own = name.rpartition(".")
            levels = [module]
            levels += ["base_layer" for _ in self.parameter_layers.by_module.get(module, ())]
            if module in targets:
                levels.append("base_layer")
            if module in self.token_layers:
                levels += [WRAPPER, "base_layer"]
            names[".".join(filter(None, (*levels, own)))] = name
        return names

    @cached_property
    def twins(self) -> dict[str, str]:
        """The base's name for each further copy that peft has of a tensor that is saved whole."""
        names = {}
        for name in self.saved_whole:
            levels = name.split(".")
            for count in range(1, len(levels)):
                for wrapper in _WRAPPERS:
                    names[".".join([*levels[:count], wrapper, *levels[count:]])] = name
        return names

    def destination(self, stored_name: str) -> str:
        """Return the name that peft looks for a place under. It renames only updates."""
        if not stored_name.startswith(ROOT):
            return ""
        name = stored_name.removeprefix(ROOT)
        if ".lora_" not in name:
            return name
        name = _OPTIONAL_LEVELS.sub(r"\1", name).replace(f"{_MAGNITUDE}.weight", _MAGNITUDE)
        if not self._renames_updates:
            return name
        renamed = self._conversions.renamed(name)
        # peft drops a renaming that gives an end of the old name, even one that takes in its root.
        return name if f"{ROOT}{name}".endswith(renamed) else renamed

    @cached_property
    def _renames_updates(self) -> bool:
        """Whether transformers has conversions for the model's type, rather than for its class."""
        config = self.architecture.config
        return config.get("model_type") in config.entry.get("conversions", {})


def _last_level(name: str) -> str:
    return name.rpartition(".")[2]
