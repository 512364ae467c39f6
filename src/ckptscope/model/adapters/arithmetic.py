"""Adds one update to one weight, as a lazy tensor."""

from math import prod

from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Update
from ckptscope.model.adapters.errors import ShapeError
from ckptscope.model.adapters.ldm_names import Place
from ckptscope.model.adapters.rows import with_bands


def _expect_fit(update: Update, shape: Shape, is_inputs_first: bool) -> None:
    """Raise ShapeError unless an update fits a weight of this shape."""
    outputs, inputs = update.sides
    needed: Shape = (outputs, inputs)
    if is_inputs_first:
        needed = (inputs, outputs)
    if len(shape) < 2 or (shape[0], prod(shape[1:])) != needed:
        if len(update.down.shape) > 2:  # show a convolution with its kernel
            needed = (outputs, *update.down.shape[1:])
        raise ShapeError(f"needs {shape_text(needed)}, and the base has {shape_text(shape)}")
    if update.magnitude and update.magnitude.elements != outputs:
        magnitudes = plural(update.magnitude.elements, "magnitude")
        raise ShapeError(f"has {magnitudes} for {plural(outputs, 'output')}")


def updated(weight: Tensor, update: Update, is_inputs_first: bool) -> Tensor:
    """Return a weight plus an update. DoRA then gives each output's weights a new length."""
    _expect_fit(update, weight.shape, is_inputs_first)
    if is_inputs_first:
        product = derive.product(derive.transposed(update.down), derive.transposed(update.up))
        output_axis = 1
    else:
        product = derive.product(update.up, update.down)
        output_axis = 0
    delta = derive.reshaped(scaled(product, update), *weight.shape)
    total = derive.combined(weight, Operation.ADD, delta)
    if update.magnitude is None:
        return total

    magnitude = derive.reshaped(update.magnitude, update.magnitude.elements)
    factors = derive.combined(magnitude, Operation.DIVIDE, derive.norms(total, output_axis))
    return derive.along(total, Operation.MULTIPLY, factors, output_axis)


def with_updated_band(weight: Tensor, update: Update, place: Place) -> Tensor:
    """Return a weight that holds several layers, with an update added to the rows of one."""
    if len(weight.shape) != 2 or weight.shape[0] % place.bands:
        raise ShapeError(f"is not a part of the base's {place.name}, of {shape_text(weight.shape)}")
    rows = weight.shape[0] // place.bands
    start = place.band * rows
    band = updated(derive.narrowed(weight, 0, start, rows), update, is_inputs_first=False)
    return with_bands(weight, {start: band})


def scaled(tensor: Tensor, update: Update) -> Tensor:
    """Return a tensor times an update's scale, where that is known."""
    if update.scale is None:
        return tensor
    return derive.combined(tensor, Operation.MULTIPLY, update.scale)
