"""What Flax and Keras share: their words for a layer's weights, and a kernel's axis order."""

import re
from math import prod

from ckptscope.core.shapes import Shape
from ckptscope.model.conventions.pytorch import AxisOrder, Convention, TorchForm

_TORCH_WORDS = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "scale", "gamma", "alpha"), "weight"),
    **dict.fromkeys(("embedding", "embeddings"), "weight"),
    "beta": "bias",
    **dict.fromkeys(("mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("var", "moving_variance"), "running_var"),
}
_COLLECTION = re.compile(r"^((?:[^./]+[./])?)(?:params|batch_stats)[./]")
_BOX = re.compile(r"(?<=[^.])\.value$")  # in which Flax NNX keeps each variable


class ChannelsLast(Convention):
    """A framework with kernels of (…, inputs, outputs), where PyTorch has (outputs, inputs, …)."""

    has_torch_names = False

    def torch_form(self, name: str, shape: Shape) -> TorchForm:
        """Return what a weight would be called in PyTorch, and how it may be laid out there."""
        name = _BOX.sub("", _COLLECTION.sub(r"\1", name))
        layer, dot, word = name.replace("/", ".").rpartition(".")
        if word in ("_kernel", "_embeddings"):  # Keras 3's attributes, in a checkpoint's keys
            word = word.removeprefix("_")
        orders = [AxisOrder.as_it_is(shape)]
        if word in ("kernel", "depthwise_kernel") and len(shape) > 1:
            orders = _kernel_orders(shape)
        elif word == "bias" and len(shape) > 1:  # of attention's heads, or a row of GPT-2's
            orders.append(AxisOrder.as_it_is(shape)._replace(shape=(prod(shape),)))
        return TorchForm(layer + dot + _TORCH_WORDS.get(word, word), orders)


def _kernel_orders(shape: Shape) -> list[AxisOrder]:
    *window, inputs, outputs = shape
    *window_axes, input_axis, output_axis = range(len(shape))
    orders = [AxisOrder.of(shape, (output_axis, input_axis, *window_axes))]
    if window:  # a depthwise one is (…, channels, multiplier)
        axes = (input_axis, output_axis, *window_axes)
        orders.append(AxisOrder(axes, (inputs * outputs, 1, *window)))
    if len(shape) == 3:  # attention's are (width, heads, size) and (heads, size, width)
        orders.append(AxisOrder((1, 2, 0), (inputs * outputs, shape[0])))
        orders.append(AxisOrder((2, 0, 1), (outputs, shape[0] * inputs)))
    return orders
