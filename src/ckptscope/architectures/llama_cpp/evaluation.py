"""Works out an entry's formulas on one header."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.formulas import Scope
from ckptscope.architectures.llama_cpp.header import Header
from ckptscope.architectures.llama_cpp.tables import LAYER, Entry, TensorRule
from ckptscope.core.shapes import Shape


class Slot(NamedTuple):
    """A tensor that the loader asks for."""

    name: str
    template: str
    rule: TensorRule
    layer: int


class Evaluator:
    """Gives formulas a header's keys and tensors.

    A formula may call `key(name, default)`, `states(name)`, `at(value, layer)`, `tokens()`,
    `has(tensor, layer)`, `dtype(tensor)`, and `misses(tensor, layer)`, which is true of one that
    is asked for and absent.

    Attributes:
        consulted: The keys that formulas have asked for so far, in order.
    """

    def __init__(
        self,
        header: Header,
        entry: Entry,
        definitions: Mapping[str, str],
        token_count: int,
        more_functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.header = header
        self.entry = entry
        self.definitions = definitions
        self.token_count = token_count
        self.consulted: dict[str, None] = {}
        functions: dict[str, Callable[..., Any]] = {
            "key": self._key,
            "states": self._states,
            "at": _at,
            "tokens": lambda: token_count,
            "has": self._has,
            "dtype": self._dtype,
            "misses": self._misses,
            **(more_functions or {}),
        }
        self._scope = Scope(_undefined, definitions, functions)

    def on(self, header: Header) -> "Evaluator":
        """Return a fresh evaluator of the same entry."""
        return Evaluator(header, self.entry, self.definitions, self.token_count)

    def value(self, formula: str, layer: int = 0) -> Any:
        """Return a formula's value in one layer."""
        return self._scope.evaluate(formula, {"i": layer})

    def is_met(self, condition: str) -> bool:
        """Return whether a condition holds. One that divides by zero leaves the fault to others."""
        try:
            return bool(self.value(condition))
        except RefusedError:
            return True

    def slots(self, template: str) -> Iterator[Slot]:
        """Yield each tensor of a template's kind that the loader asks for."""
        rule = self.entry.tensors[template]
        for layer in range(self.value("layer_span") if LAYER in template else 1):
            if self.value(rule.when, layer):
                yield Slot(_in_layer(template, layer), template, rule, layer)

    def shape(self, slot: Slot) -> Shape:
        """Return the shape that the loader expects."""
        return tuple(self.value(size, slot.layer) for size in slot.rule.shape)

    def keys_behind(self, *formulas: str, layer: int = 0) -> list[str]:
        """Return the keys on which some formulas' values rest."""
        fresh = self.on(self.header)  # this one remembers results, and wouldn't ask again
        for formula in formulas:
            fresh.value(formula, layer)
        return list(fresh.consulted)

    def _states(self, name: str) -> bool:
        self.consulted[name] = None
        key = self.header.full_key(name)
        if name not in self.entry.keys or key not in self.header.values:
            return False
        is_array = isinstance(self.header.values[key], list)
        return not (is_array and self.entry.keys[name].array == "ignored")

    def _key(self, name: str, default: Any = 0) -> Any:
        if self._states(name):
            return self.header.values[self.header.full_key(name)]
        return default

    def _has(self, template: str, layer: int = 0) -> bool:
        return _in_layer(template, layer) in self.header.tensors

    def _dtype(self, name: str) -> str:
        return self.header.tensors[name].dtype if self._has(name) else ""

    def _misses(self, template: str, layer: int) -> bool:
        rule = self.entry.tensors.get(template)
        if rule is None or self._has(template, layer):
            return False
        return bool(self.value(rule.when, layer))


def _in_layer(template: str, layer: int) -> str:
    return template.replace(LAYER, str(layer))


def _at(value: Any, layer: int) -> Any:
    """Return one layer's value of a key that is either a number or an array of them."""
    if not isinstance(value, list):
        return value
    return value[layer] if layer < len(value) else 0


def _undefined(name: str) -> NoReturn:
    raise NotKnownError(f"the tables don't define {name}")
