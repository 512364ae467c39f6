"""Writes terms as the formulas in a table. A long term that is used twice is defined once."""

import ast
import math
from collections import Counter

from ckptscope.architectures.formulas import AFTER_TURN
from tables.tracing.terms import COMPARISONS, Term

_LONGEST_REPEATED = 36  # characters
_NEGATED = {ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}


def terms_in(document):
    """Yield the terms in nested lists, tuples and dicts."""
    if isinstance(document, Term):
        yield document
    elif isinstance(document, dict):
        yield from terms_in(list(document.values()))
    elif isinstance(document, list | tuple):
        for part in document:
            yield from terms_in(part)


def parts_of(term):
    """Return the terms that a term's value is computed from."""
    if term.op != "carried":
        return term.operands
    recurrence, variable = term.args[:2]
    return [*term.operands, recurrence.first[variable], recurrence.following[variable]]


def count_uses(roots):
    """Return how often each term is used, among some terms and all their parts."""
    uses, pending = Counter(), list(roots)
    while pending:
        term = pending.pop()
        uses[term] += 1
        if uses[term] == 1:
            pending += parts_of(term)
    return uses


def printed(document, names):
    """Return a document with a formula for each term, and with the definitions that those share.

    Args:
        document: A dict of nested lists, tuples and dicts.
        names: The name to define a term under, for those that have one.
    """
    printer = _Printer(count_uses(terms_in(document)), names)
    result = printer.document(document)
    if printer.definitions:
        result["definitions"] = printer.definitions
    return result


class _Printer:
    def __init__(self, uses, names):
        self.definitions = {}
        self._uses = uses
        self._names = names
        self._nodes = {}
        self._recurrences = {}
        self._taken = Counter()

    def document(self, document):
        if isinstance(document, Term):
            return ast.unparse(self._node(document))
        if isinstance(document, dict):
            return {key: self.document(value) for key, value in document.items()}
        if isinstance(document, list | tuple):
            return [self.document(part) for part in document]
        return document

    def _node(self, term):
        if term not in self._nodes:
            node = self._spell(term)
            if self._uses[term] > 1 and len(ast.unparse(node)) > _LONGEST_REPEATED:
                name = self._new_name(self._names.get(term, ""))
                node = self._define(name, sorted(term.counters), node)
            self._nodes[term] = node
        return self._nodes[term]

    def _new_name(self, suggested):
        stem = suggested.rpartition(".")[2].strip("_0123456789").removesuffix(AFTER_TURN) or "value"
        self._taken[stem] += 1
        return f"_{stem}{self._taken[stem] if self._taken[stem] > 1 else ''}"

    def _define(self, name, counters, node):
        use = _call(name, *map(ast.Name, counters)) if counters else ast.Name(name)
        self.definitions[ast.unparse(use)] = ast.unparse(node)
        return use

    def _spell(self, term):
        op, args = term.op, term.args
        nodes = [] if op == "not" else [self._node(operand) for operand in term.operands]
        match op:
            case "constant":
                return _literal(args[0])
            case "name" | "counter":
                return ast.Name(args[0])
            case "unknown":
                return _call("unknown")
            case "attribute":
                return ast.Attribute(nodes[0], args[1])
            case "list":
                return ast.List(nodes)
            case "tuple":
                return ast.Tuple(nodes)
            case "dict":
                return ast.Dict(nodes[::2], nodes[1::2])
            case "index":
                return ast.Subscript(*nodes)
            case "slice":
                return ast.Slice(*(None if _is_none(node) else node for node in nodes))
            case "if":
                return ast.IfExp(*nodes)
            case "and" | "or":
                return ast.BoolOp(ast.And() if op == "and" else ast.Or(), nodes)
            case "not":
                return _negated(self._node(args[0]))
            case "for":
                item, counter, count = nodes
                return ast.ListComp(
                    item, [ast.comprehension(counter, _call("range", count), [], 0)]
                )
            case "call":
                return _call(args[0], *nodes)
            case "method":
                return ast.Call(ast.Attribute(nodes[0], args[0]), nodes[1:], [])
            case "carried":
                return _call(self._recurrence(*args[:2]), *nodes)
        if op in COMPARISONS:
            return ast.Compare(nodes[0], [op()], [nodes[1]])
        return ast.BinOp(nodes[0], op(), nodes[1])

    def _recurrence(self, recurrence, variable):
        """Define a variable's value at the start of a turn, and return the definition's name."""
        if (recurrence, variable) in self._recurrences:
            return self._recurrences[recurrence, variable]
        name = self._recurrences[recurrence, variable] = self._new_name(variable)
        *outer, own = counters = [term.args[0] for term in (*recurrence.outer, recurrence.counter)]
        after = name + AFTER_TURN
        self._define(after, counters, self._node(recurrence.following[variable]))

        earlier = _call(after, *map(ast.Name, outer), ast.parse(f"{own} - 1").body[0].value)
        is_later_turn = ast.parse(f"{own} > 0").body[0].value
        first = self._node(recurrence.first[variable])
        self._define(name, counters, ast.IfExp(is_later_turn, earlier, first))
        return name


def _call(function, *arguments):
    return ast.Call(ast.Name(function), list(arguments), [])


def _is_none(node):
    return isinstance(node, ast.Constant) and node.value is None


def _negated(node):
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _NEGATED:
        return ast.Compare(node.left, [_NEGATED[type(node.ops[0])]()], node.comparators)
    return ast.UnaryOp(ast.Not(), node)


def _literal(value):
    if isinstance(value, dict):
        return ast.Dict(list(map(_literal, value)), list(map(_literal, value.values())))
    if isinstance(value, tuple):
        return ast.Tuple(list(map(_literal, value)))
    if isinstance(value, set | frozenset):
        return _call("set", _literal(sorted(value)))
    if isinstance(value, list | range):
        return ast.List(list(map(_literal, value)))
    if isinstance(value, float) and not math.isfinite(value):
        return _call("float", ast.Constant(str(value)))
    if type(value) in (int, float) and value < 0:  # so that `(-1) ** n` keeps its brackets
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return ast.Constant(value)
