"""An adapter, in one form for every library that saves them."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.module_settings import endings
from ckptscope.model.settings.config import pattern_matches
from ckptscope.values.store import Store


class AdapterFormat(StrEnum):
    PEFT = "PEFT"
    DIFFUSERS = "diffusers"
    KOHYA = "kohya"
    GGUF = "GGUF"


class Update(NamedTuple):
    """What a LoRA adds to one module's weight: up × down × scale."""

    module: str
    down: Tensor  # A, of rank × inputs
    up: Tensor  # B, of outputs × rank
    scale: float | None  # None where nothing states an alpha
    is_embedding: bool = False  # then the product is transposed
    magnitude: Tensor | None = None  # DoRA's
    bias: Tensor | None = None  # of B
    is_tied_head: bool = False  # PEFT made its halves from the embedding's

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def sides(self) -> tuple[int, int]:
        """Its outputs and inputs. A convolution's kernel counts among the inputs."""
        return self.up.shape[0], prod(self.down.shape[1:])


class Fault(NamedTuple):
    message: str
    tensors: Sequence[str] = ()


class AdapterSummary(NamedTuple):
    method: str
    convention: AdapterFormat
    ranks: list[int]
    alpha: float | None
    scales: list[float]
    rank_stabilized: bool
    base: str | None
    targets: list[str]
    saved_whole: list[str]
    training: dict[str, str]
    not_applied: str | None


class Adapter(NamedTuple):
    method: str
    convention: AdapterFormat
    targets: list[str]  # the base's modules, also for a method that we can't apply
    updates: list[Update]
    whole: dict[str, Tensor]  # tensors that replace the base's, by their names there
    config: Mapping[str, Any]  # in PEFT's words
    alpha: float | None
    base: str | None
    training: dict[str, str]
    not_applied: str | None  # what of it we can't follow
    faults: list[Fault]  # where it is at odds with itself
    store: Store  # reads its tensors

    @property
    def asks_for_tie(self) -> bool:
        """Whether PEFT was asked to keep a tied head and embedding tied."""
        return self.config.get("ensure_weight_tying") is True

    @property
    def has_scale(self) -> bool:
        return all(update.scale is not None for update in self.updates)

    def listed(self, key: str) -> list[str]:
        """A list of modules in the config. A pattern in its place gives none."""
        value = self.config.get(key)
        return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []

    def names(self, key: str, module: str) -> bool:
        """Whether a list in the config has this module, as PEFT reads such lists."""
        value = self.config.get(key)
        return isinstance(value, list) and any(ending in value for ending in endings(module))

    def trains_copy_of(self, name: str) -> bool:
        """Whether a tensor that is saved whole belongs to one of PEFT's `modules_to_save`."""
        levels = name.split(".")
        modules = (".".join(levels[:count]) for count in range(1, len(levels)))
        return any(self.names("modules_to_save", module) for module in modules)

    def is_target(self, module: str) -> bool:
        pattern = self.config.get("target_modules")
        if isinstance(pattern, str):
            return pattern_matches(f"(?:{pattern})$", module)
        return self.names("target_modules", module)

    def at_strength(self, strength: float) -> "Adapter":
        """With each update multiplied. Where the scale is unknown, this is the scale."""
        return self._replace(
            updates=[
                item._replace(scale=strength * (1 if item.scale is None else item.scale))
                for item in self.updates
            ]
        )

    @property
    def summary(self) -> AdapterSummary:
        return AdapterSummary(
            self.method,
            self.convention,
            sorted({update.rank for update in self.updates}),
            self.alpha,
            sorted({update.scale for update in self.updates if update.scale is not None}),
            self.config.get("use_rslora") is True,
            self.base,
            self.targets,
            list(dict.fromkeys(name.rpartition(".")[0] or name for name in self.whole)),
            self.training,
            self.not_applied,
        )
