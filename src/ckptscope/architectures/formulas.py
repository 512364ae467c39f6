"""Evaluates the tables' formulas, such as `num_key_value_heads * head_dim`.

A formula is written as a Python expression, but Python never runs it. It is parsed, and only the
operations in `operations.py` are applied. Formulas come from the tables alone: a checkpoint gives
nothing but the values of their names.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from ckptscope.architectures.errors import FormulaError, NotKnownError, RefusedError
from ckptscope.architectures.operations import BINARY, FUNCTIONS, METHODS, UNARY, bounded_range
from ckptscope.core.formatting import clip

Variables = Mapping[str, int]  # the counter of each loop that a formula lies in

AFTER_TURN = "_after"  # ends the name of a definition that gives a variable after a loop's turn

UNDECLARED = "stated"  # the name for a file's keys that are not fields of the class
_MOST_STEPS = 2_000_000
_STRIDE = 8  # turns of a loop that are worked out by recursion
_PYTHON_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Record:
    """A value whose attributes a formula may read. No other value's can be read."""

    def attribute(self, name: str) -> Any:
        """Return an attribute, or raise RefusedError if there is none of that name."""
        raise NotImplementedError


class Scope:
    """Gives the names in formulas their values, and remembers the results.

    Args:
        look_up: Returns the value of a name, or raises RefusedError.
        definitions: Formulas that others share, under headings such as `_width` or `_width(i)`.
        functions: Those that formulas may call, beyond the general ones.
    """

    def __init__(
        self,
        look_up: Callable[[str], Any],
        definitions: Mapping[str, str] | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._look_up = look_up
        self._definitions = dict(map(_definition, (definitions or {}).items()))
        self._functions = {**FUNCTIONS, **(functions or {})}
        self._results: dict[tuple[object, ...], Any] = {}
        self._steps = 0

    def evaluate(self, formula: str, variables: Variables | None = None) -> Any:
        """Return a formula's value, which the caller must not change.

        Raises:
            NotKnownError: It depends on something that the tables lack, or takes too long.
            RefusedError: The loader, which does the same arithmetic, would raise.
        """
        try:
            return self._remembered(formula, variables or {})
        except RecursionError:
            raise NotKnownError("its config is nested too deeply") from None

    def count_step(self) -> None:
        """Count one piece of work, and raise NotKnownError if there have been too many."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise NotKnownError("its config describes a model that is too large to work out")

    def settings_in(self, formula: str, variables: Variables | None = None) -> dict[str, Any]:
        """Return the values that a formula rests on, such as `{"text_config.head_dim": 64}`."""
        found = {}
        for path, node in self._named_parts(_parse(formula), set()):
            try:
                value = self._compute(node, variables or {})
            except (NotKnownError, RefusedError, *_PYTHON_ERRORS):
                continue  # it lies on a branch that is not taken, or is itself what failed
            if path != UNDECLARED and not isinstance(value, Record):
                found[path.removeprefix(f"{UNDECLARED}.")] = value
        return found

    def _named_parts(self, node: ast.AST, seen: set[str]) -> Iterator[tuple[str, ast.expr]]:
        """Yield the path and the node of each setting in a formula, or in its definitions."""
        path = _path_of(node)
        root = path.partition(".")[0]
        if root in self._definitions:
            if root not in seen:
                seen.add(root)
                _, formula = self._definitions[root]
                yield from self._named_parts(_parse(formula), seen)
        elif path:
            assert isinstance(node, ast.expr)
            if len(path) > 1:  # or else it is a loop's counter
                yield path, node
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._named_parts(child, seen)

    def _remembered(self, formula: str, variables: Variables) -> Any:
        key = (formula, *[variables.get(name) for name in _counters_in(formula)])
        if key not in self._results:
            self._results[key] = self._value(_parse(formula), variables)
        return self._results[key]

    def _value(self, node: ast.expr, variables: Variables) -> Any:
        self.count_step()
        try:
            return self._compute(node, variables)
        except _PYTHON_ERRORS as error:
            raise self._failure(node, variables, error) from None

    def _compute(self, node: ast.expr, variables: Variables) -> Any:
        def value(part: ast.expr) -> Any:
            return self._value(part, variables)

        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._named(name, variables)
            case ast.Attribute(owner, name):
                return _attribute(value(owner), name)
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return BINARY[type(operation)](value(left), value(right))
            case ast.UnaryOp(unary, operand):
                return UNARY[type(unary)](value(operand))
            case ast.IfExp(condition, then, otherwise):
                return value(then if value(condition) else otherwise)
            case ast.BoolOp(connective, operands):
                return self._short_circuit(isinstance(connective, ast.Or), operands, variables)
            case ast.List(items):
                return [value(item) for item in items]
            case ast.Tuple(items):
                return tuple(value(item) for item in items)
            case ast.Dict(keys, items):
                pairs = zip(keys, items, strict=True)
                return {value(key): value(item) for key, item in pairs if key}
            case ast.Subscript(items_node, index):
                return value(items_node)[value(index)]
            case ast.Slice(start, stop, step):
                return slice(*(part and value(part) for part in (start, stop, step)))
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), ast.Call(_, [count]))]):
                numbers = bounded_range(value(count))
                return [self._value(item, {**variables, name: number}) for number in numbers]
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, [value(argument) for argument in arguments])
            case ast.Call(ast.Attribute(owner, name), arguments) if name in METHODS:
                return _method(value(owner), name, [value(argument) for argument in arguments])
        raise NotKnownError(f"the tables hold a formula that is not valid: {ast.unparse(node)}")

    def _named(self, name: str, variables: Variables) -> Any:
        if name in variables:
            return variables[name]
        if name in self._definitions:
            return self._call(name, [])
        return self._look_up(name)

    def _call(self, name: str, arguments: list[Any]) -> Any:
        if name not in self._definitions:
            return self._functions[name](*arguments)
        parameters, formula = self._definitions[name]
        variables = dict(zip(parameters, arguments, strict=True))
        if name.endswith(AFTER_TURN):  # it rests on the turn before, so the early ones go first
            for turn in bounded_range(_STRIDE, arguments[-1], _STRIDE):
                self._remembered(formula, variables | {parameters[-1]: turn})
        return self._remembered(formula, variables)

    def _short_circuit(self, stops_at: bool, operands: list[ast.expr], variables: Variables) -> Any:
        """Return the first operand whose truth is `stops_at`, or else the last."""
        for operand in operands[:-1]:
            result = self._value(operand, variables)
            if bool(result) is stops_at:
                return result
        return self._value(operands[-1], variables)

    def _failure(self, node: ast.expr, variables: Variables, error: Exception) -> FormulaError:
        """Describe an operation that failed, by the settings that went into it."""
        message = f"building the model fails ({type(error).__name__}: {clip(str(error), 80)})"
        if settings := self.settings_in(ast.unparse(node), variables):
            message = f"with {settings_text(settings)}, {message}"
        roots = {path.partition(".")[0] for path, _ in self._named_parts(node, set())}
        return FormulaError(message, rests_on_undeclared=UNDECLARED in roots)


def settings_text(settings: Mapping[str, Any], most: int = 4) -> str:
    """Return some settings as they stand in a config, such as `head_dim = 0, bias = null`."""
    import json

    shown = sorted(settings.items(), key=lambda setting: setting[1] is None)[:most]
    texts = (f"{name} = {clip(json.dumps(value, default=str), 40)}" for name, value in shown)
    return ", ".join(texts)


def _attribute(owner: object, name: str) -> Any:
    if owner is None:
        raise RefusedError(f"the loader asks for the {name} of a part of the config that is unset")
    if not isinstance(owner, Record):
        raise NotKnownError(f"the tables don't cover the {name} of one of its settings")
    return owner.attribute(name)


def _method(owner: object, name: str, arguments: list[Any]) -> Any:
    result = getattr(owner, name)(*arguments)
    if name in ("items", "keys", "values"):
        return list(result)
    return result


def _definition(entry: tuple[str, str]) -> tuple[str, tuple[list[str], str]]:
    """Return a definition's name, and then its parameters and its formula."""
    heading, formula = entry
    name, _, parameters = heading.removesuffix(")").partition("(")
    return name, (parameters.replace(",", " ").split(), formula)


def _path_of(node: ast.AST) -> str:
    """Return the dotted path of the setting that a node reads; or else nothing."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, key) if key not in METHODS:
            pass
        case ast.Subscript(owner, ast.Constant(str(key))):
            pass
        case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str(key)), *_]):
            pass
        case _:
            return ""
    outer = _path_of(owner)
    return outer and f"{outer}.{key}"


@cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


@cache
def _counters_in(formula: str) -> tuple[str, ...]:
    """Return the names in a formula that may be loops' counters, which have one letter."""
    names = {node.id for node in ast.walk(_parse(formula)) if isinstance(node, ast.Name)}
    return tuple(sorted(name for name in names if len(name) == 1))
