"""Names an anonymous weight by the nodes around it, where the exporter left no record of it.

Only a layer's own bias proves a name. The legacy exporter's scopes list the modules that were
called, so they lack a ModuleDict and any module that was entered by a method other than `forward`.
Nor do they say what a module calls its parameter. A name that rests on them carries a doubt.
"""

import re
from collections import Counter
from typing import NamedTuple

from ckptscope.core.formatting import some_of
from ckptscope.formats.onnx import scopes
from ckptscope.formats.onnx.graph import Node
from ckptscope.formats.onnx.parameters import MATMULS, PARAMETERS
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, Uses

SCOPE_ALONE = "only the node's name shows the module, and that can leave out a parent"
OWN_CLASS = "the module is none of torch's layers, and may name its parameters otherwise"
_LOOSE_BIAS = "only a bias shows the module, and that bias may be another layer's"
_PAIRED_BIASES = ("bias", "in_proj_bias")  # torch's layers name their weights to match these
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
    name: str
    is_in_layer: bool  # it is applied as torch's layers apply their own

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


class Neighbours:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        nodes = uses.graph.nodes
        one_of_each_scope = {node.name.rpartition("/")[0]: node for node in nodes}.values()
        self._parents = scopes.parents_among(scopes.module_of(n) or "" for n in one_of_each_scope)
        self._products = Counter(scopes.module_of(node) for node in nodes if node.op in MATMULS)
        self._paths = scopes.WholePaths(
            (module, name.rpartition(".")[0])
            for node in nodes
            if node.op in PARAMETERS and not node.facts
            for name in node.inputs
            if name in uses.stored
            and QUANTIZED_SUFFIX.sub("", name).endswith(("weight", "bias"))
            and (module := scopes.module_of(node))
        )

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
        if node.facts.get("scopes"):  # the dynamo exporter's are whole
            return Clue(module, evidence, OWN_CLASS)
        doubt = SCOPE_ALONE
        if parents := self._paths.hidden_parents_near(module):
            doubt = f"the module may belong in {some_of(parents)}, as others called beside it do"
        return Clue(self._paths.of(module), evidence, doubt)

    def name_of(self, node: Node, parameter: str) -> Clue | None:
        """Return the name of a node's weight or bias, going by its bias or else its scope."""
        module = scopes.module_of(node)
        bias = self._bias_of(node) if parameter == "weight" else None
        if bias and self._may_own(module, bias):
            name = bias.name.removesuffix("bias") + "weight"
            doubt = "" if self._proves(module, bias) else _LOOSE_BIAS
            return Clue(name, f"its bias is {bias.name}", doubt)
        # A product among a module's children, or among other products, is no Linear layer.
        is_layer = module not in self._parents and self._products[module] == 1
        if node.op in MATMULS and not is_layer:
            return None
        found = self.module_of(node)
        return found.child(parameter) if found else None

    def _may_own(self, module: str | None, bias: _Bias) -> bool:
        """Return whether a bias can be that of the module in a node's scope."""
        if module is not None and scopes.is_abridgement(module, bias.module):
            return True
        if self._is_shared(bias):
            return False
        # Of two modules that their scopes don't tell apart, the second is recorded as `name_1`.
        return module is None or scopes.is_abridgement(scopes.first_call(module), bias.module)

    def _proves(self, module: str | None, bias: _Bias) -> bool:
        if not bias.is_in_layer or bias.name.rpartition(".")[2] not in _PAIRED_BIASES:
            return False
        # An optimizer merges equal biases, and keeps the name of any one of them.
        return module == bias.module or not self._is_shared(bias)

    def _is_shared(self, bias: _Bias) -> bool:
        takers = self._uses.consumers.get(bias.name, ())
        return sum(node.op != "Identity" for node, _ in takers) > 1

    def _bias_of(self, node: Node) -> _Bias | None:
        uses = self._uses
        if node.op in ("MatMulInteger", "ConvInteger"):
            # The product is scaled first, or else the bias is quantized to meet it.
            additions = uses.followers(node, "Cast", "Mul", "Add") or uses.followers(node, "Add")
            candidates = [
                _Bias(uses.before_reshape(name).removesuffix("_quantized"), is_in_layer)
                for addition in additions
                for name, is_in_layer in _addends(addition, node)
            ]
        elif node.op in MATMULS:
            additions = uses.followers(node, "Add")
            candidates = [addend for addition in additions for addend in _addends(addition, node)]
        else:
            candidates = [_Bias(name, is_in_layer=True) for name in node.inputs[2:3]]
        named = (bias for bias in candidates if not uses.is_anonymous(bias.name))
        return next((bias for bias in named if bias.name.endswith("bias")), None)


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
