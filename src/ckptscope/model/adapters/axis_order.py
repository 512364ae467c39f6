"""Tells a Conv1D, stored as inputs × outputs, from a Linear layer, stored the other way round.

PEFT goes by the layer's class, and overrides the `fan_in_fan_out` of its config.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Adapter, Update

# The only names that transformers gives a Conv1D. Other models have Linear layers of these names.
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


class AxisOrder:
    """Knows which of a base's weights are stored as inputs × outputs."""

    def __init__(
        self,
        adapter: Adapter,
        base: Mapping[str, Tensor],
        config: Mapping[str, Any],
        placed: Sequence[tuple[Update, str | None]],
    ) -> None:
        """`placed` has each update with its weight's name in the base."""
        self._base = base
        self._is_stated = adapter.config.get("fan_in_fan_out") is True
        has_own_code = "auto_map" in config
        self._is_library_model = not has_own_code and bool(
            config.keys() & {"model_type", "_class_name"}
        )
        fused = [tensor.shape for name, tensor in base.items() if name.endswith("c_attn.weight")]
        self._attention_shape = next((shape for shape in fused if len(shape) == 2), None)
        # A weight that is not square shows its order by its shape.
        self._orders_shown = {
            base[name].shape == update.sides[::-1]
            for update, name in placed
            if name and not update.is_embedding and len(set(update.sides)) > 1
        }

    def is_inputs_first(self, update: Update, name: str) -> bool | None:
        """Return whether an update must be transposed to fit its weight, or None if unknown."""
        if update.is_embedding:
            return True
        if self._base[name].shape != update.sides[::-1]:
            return False
        if self._attention_shape:
            inputs, outputs = self._attention_shape  # Q, K and V make the outputs the longer side
            return inputs < outputs and _CONV1D.fullmatch(name) is not None
        if self._is_library_model or not self._is_stated:
            return False
        outputs, inputs = update.sides
        if outputs != inputs:
            return True
        return next(iter(self._orders_shown)) if len(self._orders_shown) == 1 else None
