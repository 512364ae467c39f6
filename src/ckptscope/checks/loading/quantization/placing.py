"""Finds the layer that each of a quantized model's weights is for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptscope.architectures.architecture import Architecture, Arrival, Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.opinions import TableJudge
from ckptscope.checks.loading.quantization.quantizer import Layer
from ckptscope.checks.loading.sentence_transformers import is_sentence_transformer
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.shapes import Shape
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.weights import Weight

KEY = "quantization_config"


class Placed(NamedTuple):
    """A stored weight with its layer.

    Attributes:
        weight: Quantized or not.
        layer: The one that it fills, alone or with others.
        shape: The one that the class implies for it, with a matrix's outputs first.
    """

    weight: Weight
    layer: Layer
    shape: Shape


class Placing(NamedTuple):
    """Where a file's weights go in a model.

    Attributes:
        architecture: The model, before any layer is replaced.
        arrived: What each of its tensors is given.
        unplaced: The name that the loader looked for, for each weight that has no place.
    """

    architecture: Architecture
    arrived: Mapping[str, Arrival]
    unplaced: Mapping[str, str]


def loaders_statement(config: Mapping[str, Any]) -> Any:
    """Return the `quantization_config` that a loader follows, which may be any JSON, or None."""
    return config.get(KEY) or table_in(config, "text_config").get(KEY, config.get(KEY))


@shared
def placing_of(subject: Subject) -> Placing | None:
    """Return where a model's weights go, or None if the tables don't cover it."""
    try:
        judge = TableJudge(subject.model.config, is_sentence_transformer(subject))
        names = dict.fromkeys(weight.name for weight in subject.model.weights)
        return Placing(judge.architecture, *judge.architecture.arrivals(names))
    except (NotKnownError, RefusedError):
        return None


def placed_matrices(placing: Placing, weights: Mapping[str, Weight]) -> Iterator[Placed]:
    """Yield each stored weight that fills one of the model's matrices."""
    for name, arrival in placing.arrived.items():
        tensor = placing.architecture.tensors.get(name)
        if tensor is None or tensor.shape is None or len(tensor.shape) < 2:
            continue
        layer = Layer(name, tensor.layer, tensor.shape, arrival.is_converted)
        shape = tensor.shape
        if layer.kind == "Conv1D":
            shape = shape[::-1]
        elif layer.is_stack_of_experts and len(arrival.stored) > 1:
            experts, rows, columns = shape
            shape = (experts * rows // len(arrival.stored), columns)
        yield from (Placed(weights[stored], layer, shape) for stored in arrival.stored)


def unstored_copies(placing: Placing) -> Iterator[Layer]:
    """Yield the matrices that the file lacks, since they are tied to one that it has."""
    for name in placing.architecture.tied:
        tensor = placing.architecture.tensors[name]
        if name not in placing.arrived and tensor.shape and len(tensor.shape) == 2:
            yield Layer(name, tensor.layer, tensor.shape, is_converted=False)


def in_float_layout(subject: Subject, stored: Shapes) -> Shapes:
    """Return a model's shapes with the names and axes that it would have as floats.

    Most quantizers store a `Conv1D` transposed, and some a stack of experts. Others split such a
    stack in ways of their own, so its shape is then given as unknown.
    """
    quantized = {weight.name for weight in subject.model.weights if weight.quantized}
    placing = placing_of(subject) if quantized else None
    if placing is None:
        return stored

    shapes = dict(stored)
    owners = {target.rpartition(".experts.")[0] for target in placing.unplaced.values()}
    for name, tensor in placing.architecture.tensors.items():
        is_stack = len(tensor.shape or ()) > 1 and ".experts." in name
        arrival = placing.arrived.get(name)
        if arrival is None:
            if is_stack and name.rpartition(".experts.")[0] in owners:
                shapes[name] = None
            continue
        source = arrival.stored[0]
        found = stored[source]
        if source not in quantized or found is None:
            continue
        if tensor.layer == "Conv1D" and found != tensor.shape:
            shapes[source] = found[::-1]
        elif is_stack and len(found) == 3 and tensor.shape == (found[0], found[2], found[1]):
            shapes[source] = tensor.shape

    relaid = {name.rpartition(".experts.")[0] for name in shapes.keys() - stored.keys()}
    for name, target in placing.unplaced.items():
        if ".experts." in target and target.rpartition(".experts.")[0] in relaid:
            del shapes[name]
    return shapes
