"""What a scheme may look at when it recognises a weight: tensors, config and small values."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.records import Quantized, ReadScalars
from ckptscope.model.quantization.statement import Statement, table_in

LAYER_TABLES = ("extra_config", "dynamic")  # AutoRound's and GPTQModel's settings for each layer


class QuantContext:
    """The tensors of one part of a model, with all that is stated about their quantization.

    Attributes:
        tensors: By name.
        config: The whole model's.
        statement: Its quantization method and options, from wherever they are stated.
        method: The statement's, which is empty where nothing is stated.
        options: The statement's.
        comfy_layers: Each layer's options, if the file has ComfyUI's header.
        read: Gives a small tensor's values.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        config: Mapping[str, Any],
        statement: Statement,
        comfy_layers: Mapping[str, Any] | None,
        read: ReadScalars,
    ) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.config = config
        self.statement = statement
        self.method = statement.method
        self.options = statement.options
        self.comfy_layers = comfy_layers
        self.read = read
        self._answers: dict[object, bool] = {}

    def find(self, stem: str, suffixes: Iterable[str]) -> dict[str, Tensor]:
        """Return, by suffix, the tensors that are named `stem` and one of the suffixes."""
        return {suffix: found for suffix in suffixes if (found := self.tensors.get(stem + suffix))}

    def cached(self, question: "Callable[[QuantContext], bool]") -> bool:
        """Return the answer to a question about the whole model, which is worked out once."""
        if question not in self._answers:
            self._answers[question] = question(self)
        return self._answers[question]

    def layer_overrides(self, option: str) -> set[int]:
        """Return the numbers or flags that single layers are given for an option."""
        return self._layer_overrides.get(option, set())

    @cached_property
    def _layer_overrides(self) -> dict[str, set[int]]:
        overrides: dict[str, set[int]] = {}
        for key in LAYER_TABLES:
            layers = table_in(self.options, key)
            for name in layers:
                for option, value in table_in(layers, name).items():
                    if isinstance(value, int):
                        overrides.setdefault(option, set()).add(value)
        return overrides


# A scheme lists its recognisers by suffix. One is called for each tensor whose name ends so, with
# the stem before that suffix and the tensor. It returns the weight that the tensor belongs to.
Recogniser = Callable[[str, Tensor, QuantContext], Quantized | None]


def positive(value: object) -> int | None:
    """Return a value from a config if it can be a count."""
    if type(value) is int and value > 0:
        return value
    return None
