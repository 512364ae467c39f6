"""The convention of Keras and TensorFlow: slashes in names, and kernels whose outputs come last."""

from collections.abc import Mapping
from typing import Any

from ckptscope.formats.contents import Contents
from ckptscope.model.conventions.channels_last import ChannelsLast
from ckptscope.model.quantization.records import NO_QUANTIZATION, Quantization, ReadScalars


class Keras(ChannelsLast):
    """The variables of a model's layers."""

    def quantization(
        self, contents: Contents, config: Mapping[str, Any], read: ReadScalars
    ) -> Quantization:
        """Return the weights that `model.quantize` made."""
        if all(tensor.dtype != "int8" for tensor in contents.tensors):
            return NO_QUANTIZATION
        from ckptscope.model.quantization.keras import find_weights

        return find_weights(contents.tensors, contents.details.get("quantization_modes", ()))


CONVENTION = Keras()
