"""The layers that peft wraps for `trainable_token_indices`, and the tensors that those have."""

from typing import Any

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Shape
from ckptscope.model.adapters.peft_config import endings
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.names import is_surely_token_embedding

WRAPPER = "token_adapter"
ROWS = f"{WRAPPER}.trainable_tokens_delta"


class TokenLayers:
    """The layers of one model that have trained tokens.

    Args:
        architecture: The model.
        option: The config's `trainable_token_indices`, which is None or well formed.

    Attributes:
        ids: The tokens of each layer that has rows of its own.
        tied: The layers that use the input embedding's rows instead, with its tokens.

    Raises:
        NotKnownError: peft does something that is not modelled here.
    """

    def __init__(self, architecture: Architecture, option: Any) -> None:
        self._architecture = architecture
        self.ids: dict[str, list[int]] = {}
        self.tied: dict[str, list[int]] = {}
        if option is None:
            return
        embedding = self._input_embedding()
        if isinstance(option, list):
            option = {embedding: option}
        for layer, ids in option.items():
            for module in self._modules_named(layer):
                self.ids.setdefault(module, ids)
        if embedding in self.ids and architecture.config.get(TIE_SETTING):
            self._tie_to(embedding, option)

    def __contains__(self, module: str) -> bool:
        return module in self.ids or module in self.tied

    def shape_of_rows(self, module: str) -> Shape:
        """Return the shape of the rows that a wrapped layer uses."""
        ids = self.ids.get(module) or self.tied[module]
        return len(ids), self._shape_of(module)[1]

    def too_short(self) -> list[tuple[str, int, int]]:
        """Return each layer that lacks a token's row, with its rows and the number it needs."""
        sizes = [(own, self._shape_of(own)[0], max(ids) + 1) for own, ids in self.ids.items()]
        return [(module, rows, needed) for module, rows, needed in sizes if rows < needed]

    def _shape_of(self, module: str) -> Shape:
        shape = self._architecture.tensors[f"{module}.weight"].shape
        if shape is None or len(shape) != 2:
            raise NotKnownError(f"whether peft can train tokens in {clip(module)} is not known")
        return shape

    def _input_embedding(self) -> str:
        names = list(filter(is_surely_token_embedding, self._architecture.tensors))
        originals = [name for name in names if name not in self._architecture.ties]
        if len(originals) != 1:
            raise NotKnownError("the input embedding, whose tokens it trains, is not known")
        return originals[0].removesuffix(".weight")

    def _modules_named(self, layer: str) -> list[str]:
        weights = (name for name in self._architecture.tensors if name.endswith(".weight"))
        modules = (name.removesuffix(".weight") for name in weights)
        named = [module for module in modules if layer in endings(module)]
        if not named:
            raise NotKnownError(
                f"it trains tokens in {clip(layer)}, which is not a layer of its base"
            )
        return named

    def _tie_to(self, embedding: str, option: dict[str, list[int]]) -> None:
        """Give the embedding's rows to the layers that are tied to it, unless they have others."""
        ids = self.ids[embedding]
        copies = [
            name.removesuffix(".weight")
            for name, original in self._architecture.ties.items()
            if original == f"{embedding}.weight"
        ]
        if any(self.ids.get(module, ids) != ids for module in copies):
            return
        for module in copies:
            # One that the config names by less than its whole name keeps its own rows.
            if module in option or module not in self.ids:
                self.ids.pop(module, None)
                self.tied[module] = ids
