"""Draws small models of one architecture, and records what llama.cpp makes of each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from random import Random
from typing import Any, NamedTuple

from ckptscope.architectures.errors import RefusedError
from ckptscope.architectures.llama_cpp.evaluation import Evaluator
from ckptscope.architectures.llama_cpp.header import ARCHITECTURE, Header, Stored
from ckptscope.architectures.llama_cpp.tables import LAYER, Entry, Key
from ckptscope.architectures.llama_cpp.vocabulary import MODEL, TOKENS, token_count
from llama_cpp_tables.program import Program, Trace
from llama_cpp_tables.seeds import DEFINITIONS, SEEDS
from llama_cpp_tables.writing import write_gguf

SOME_LAYERS = "some"
ONE_LAYER = "one"
SCALES = (".scale", ".input_scale")
_LAYER_NUMBER = re.compile(r"(?<=blk\.)\d+")
_TYPE_NAMES = {bool: "bool", int: "uint32", float: "float32", str: "string"}
_MOST_ELEMENTS = 1 << 26


class Change(NamedTuple):
    """One departure from the usual model.

    Attributes:
        subject: A key, or an optional tensor.
        value: For a key, a formula that draws its value. For a tensor, one that says whether the
            layer `i` has it; or else `SOME_LAYERS`, or `ONE_LAYER` for just one odd layer.
        is_tensor: Which of the two it is.
    """

    subject: str
    value: str
    is_tensor: bool = False


class Recipe(NamedTuple):
    """How to draw a model.

    Attributes:
        traits: Names from the seeds, with spaces between them.
        has_optional: Whether it has the optional tensors that no change mentions, scales aside.
        changes: Of two with one subject, the later counts.
    """

    traits: str
    has_optional: bool
    changes: tuple[Change, ...] = ()

    def changed(self, *changes: Change) -> "Recipe":
        """Return a copy with further changes."""
        return self._replace(changes=(*self.changes, *changes))


@dataclass(eq=False)
class Sample:
    """A model that has just the tensors that llama.cpp asked for, and whether it then ran."""

    header: Header
    trace: Trace
    error: str
    recipe: Recipe | None = None

    @property
    def loads(self) -> bool:
        """Whether it loaded and ran."""
        return not self.error


@cache
def template_of(name: str) -> str:
    """Return a tensor's name without its layer's number."""
    return _LAYER_NUMBER.sub(LAYER, name)


@cache
def layer_of(name: str) -> int:
    """Return the number of a tensor's layer, or 0 if it is in none."""
    number = _LAYER_NUMBER.search(name)
    return int(number[0]) if number else 0


def switch_of(name: str) -> str:
    """Return the subject of the changes that govern a tensor. All scales share one."""
    return "scales" if name.endswith(SCALES) else template_of(name)


def _has_optional(layers: Mapping[str, list[int]], by_default: bool, name: str) -> bool:
    switch = switch_of(name)
    if switch in layers:
        return layer_of(name) in layers[switch]
    return by_default and switch != "scales"


def type_name(value: Any) -> str:
    """Return the type in which llama.cpp's converter stores a value."""
    if isinstance(value, list):
        return type_name(value[0] if value else 0).removeprefix("u") + "[]"
    return _TYPE_NAMES[type(value)]


def evaluator_for(header: Header, keys: Mapping[str, Key], **functions: Any) -> Evaluator:
    """Return an evaluator for an entry of which only the keys are known."""
    return Evaluator(header, Entry(keys, {}, {}, {}), DEFINITIONS, token_count(header), functions)


class Sampler:
    """Draws models of one architecture, and tries them.

    Attributes:
        usual: The formula that draws each key's usual value, in the order of drawing.
    """

    def __init__(self, program: Program, architecture: str, random: Random) -> None:
        self.program = program
        self.architecture = architecture
        self.random = random
        self.usual: dict[str, str] = {key: draws[0] for key, draws in SEEDS["draws"].items()}
        self._path = program.scratch / "trial.gguf"

    def sample(self, recipe: Recipe, unit: int = 4) -> Sample:
        """Draw a model whose sizes are multiples of `unit`, and try it."""
        header = self.draw_keys(recipe, unit)
        evaluator = evaluator_for(header, dict.fromkeys(self.usual, Key("")))
        formulas = {}
        for trait in recipe.traits.split():
            formulas |= SEEDS["optional_tensors"].get(trait, {})
        changed = {item.subject: item.value for item in recipe.changes if item.is_tensor}
        every_layer = range(max(evaluator.value("layer_span"), 1))
        odd_layer = self.random.choice(every_layer)

        def has(switch: str, layer: int) -> bool:
            usual = formulas.get(switch, str(recipe.has_optional))
            formula = changed.get(switch, usual)
            if formula == SOME_LAYERS:
                return self.random.random() < 0.5
            if formula == ONE_LAYER:
                return evaluator.value(usual, layer) != (layer == odd_layer)
            return bool(evaluator.value(formula, layer))

        layers = {
            switch: [layer for layer in every_layer if has(switch, layer)]
            for switch in formulas | changed
        }
        sample = self.complete(header, partial(_has_optional, layers, recipe.has_optional))
        sample.recipe = recipe
        return sample

    def complete(self, header: Header, has_optional: Callable[[str], bool]) -> Sample:
        """Give a header the tensors that llama.cpp asks for, and try it."""
        trace = self.trace(header, has_optional)
        present = {name: asked for name, asked in trace.requests.items() if asked.is_present}
        header = header._replace(tensors={name: Stored(it.shape) for name, it in present.items()})
        sizes = [size for tensor in header.tensors.values() for size in tensor.shape]
        if not trace.error and not all(0 < size < _MOST_ELEMENTS for size in sizes):
            return Sample(header, trace, "it asks for a tensor that no model can have")
        return Sample(header, trace, trace.error or self.refusal(header))

    def trace(self, header: Header, has_optional: Callable[[str], bool] = bool) -> Trace:
        """Return what llama.cpp asks of a file with a header's keys."""
        path = write_gguf(self._path, header._replace(tensors={}))
        return self.program.trace(path, has_optional)

    def refusal(self, header: Header) -> str:
        """Return why llama.cpp doesn't run a file with this header; nothing if it does."""
        is_pooled = bool(header.values.get(header.full_key("pooling_type")))
        return self.program.refusal(write_gguf(self._path, header), embeddings=is_pooled)

    def draw_keys(self, recipe: Recipe, unit: int = 4) -> Header:
        """Draw a model's keys. Later ones follow from earlier ones, whether usual or changed."""
        formulas = dict(self.usual)
        for trait in recipe.traits.split():
            formulas |= SEEDS["traits"][trait]
        formulas |= {item.subject: item.value for item in recipe.changes if not item.is_tensor}

        tokens = [f"t{number}" for number in range(self.random.randint(13, 61))]
        values = {ARCHITECTURE: self.architecture, MODEL: "llama", TOKENS: tokens}
        header = Header(values, {key: type_name(value) for key, value in values.items()}, {})
        all_keys = dict.fromkeys(formulas, Key(""))
        functions = {
            "between": lambda low, high: self.random.randint(low, max(low, high)),
            "pick": lambda *choices: self.random.choice(choices),
            "shuffled": lambda items: self.random.sample(items, len(items)),
            "unit": lambda: unit,
        }
        for key, formula in formulas.items():
            if formula == "None":
                continue
            try:
                value = evaluator_for(header, all_keys, **functions).value(formula)
            except RefusedError:
                continue  # an earlier change has left it nothing to follow from
            if value is not None and not (type(value) is int and value < 0):
                header = header.with_key(key, value, type_name(value))
        return header
