"""The rule for a model whose class is not known: that no one layer is unlike all the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ckptscope.checks.companions import config_present
from ckptscope.checks.loading.llama_cpp import has_refused_tensors
from ckptscope.checks.loading.model_classes import is_checked_against_class
from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.core.shapes import Shape
from ckptscope.model.names import layer_of
from ckptscope.model.roles import is_recomputed
from ckptscope.model.weights import Weight

_LEAST_ALIKE = 3  # layers, for the odd one to stand out
_LEAST_TENSORS = 3  # of a layer; a list of smaller things has gaps for its activations

Shapes = Mapping[str, Shape]  # a layer's, by the rest of each tensor's name


@rule(
    "layers-alike",
    code="missing-weights",
    other_codes=("config-mismatch",),
    needs=config_present,
    when=lambda subject: not (is_checked_against_class(subject) or has_refused_tensors(subject)),
)
def layers_alike(subject: Subject) -> Iterator[Result]:
    """If all layers but an inner one match, that one must have no missing or transposed tensors."""
    for stack, layers in _stacks(subject.model.weights).items():
        yield from _odd_layer(stack, layers)
    yield Passed()


def _stacks(weights: Iterable[Weight]) -> dict[str, dict[int, dict[str, Shape]]]:
    """Return the layers of each numbered list, by their numbers."""
    stacks: dict[str, dict[int, dict[str, Shape]]] = defaultdict(lambda: defaultdict(dict))
    for weight in weights:
        layer = layer_of(weight.name)
        if layer and not is_recomputed(weight.tensor):
            stacks[layer.stack][layer.number][layer.part] = weight.shape
    return stacks


def _odd_layer(stack: str, layers: Mapping[int, Shapes]) -> Iterator[Failed]:
    """Yield what is wrong with the one layer that differs. A first or a last may, by design."""
    first, last = min(layers), max(layers)
    usual = layers[first]
    alike = {number for number, layer in layers.items() if layer == usual}
    is_one_odd = len(alike) == last - first and last in alike
    if not (is_one_odd and len(alike) >= _LEAST_ALIKE and len(usual) >= _LEAST_TENSORS):
        return
    (number,) = set(range(first, last)) - alike
    odd, path = layers.get(number, {}), f"{stack}{number}"
    if odd.keys() - usual.keys():  # then it is another kind of layer
        return

    lost = [f"{path}.{part}" for part in usual if part not in odd]
    turned = [f"{path}.{part}" for part, shape in odd.items() if shape != usual[part]]
    if not odd:
        yield Failed(f"{clip(path)} is missing, though the layers around it are there", lost)
    elif lost and not turned:
        yield Failed(f"{clip(path)} lacks what every other layer has: {some_of(lost)}", lost)
    elif not lost and all(shape in (usual[part], usual[part][::-1]) for part, shape in odd.items()):
        message = f"{some_of(turned)}: transposed, unlike in every other layer"
        yield Failed(message, turned, code="config-mismatch")
