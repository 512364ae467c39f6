"""Finds the Reshapes that freeze a dynamic axis, by inferring a graph's shapes at several sizes.

This runs in a worker, since onnx's native code follows a graph's arithmetic on shapes without any
bound. It imports nothing of ckptscope's.
"""

from base64 import b64decode
from collections.abc import Iterator, Mapping
from fractions import Fraction
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array
from onnx.reference import ReferenceEvaluator

# Each size is tried with its double. Convolutions leave nothing of the first, and the second may be
# more than a table of positions has room for.
_TRIAL_SIZES = (2, 224)
_HUGE_SIZE = 1 << 20  # beyond any length that a graph cuts its input down to
_STANDARD_DOMAINS = ("", "ai.onnx")
# The operators with which exporters compute sizes, on values of a few elements.
_ARITHMETIC_NAMES = """
    Add Cast Concat Constant ConstantOfShape Div Equal Gather Identity Mod Mul Reshape Shape Slice
    Squeeze Sub Unsqueeze Where
"""
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
_MOST_COMPUTED = 64  # elements
_OBJECTIONS = (
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)

Shapes = Mapping[str, list[int]]  # of the values whose every size is known


class Axis(NamedTuple):
    """A dynamic axis of an input. All the axes that have one label are taken as the first."""

    input: str
    position: int
    label: str


Sizes = dict[Axis, int]


class Tasks:
    """What the worker can be asked."""

    def frozen_axes(self, skeleton: str) -> list[dict[str, Any]]:
        """Return the fields of each `FrozenAxis` of a model, which is given in base64."""
        graph = _Graph(onnx.ModelProto.FromString(b64decode(skeleton)))
        found: dict[Axis, dict[str, Any]] = {}
        for search in (_with_fixed_count, _folded_into_another):
            for axis, reshape, target, size in search(graph):
                fields = axis._asdict() | {"target": target, "only_size": size}
                found.setdefault(axis, fields | {"node": reshape.name, "output": reshape.output[0]})
        return list(found.values())


class _Graph:
    """A model's main graph, whose shapes can be inferred for any sizes of its inputs.

    Attributes:
        axes: Those of its inputs that are dynamic.
        reshapes: The Reshape nodes that an output depends on.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        graph = model.graph
        self._constants = _integer_constants(model)
        self._dimensions = _dynamic_dimensions(graph)
        self._inferred: dict[tuple[int, ...], Shapes] = {}
        self.axes = list(self._dimensions)
        self.reshapes = [node for node in _needed_nodes(graph) if _is_reshape(node)]
        _forget_declared_shapes(graph)

    def all_at(self, size: int) -> Sizes:
        """Return one size for every dynamic axis."""
        return dict.fromkeys(self.axes, size)

    def constant_target(self, reshape: onnx.NodeProto) -> list[int] | None:
        """Return a Reshape's target, if it is a constant."""
        return self._constants.get(reshape.input[1])

    def shapes(self, sizes: Sizes) -> Shapes:
        """Return the shapes that follow from these sizes."""
        key = tuple(sizes[axis] for axis in self.axes)
        if key not in self._inferred:
            inferred = onnx.shape_inference.infer_shapes(self._sized(sizes), data_prop=True)
            self._inferred[key] = _Completion(inferred).run()
        return self._inferred[key]

    def excess(self, reshape: onnx.NodeProto, sizes: Sizes) -> Fraction | None:
        """Return the ratio of a Reshape's input elements to its target's. Only 1 is valid."""
        shapes = self.shapes(sizes)
        given, target = shapes.get(reshape.input[0]), shapes.get(reshape.output[0])
        if given is None or target is None or 0 in target:
            return None
        return Fraction(prod(given), prod(target))

    def has_conflict(self, sizes: Sizes, targets: Mapping[str, list[int]]) -> bool:
        """Return whether some node's shapes conflict, with other targets for the Reshapes named."""
        model = self._sized(sizes)
        for node in filter(_is_reshape, model.graph.node):
            if target := targets.get(node.output[0]):
                name = node.input[1] = f"{node.output[0]} (another target)"
                tensor = onnx.helper.make_tensor(
                    name, onnx.TensorProto.INT64, [len(target)], target
                )
                model.graph.initializer.append(tensor)
        try:
            onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        except onnx.shape_inference.InferenceError:
            return True
        return False

    def _sized(self, sizes: Sizes) -> onnx.ModelProto:
        """Return a copy of the model whose inputs have these sizes."""
        for axis, dimensions in self._dimensions.items():
            for dimension in dimensions:
                dimension.dim_value = sizes[axis]
        copy = onnx.ModelProto()
        copy.CopyFrom(self._model)
        return copy


class _Culprit(NamedTuple):
    axis: Axis
    reshape: onnx.NodeProto
    target: list[int | None]  # None for a size that is computed
    only_size: int | None


def _with_fixed_count(graph: _Graph) -> Iterator[_Culprit]:
    """Find each Reshape whose input grows with an axis, while its target doesn't."""
    for size in _TRIAL_SIZES:
        # All axes grow together here, so inputs whose sizes must agree still do.
        small, large = graph.all_at(size), graph.all_at(2 * size)
        for reshape in graph.reshapes:
            before, after = graph.excess(reshape, small), graph.excess(reshape, large)
            if not (before and after and after > before):
                continue
            for axis in graph.axes:
                if _outgrows_target(graph, reshape, axis, small):
                    target = _target(graph, reshape, small, large)
                    yield _Culprit(axis, reshape, target, _only_size(graph, reshape, axis, small))


def _outgrows_target(graph: _Graph, reshape: onnx.NodeProto, axis: Axis, sizes: Sizes) -> bool:
    """Return whether a longer axis gives a Reshape more elements, and the same target."""
    doubled = sizes | {axis: 2 * sizes[axis]}
    before, after = graph.excess(reshape, sizes), graph.excess(reshape, doubled)
    if not (before and after and after > before):
        return False
    output = reshape.output[0]
    if graph.shapes(sizes)[output] != graph.shapes(doubled)[output]:
        return False
    # An axis that is first cut to some length may have any size from there on.
    huge, larger = sizes | {axis: _HUGE_SIZE}, sizes | {axis: 2 * _HUGE_SIZE}
    at_huge = graph.excess(reshape, huge)
    return at_huge is None or at_huge != graph.excess(reshape, larger)


def _target(graph: _Graph, reshape: onnx.NodeProto, small: Sizes, large: Sizes) -> list[int | None]:
    if constant := graph.constant_target(reshape):
        return list(constant)
    output = reshape.output[0]
    pairs = zip(graph.shapes(small)[output], graph.shapes(large)[output], strict=True)
    return [one if one == other else None for one, other in pairs]


def _only_size(graph: _Graph, reshape: onnx.NodeProto, axis: Axis, sizes: Sizes) -> int | None:
    """Return the one size of an axis that a Reshape takes, whatever the other axes are."""
    excess = graph.excess(reshape, sizes)
    assert excess
    size = int(sizes[axis] / excess)
    if size < 1:
        return None
    other_sizes = graph.all_at(2 * sizes[axis])
    fits = [graph.excess(reshape, own | {axis: size}) == 1 for own in (sizes, other_sizes)]
    neighbours = [graph.excess(reshape, sizes | {axis: own}) for own in (size - 1, size + 1) if own]
    if all(fits) and 1 not in neighbours:
        return size
    return None


def _folded_into_another(graph: _Graph) -> Iterator[_Culprit]:
    """Find a batch that a target such as 1 × -1 folds into another axis, breaking a later node.

    The proof is that a larger batch gives a conflict, which ends once the target has that batch.
    """
    batches = [axis for axis in graph.axes if axis.position == 0]
    for size in _TRIAL_SIZES:
        sizes = graph.all_at(size)
        for axis in batches:
            folds = _folds(graph, axis, sizes)
            if not folds:
                continue
            first, target = folds[0]
            traced = target[0]
            larger = sizes | {axis: 2 * traced}
            corrected = {node.output[0]: [2 * traced, *own[1:]] for node, own in folds}
            is_sound_as_traced = not graph.has_conflict(sizes | {axis: traced}, {})
            is_cause = graph.has_conflict(larger, {}) and not graph.has_conflict(larger, corrected)
            if is_sound_as_traced and is_cause:
                yield _Culprit(axis, first, list(target), None)


def _folds(graph: _Graph, batch: Axis, sizes: Sizes) -> list[tuple[onnx.NodeProto, list[int]]]:
    """Return the first Reshape that folds a batch, and later ones like it, with their targets."""
    folds: list[tuple[onnx.NodeProto, list[int]]] = []
    for reshape in graph.reshapes:
        target = graph.constant_target(reshape)
        if not (target and target[0] > 0 and -1 in target):
            continue
        if folds:
            if target[0] == folds[0][1][0]:  # past the first, the batch no longer shows
                folds.append((reshape, target))
        elif _leads_with(graph, reshape.input[0], batch, sizes):
            folds.append((reshape, target))
    return folds


def _leads_with(graph: _Graph, value: str, axis: Axis, sizes: Sizes) -> bool:
    """Return whether a value's first axis has the size of an input's axis."""
    trials = (sizes, sizes | {axis: 2 * sizes[axis]})
    return all(graph.shapes(own).get(value, [])[:1] == [own[axis]] for own in trials)


def _is_reshape(node: onnx.NodeProto) -> bool:
    is_standard = node.op_type == "Reshape" and node.domain in _STANDARD_DOMAINS
    return is_standard and len(node.input) == 2  # the oldest opsets have an attribute instead


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that an output depends on, in order. A runtime may drop the others."""
    needed = {output.name for output in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _dynamic_dimensions(graph: onnx.GraphProto) -> dict[Axis, list[Any]]:
    """Return each dynamic axis, with the places where the inputs declare it."""
    stored = {tensor.name for tensor in graph.initializer}
    first_with_label: dict[str, Axis] = {}
    dimensions: dict[Axis, list[Any]] = {}
    for port in graph.input:
        for position, dimension in enumerate(port.type.tensor_type.shape.dim):
            is_fixed = dimension.HasField("dim_value") and dimension.dim_value >= 0
            if is_fixed or port.name in stored:
                continue
            axis = Axis(str(port.name), position, str(dimension.dim_param))
            if axis.label:
                axis = first_with_label.setdefault(axis.label, axis)
            dimensions.setdefault(axis, []).append(dimension)
    return dimensions


def _integer_constants(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Return the lists of int64 that initializers and Constant nodes hold, by name."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = {}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            attribute = node.attribute[0]
            tensors[node.output[0]] = attribute.t
            if attribute.ints:
                constants[node.output[0]] = list(attribute.ints)
    for name, tensor in tensors.items():
        is_list = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) == 1
        if is_list and tensor.data_location != onnx.TensorProto.EXTERNAL:
            constants[name] = to_array(tensor).tolist()
    return constants


def _forget_declared_shapes(graph: onnx.GraphProto) -> None:
    """Remove the shapes that an exporter noted, which may hold only for the input it traced."""
    graph.ClearField("value_info")
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_declared_shapes(attribute.g)


def _known_shape(stated: onnx.TypeProto) -> list[int] | None:
    dimensions = stated.tensor_type.shape.dim
    are_known = all(own.HasField("dim_value") and own.dim_value >= 0 for own in dimensions)
    if stated.tensor_type.HasField("shape") and are_known:
        return [own.dim_value for own in dimensions]
    return None


class _Completion:
    """Finds the shapes that onnx's inference left open, as it does after a division of sizes."""

    def __init__(self, inferred: onnx.ModelProto) -> None:
        graph = inferred.graph
        self._nodes = [node for node in graph.node if node.domain in _STANDARD_DOMAINS]
        self._makers = {name: node for node in self._nodes for name in node.output}
        opsets = (own for own in inferred.opset_import if own.domain in _STANDARD_DOMAINS)
        self._opset = max((own.version for own in opsets), default=1)
        declared = (*graph.input, *graph.value_info, *graph.output)
        self._types = {value.name: value.type for value in declared}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        for name, tensor in self._stored.items():
            self._types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        known = ((name, _known_shape(stated)) for name, stated in self._types.items())
        self._shapes = {name: shape for name, shape in known if shape is not None}
        self._arrays: dict[str, Any] = {}

    def run(self) -> Shapes:
        """Return all the shapes that are known, once each open node has been inferred again."""
        for node in self._nodes:
            inputs = list(filter(None, node.input))
            is_open = any(name not in self._shapes for name in filter(None, node.output))
            if is_open and all(name in self._shapes for name in inputs):
                self._infer(node, inputs)
        return self._shapes

    def _infer(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        if any(attribute.HasField("g") for attribute in node.attribute):
            return
        arrays = {name: self._array(name) for name in inputs}
        data = {name: from_array(array) for name, array in arrays.items() if array is not None}
        types = {name: self._types[name] for name in inputs}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except _OBJECTIONS:  # at these sizes, the node has no outputs
            return
        for name, stated in outputs.items():
            if (shape := _known_shape(stated)) is not None:
                self._types[name], self._shapes[name] = stated, shape

    def _array(self, name: str) -> Any:
        """Return a small value that follows from constants and shapes alone, or else None."""
        if name not in self._arrays:
            is_small = name in self._shapes and prod(self._shapes[name]) <= _MOST_COMPUTED
            self._arrays[name] = self._compute(name) if is_small else None
        return self._arrays[name]

    def _compute(self, name: str) -> Any:
        if name in self._stored:
            return _inline_array(self._stored[name])
        node = self._makers.get(name)
        if node is None or node.op_type not in _ARITHMETIC:
            return None
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return _inline_array(node.attribute[0].t)
        arguments = {}
        for given in filter(None, node.input):
            if node.op_type == "Shape" and given in self._shapes:
                arguments[given] = np.broadcast_to(0, self._shapes[given])  # which takes no memory
            elif (array := self._array(given)) is not None:
                arguments[given] = array
            else:
                return None
        # Given a bare node, the evaluator would take the newest opset.
        graph = onnx.GraphProto(node=[node], output=[onnx.ValueInfoProto(name=name)])
        try:
            (output,) = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, arguments)
        except (*_OBJECTIONS, ArithmeticError, IndexError, TypeError):
            return None
        return np.asarray(output)


def _inline_array(tensor: onnx.TensorProto) -> Any:
    """Return a tensor's values, or None if they lie in a file."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return None
    return to_array(tensor)
