"""The layers that peft makes for `target_parameters`, and the targets that it moves to those."""

from collections import defaultdict

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError
from ckptscope.checks.loading.peft.lora_config import LoraConfig
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape
from ckptscope.model.adapters.peft_config import ModuleSettings, endings
from ckptscope.model.adapters.target_parameters import WRAPPED, is_transposed, was_inputs_first

# On a model with stacked experts, peft turns these targets into updates to these parameters.
_MOVED = {
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
    "gate": "gate.weight",
}
_FUSED = ({"gate_proj", "up_proj"}, {"w1", "w3"})
_FUSED_PATTERN = r".*\.gate_up_proj"  # under which it doubles the rank and the alpha
_REFUSED_OPTIONS = ("lora_dropout", "fan_in_fan_out", "lora_bias", "use_dora")


class ParameterLayers:
    """The parameters of one model that get an update.

    Attributes:
        by_module: Their own names, in the order in which peft wraps them.
        are_saved_transposed: Whether the release that saved the adapter laid the updates to
            stacks the other way round.

    Raises:
        NotKnownError: peft does something that is not modelled here.
    """

    def __init__(self, architecture: Architecture, config: LoraConfig) -> None:
        self._architecture = architecture
        self._config = config
        self._expect_no_move()

        self.by_module: dict[str, list[str]] = defaultdict(list)
        for name, tensor in architecture.tensors.items():
            if config.parameters.isdisjoint(endings(name)) or tensor.is_buffer:
                continue
            module, _, parameter = name.rpartition(".")
            is_matrices = len(tensor.shape or ()) in (2, 3)
            if not (module and is_matrices) or config.saves(module) or config.names(module):
                raise NotKnownError(f"whether peft can adapt {clip(name)} is not known")
            self.by_module[module].append(parameter)
        if self.by_module and any(map(config.stated.get, _REFUSED_OPTIONS)):
            raise NotKnownError("it has an option that peft may refuse for target_parameters")
        self.are_saved_transposed = self._are_saved_transposed()

    def updates(self) -> dict[str, Shape]:
        """Return the shapes of the halves of their updates."""
        settings = ModuleSettings(self._config.stated)
        shapes: dict[str, Shape] = {}
        for module, parameters in self.by_module.items():
            for depth, parameter in enumerate(reversed(parameters)):
                name = f"{module}.{parameter}"
                rank = settings.get(name, "r")
                if not isinstance(rank, int) or rank < 1:
                    raise NotKnownError(f"the shape of the update to {clip(name)} is not known")
                experts, outputs, inputs = self._sizes_of(name)
                layer = module + WRAPPED * depth
                shapes[f"{layer}.lora_A.weight"] = (experts * rank, inputs)
                shapes[f"{layer}.lora_B.weight"] = (outputs, experts * rank)
        return shapes

    def _sizes_of(self, name: str) -> Shape:
        """Return a parameter's experts, and the outputs and the inputs of each one's update."""
        shape = self._architecture.tensors[name].shape or ()
        if len(shape) == 2:
            return (1, *shape)
        experts, rows, columns = shape
        if is_transposed(self._architecture.config.get("model_type")):
            return experts, columns, rows
        return shape

    def _are_saved_transposed(self) -> bool:
        tensors = self._architecture.tensors
        names = (f"{module}.{own}" for module, named in self.by_module.items() for own in named)
        shapes = (tensors[name].shape or () for name in names)
        stacks = [shape for shape in shapes if len(shape) == 3]
        if not stacks:
            return False
        model_type = self._architecture.config.get("model_type")
        saved = was_inputs_first(self._config.stated, model_type)
        if saved is None and all(rows == columns for _, rows, columns in stacks):
            raise NotKnownError(
                "peft's releases differ in how they add an update to square experts"
            )
        return saved is not None and saved != is_transposed(model_type)

    def _expect_no_move(self) -> None:
        """Raise NotKnownError if peft may move targets to stacks that the config doesn't name."""
        tensors = self._architecture.tensors
        has_stacks = any(name.rpartition(".")[0].endswith(".experts") for name in tensors)
        if has_stacks and not _has_moved_targets(self._config):
            raise NotKnownError("peft may turn its targets into updates to stacked experts")


def _has_moved_targets(config: LoraConfig) -> bool:
    """Return whether moving its targets would change nothing, as in a config that peft saved."""
    if isinstance(config.targets, str):
        return False
    older = set()
    for target in config.targets:
        parent, dot, layer = target.rpartition(".")
        if layer in _MOVED:
            older.add(layer)
            if parent + dot + _MOVED[layer] not in config.parameters:
                return False
    for pair in _FUSED:
        if older & pair and not (pair <= older and _is_doubled(config)):
            return False
    return True


def _is_doubled(config: LoraConfig) -> bool:
    stated = config.stated
    return all(
        key in stated and stated.get(table, {}).get(_FUSED_PATTERN) == 2 * stated[key]
        for key, table in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
    )
