"""An adapter, in one form for every library that saves them.

`inspect` describes adapters, so these are named tuples, which are quick to import.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.peft_config import endings
from ckptscope.model.adapters.triggers import Triggers, TriggerSource
from ckptscope.model.settings.config import pattern_matches
from ckptscope.values.store import Store


class AdapterFormat(StrEnum):
    """The library whose naming an adapter's tensors follow."""

    PEFT = "PEFT"
    DIFFUSERS = "diffusers"
    KOHYA = "kohya"
    GGUF = "GGUF"


class Update(NamedTuple):
    """What a LoRA adds to one module's weight: up × down × scale.

    Attributes:
        module: The base's module, as the adapter names it; or its parameter.
        down: LoRA's A, of rank × inputs.
        up: LoRA's B, of outputs × rank.
        scale: None where nothing states an alpha.
        is_embedding: Whether it is for an embedding, which gets the product transposed.
        magnitude: DoRA's length for each output.
        bias: That of B.
        is_tied_head: Whether PEFT made its halves from those of the embedding.
        is_parameter: Whether `module` names a parameter, as one of PEFT's `target_parameters`.
        experts: How many matrices that parameter stacks. The halves hold a pair for each.
    """

    module: str
    down: Tensor
    up: Tensor
    scale: float | None
    is_embedding: bool = False
    magnitude: Tensor | None = None
    bias: Tensor | None = None
    is_tied_head: bool = False
    is_parameter: bool = False
    experts: int = 1

    @property
    def rank(self) -> int:
        """The inner size of the product."""
        return self.down.shape[0] // self.experts

    @property
    def sides(self) -> tuple[int, int]:
        """Its outputs and inputs. A convolution's kernel counts among the inputs."""
        return self.up.shape[0], prod(self.down.shape[1:])


class TokenRows(NamedTuple):
    """The rows that replace those of some tokens, in an embedding or a head.

    Attributes:
        module: The base's module, as the adapter names it.
        ids: The tokens.
        rows: One for each of those, in their order.
    """

    module: str
    ids: list[int]
    rows: Tensor


class Fault(NamedTuple):
    """A way in which an adapter contradicts its config or its base, and the tensors concerned."""

    message: str
    tensors: Sequence[str] = ()


class AdapterSummary(NamedTuple):
    """What `inspect` says of an adapter. The fields are the keys of its JSON."""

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
    trained_tokens: dict[str, list[int]]
    experts: list[int]
    trigger_words: list[str]
    trigger_source: TriggerSource | None
    frequent_tags: list[str]


class Adapter(NamedTuple):
    """A LoRA, or an adapter of another method, which is only named.

    Attributes:
        method: Such as `LoRA`, `DoRA` or `IA3`.
        format: How its tensors are named.
        targets: The base's modules that it changes, also under a method that can't be applied.
        updates: What it adds to those.
        token_rows: The single tokens that it has trained.
        whole: The tensors that replace the base's, by their names there.
        config: Its settings, in PEFT's words.
        alpha: The one that is stated, or that all its updates share.
        base: The model that it says it was trained on.
        training: What it records of its training, by label.
        triggers: What it records of its prompts.
        not_applied: Why it can't be applied to any base, if it can't.
        faults: Where it contradicts itself.
        store: Reads its tensors.
    """

    method: str
    format: AdapterFormat
    targets: list[str]
    updates: list[Update]
    token_rows: list[TokenRows]
    whole: dict[str, Tensor]
    config: Mapping[str, Any]
    alpha: float | None
    base: str | None
    training: dict[str, str]
    triggers: Triggers
    not_applied: str | None
    faults: list[Fault]
    store: Store

    @property
    def has_scale(self) -> bool:
        """Whether the factor of every update is known."""
        return all(update.scale is not None for update in self.updates)

    @property
    def is_for_diffusion(self) -> bool:
        """Whether it names its modules by the components of a diffusion pipeline."""
        return self.format in (AdapterFormat.KOHYA, AdapterFormat.DIFFUSERS)

    @property
    def asks_for_tie(self) -> bool:
        """Whether PEFT was asked to keep a tied head and embedding tied."""
        return self.config.get("ensure_weight_tying") is True

    def names(self, key: str, module: str) -> bool:
        """Return whether a list in the config has this module, as PEFT reads such lists."""
        listed = self.config.get(key)
        return isinstance(listed, list) and any(ending in listed for ending in endings(module))

    def trains_copy_of(self, name: str) -> bool:
        """Return whether a tensor lies in one of PEFT's `modules_to_save`."""
        levels = name.split(".")
        modules = (".".join(levels[:count]) for count in range(1, len(levels)))
        return any(self.names("modules_to_save", module) for module in modules)

    def is_target(self, module: str) -> bool:
        """Return whether the config's `target_modules`, a list or a pattern, has a module."""
        pattern = self.config.get("target_modules")
        if isinstance(pattern, str):
            return pattern_matches(f"(?:{pattern})$", module)
        return self.names("target_modules", module)

    def at_strength(self, strength: float) -> "Adapter":
        """Return it with each update multiplied. Where the scale is unknown, this is the scale."""
        updates = []
        for update in self.updates:
            scale = strength
            if update.scale is not None:
                scale *= update.scale
            updates.append(update._replace(scale=scale))
        return self._replace(updates=updates)

    @property
    def summary(self) -> AdapterSummary:
        """Its description, without its tensors."""
        whole_modules = (name.rpartition(".")[0] or name for name in self.whole)
        return AdapterSummary(
            method=self.method,
            convention=self.format,
            ranks=sorted({update.rank for update in self.updates}),
            alpha=self.alpha,
            scales=sorted({update.scale for update in self.updates if update.scale is not None}),
            rank_stabilized=self.config.get("use_rslora") is True,
            base=self.base,
            targets=self.targets,
            saved_whole=list(dict.fromkeys(whole_modules)),
            training=self.training,
            not_applied=self.not_applied,
            trained_tokens={trained.module: trained.ids for trained in self.token_rows},
            experts=sorted({update.experts for update in self.updates} - {1}),
            trigger_words=self.triggers.words,
            trigger_source=self.triggers.source,
            frequent_tags=self.triggers.frequent_tags,
        )
