"""ONNX stacks a recurrent layer's directions, joins its biases and orders its gates anew."""

from math import prod

from ckptscope.core.shapes import Rearrangement, Window
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Parameter, Recovered, Tensor
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, Use

# For each of torch's gates in turn, its place in ONNX: iofc to ifgo, and zrh to rzn.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_HELD_AT_INPUT = {1: ("weight_ih",), 2: ("weight_hh",), 3: ("bias_ih", "bias_hh")}


def recurrent_weight(
    tensor: Tensor, use: Use, prefix: str, layer: int, evidence: str
) -> Recovered | None:
    held = _HELD_AT_INPUT.get(use.input)
    if held is None or len(tensor.shape) != (2 if use.input == 3 else 3):
        return None
    stacked_name = f"{prefix}{'bias' if use.input == 3 else held[0]}_l{layer}"
    if suffix := QUANTIZED_SUFFIX.search(
        tensor.name
    ):  # the quantizer's layout stays with its scales
        return Recovered(stacked_name + suffix[0], evidence, (Parameter(stacked_name + suffix[0]),))

    gates = _GATE_ORDER[use.node.op.removeprefix("DynamicQuantize")]
    directions, rows, *columns = tensor.shape
    if directions not in (1, 2) or rows % (len(held) * len(gates)):
        return None
    shape = (rows // len(held), *columns)
    gate_size = prod(shape) // len(gates)
    parameters: list[Parameter] = []
    for direction in ("", "_reverse")[:directions]:
        for name in held:
            start = len(parameters) * prod(shape)
            windows = tuple(Window((gate_size,), (1,), start + gate * gate_size) for gate in gates)
            step = Step(StepKind.UNSTACK_GATES, rearrangement=Rearrangement(shape, windows))
            parameters.append(Parameter(f"{prefix}{name}_l{layer}{direction}", step))
    return Recovered(stacked_name, evidence, tuple(parameters))
