"""Names an anonymous weight by the nodes around it, where the exporter left no record of it.

Only a layer's own bias proves a name. The legacy exporter's scopes list the modules that were
called, so they lack a ModuleDict and any module that was entered by a method other than `forward`.
Nor do they say what a module calls its parameter. A name that rests on them carries a doubt.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.core.formatting import some_of
from ckptscope.formats.onnx import scopes
from ckptscope.formats.onnx.graph import Node
from ckptscope.formats.onnx.operators import MATMULS, TORCH_PARAMETERS
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, Uses

SCOPE_ALONE = "only the node's name shows the module, and that can leave out a parent"
OWN_CLASS = "the module is not one of torch's layers, and may name its parameters differently"
_LOOSE_BIAS = "only a bias shows the module, and that bias may be another layer's"
_PAIRED_BIASES = ("bias", "in_proj_bias")  # torch's layers name their weights to match these
_BIAS_INPUT = 2  # of a Gemm or a convolution
_DYNAMO_LINEAR = re.compile(r"node_linear(_\d+)?")


class Clue(NamedTuple):
    """A name for a tensor or a module, and what speaks for it."""

    name: str
    evidence: str
    doubt: str = ""  # why it may be wrong; empty where the graph proves it

    def child(self, name: str) -> "Clue":
        """Return the clue for something that this module holds."""
        return self._replace(name=scopes.within(self.name, name))


class _Bias(NamedTuple):
    """A value that is added to a layer's product."""

    name: str
    is_in_layer: bool  # it is applied as torch's layers apply their own

    @property
    def module(self) -> str:
        return scopes.parent_of(self.name)


class Neighbours:
    """Infers the modules and parameters of one graph's nodes from their scopes and biases."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        nodes = uses.graph.nodes
        one_of_each_scope = {node.name.rpartition("/")[0]: node for node in nodes}
        modules = map(scopes.module_of, one_of_each_scope.values())
        self._parents = scopes.parents_among(filter(None, modules))
        products = (node for node in nodes if node.op in MATMULS)
        self._product_counts = Counter(map(scopes.module_of, products))
        self._paths = scopes.FullPaths(_scopes_of_named_parameters(uses))

    def module_of(self, node: Node, classes: str = "") -> Clue | None:
        """Return the module that a node's scope names.

        It is proved only where the exporter noted its class, and that matches `classes`.
        """
        module = scopes.module_of(node)
        if module is None:
            return None
        evidence = f"the scope of {node.name}"
        if scopes.is_library_layer(node) and re.fullmatch(classes, scopes.class_of(node)):
            return Clue(module, evidence)
        if node.scopes:  # the dynamo exporter's leave nothing out
            return Clue(module, evidence, OWN_CLASS)
        doubt = SCOPE_ALONE
        if parents := self._paths.hidden_parents_near(module):
            doubt = f"the module may belong in {some_of(parents)}, as others called beside it do"
        return Clue(self._paths.of(module), evidence, doubt)

    def name_of(self, node: Node, parameter: str) -> Clue | None:
        """Return the name of a node's weight or bias, going by its bias or else its scope."""
        module = scopes.module_of(node)
        if parameter == "weight":
            bias = self._bias_of(node)
            if bias and self._may_own(module, bias):
                return self._weight_beside(bias, module)
        # A product among a module's children, or among other products, is not a Linear layer.
        is_layer = module not in self._parents and self._product_counts[module] == 1
        if node.op in MATMULS and not is_layer:
            return None
        found = self.module_of(node)
        if found is None:
            return None
        return found.child(parameter)

    def _weight_beside(self, bias: _Bias, module: str | None) -> Clue:
        name = bias.name.removesuffix("bias") + "weight"
        evidence = f"its bias is {bias.name}"
        if self._proves(module, bias):
            return Clue(name, evidence)
        return Clue(name, evidence, _LOOSE_BIAS)

    def _may_own(self, module: str | None, bias: _Bias) -> bool:
        """Return whether a bias can be that of the module in a node's scope."""
        if module is not None and scopes.is_abridgement(module, bias.module):
            return True
        if self._is_shared(bias):
            return False
        # Of two modules that their scopes don't tell apart, the second is recorded as `name_1`.
        return module is None or scopes.is_abridgement(scopes.first_call(module), bias.module)

    def _proves(self, module: str | None, bias: _Bias) -> bool:
        """Return whether a bias is surely that of the module in a node's scope."""
        if not bias.is_in_layer or scopes.leaf_of(bias.name) not in _PAIRED_BIASES:
            return False
        # An optimizer merges equal biases, and keeps the name of any one of them.
        return module == bias.module or not self._is_shared(bias)

    def _is_shared(self, bias: _Bias) -> bool:
        """Return whether several nodes compute with a bias."""
        consumers = self._uses.consumers.get(bias.name, ())
        computing = [node for node, _ in consumers if node.op != "Identity"]
        return len(computing) > 1

    def _bias_of(self, node: Node) -> _Bias | None:
        """Return the first value that is added to a node's product, and is named as a bias."""
        for bias in self._added_to(node):
            if bias.name.endswith("bias") and not self._uses.is_anonymous(bias.name):
                return bias
        return None

    def _added_to(self, node: Node) -> Iterator[_Bias]:
        uses = self._uses
        if node.op in ("MatMulInteger", "ConvInteger"):
            # The product is scaled first, or else the bias is quantized to meet it.
            additions = uses.followers(node, "Cast", "Mul", "Add") or uses.followers(node, "Add")
            for addition in additions:
                for addend in _addends(addition, node):
                    name = uses.before_reshape(addend.name).removesuffix("_quantized")
                    yield _Bias(name, addend.is_in_layer)
        elif node.op in MATMULS:
            for addition in uses.followers(node, "Add"):
                yield from _addends(addition, node)
        elif own_bias := node.input_at(_BIAS_INPUT):
            yield _Bias(own_bias, is_in_layer=True)


def _scopes_of_named_parameters(uses: Uses) -> Iterator[tuple[str, str]]:
    """Yield the legacy exporter's scope and the true module, for each parameter that has a name."""
    for node in uses.graph.nodes:
        if node.op not in TORCH_PARAMETERS or node.scopes or node.classes:
            continue
        for name in node.inputs:
            if name not in uses.stored or not _is_weight_or_bias(name):
                continue
            if scope := scopes.module_of(node):
                yield scope, scopes.parent_of(name)


def _is_weight_or_bias(name: str) -> bool:
    return QUANTIZED_SUFFIX.sub("", name).endswith(("weight", "bias"))


def _addends(addition: Node, product: Node) -> list[_Bias]:
    """Return what an Add takes, each as if it were the product's bias.

    The legacy exporter puts a Linear layer's bias first. A bias that comes second was added by the
    model's own code, as in `self.decoder(x) + self.bias`.
    """
    is_layers_own = product.op not in MATMULS or bool(_DYNAMO_LINEAR.fullmatch(addition.name))
    return [
        _Bias(name, is_in_layer=is_layers_own or position == 0)
        for position, name in enumerate(addition.inputs[:2])
    ]
