"""TFLite's convention: a graph's constants, with a filter's outputs first and its inputs last."""

from collections.abc import Mapping
from typing import Any

from ckptscope.core.shapes import Shape
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import Companions
from ckptscope.model.conventions.keras import CONVENTION as KERAS
from ckptscope.model.conventions.onnx import OnnxExport
from ckptscope.model.conventions.pytorch import AxisOrder, TorchForm
from ckptscope.model.quantization.records import NO_QUANTIZATION, Quantization, ReadScalars


class Tflite(OnnxExport):
    """A graph that TensorFlow's converter made. The reader finds the layers of its constants."""

    has_torch_names = False

    def describing_files(self, companions: Companions) -> Companions:
        """Return no files, since the interpreter reads none beside a model."""
        return Companions(None)

    def quantization(
        self, contents: Contents, config: Mapping[str, Any], read: ReadScalars
    ) -> Quantization:
        """Return the constants that the model says are quantized."""
        if not any(own.graph and own.graph.quantization for own in contents.tensors):
            return NO_QUANTIZATION
        from ckptscope.model.quantization.tflite import find_weights

        return find_weights(contents.tensors)

    def torch_form(self, name: str, shape: Shape) -> TorchForm:
        """Return what a constant would be called in PyTorch, and how it may be laid out there."""
        layer, _, word = name.replace("/", ".").rpartition(".")
        if word == "weights":
            return TorchForm(f"{layer}.weight", [AxisOrder.as_it_is(shape)])
        if word == "filter":
            return TorchForm(f"{layer}.weight", _filter_orders(shape))
        return KERAS.torch_form(name, shape)


def _filter_orders(shape: Shape) -> list[AxisOrder]:
    if len(shape) == 5:  # as Keras has it
        return [AxisOrder.of(shape, (4, 3, 0, 1, 2))]
    if len(shape) != 4:
        return [AxisOrder.as_it_is(shape)]
    # A convolution's; and then a depthwise or a transposed one's.
    orders = [AxisOrder.of(shape, (0, 3, 1, 2)), AxisOrder.of(shape, (3, 0, 1, 2))]
    if shape[1] == 1:  # the converter gives a convolution of one dimension a height
        orders += [own._replace(shape=(*own.shape[:2], own.shape[3])) for own in orders]
    return orders


CONVENTION = Tflite()
