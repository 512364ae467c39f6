"""Stand-ins for Python's own functions, which take the tracer's values."""

import ast
import collections
import copy
import functools
import math
import numbers
import typing

import numpy
import torch

from ckptscope.architectures.operations import PYTHON_FUNCTIONS
from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    REST,
    Bound,
    Choice,
    Entry,
    Indexed,
    Instance,
    Items,
    Loop,
    Lost,
    Symbolic,
    Table,
    Tensor,
    UntraceableError,
    Variables,
    is_concrete,
    is_present,
    map_choices,
    or_else,
)

_JSON_TYPES = (type(None), bool, int, float, str, list, tuple, dict)
_NEVER_FAIL = ("bool", "str", "list", "tuple", "set", "all", "any")


def _on_data(name, real):
    """Return a stand-in that gives the formulas' function of this name."""

    def stand_in(tracer, *arguments, **keywords):
        if is_concrete([*arguments, *keywords.values()]):
            return tracer.adopt(tracer.attempt(real, *arguments, **keywords))
        if real.__module__ == "numpy" and any(isinstance(value, Tensor) for value in arguments):
            return Tensor()
        if name == "sorted" and keywords == {"reverse": True}:
            return terms.index(stand_in(tracer, *arguments), slice(None, None, -1))
        if keywords:
            raise UntraceableError(f"{name} with keywords")
        data = [tracer.data(argument) for argument in arguments]
        if real in (numpy.prod, numpy.sum):  # which take one number too
            data[0] = terms.call("repeated", data[0], 1)
        result = tracer.attempt(terms.call, name, *data)
        if name in _NEVER_FAIL or all(terms.is_surely(part, terms.NUMBER) for part in data):
            return result
        return tracer.path.need(result)

    return stand_in


def _range(tracer, *limits):
    limits = [tracer.data(limit) for limit in limits]
    if is_concrete(limits):
        return tracer.attempt(range, *limits)
    start, stop = (0, *limits) if len(limits) == 1 else limits[:2]
    step = limits[2] if len(limits) == 3 else 1
    count = terms.binary(ast.Sub, stop, start)
    if not terms.are_same(step, 1):
        count = terms.call("len", terms.call("range", *limits))
    return Indexed(count, lambda n: terms.binary(ast.Add, start, terms.binary(ast.Mult, n, step)))


def _enumerate(tracer, values, start=0):
    if isinstance(values, Instance | Items) and tracer.data_or_none(values) is None:
        match tracer.entries(values):
            case [
                Entry((Loop(is_backwards=False) as loop,), module)
            ]:  # one that a loop made in each turn
                pair = (terms.binary(ast.Add, loop.counter, start), module)
                return Items(tracer.path.context, [Entry((loop,), pair)])
    items = tracer.indexed(values)
    return Indexed(items.count, lambda n: (terms.binary(ast.Add, n, start), items.item(n)))


def _zip(tracer, *sequences, strict=False):
    indexed = [tracer.indexed(values) for values in sequences]
    counts = list(dict.fromkeys(items.count for items in indexed))
    # A sequence of unknown length is a schedule of dropout rates, made to be as long as the rest.
    counts = [count for count in counts if not terms.as_term(count).has_unknown] or counts
    count = counts[0] if len(counts) == 1 else terms.call("min", *counts)
    if strict and len(counts) > 1:
        tracer.path.when(
            terms.binary(ast.Lt, count, terms.call("max", *counts)), tracer.path.refuse
        )
    return Indexed(count, lambda n: tuple(items.item(n) for items in indexed))


def _reversed(tracer, values):
    if isinstance(values, Term):
        return terms.index(terms.call("list", values), slice(None, None, -1))
    items = tracer.indexed(values)
    last = terms.binary(ast.Sub, items.count, 1)
    return Indexed(items.count, lambda n: items.item(terms.binary(ast.Sub, last, n)))


def _map(tracer, function, values):
    items = tracer.indexed(values)
    return Indexed(items.count, lambda n: tracer.call(function, [items.item(n)]))


def _list(tracer, values=()):
    if isinstance(values, Term):
        return terms.call("list", values)
    return tracer.copy_of(values)


def _tuple(tracer, values=()):
    items = None if isinstance(values, Term) else tracer.listed(values)
    if items is not None:
        return tuple(items)
    if tracer.data_or_none(values) is None:
        return tracer.copy_of(values)
    return terms.call("tuple", tracer.data(values))


def _set(tracer, values=()):
    items = None if isinstance(values, Term) else tracer.listed(values)
    if items is not None and is_concrete(items):
        return frozenset(items)
    return terms.call("set", tracer.data(values))


def _dict(tracer, source=None, **keywords):
    if isinstance(source, Items | Indexed | list | tuple):
        table = Table(tracer.path.context, computed=tracer.copy_of(source))
        pairs = tracer.listed(table.computed)
        if pairs is not None and all(isinstance(p, tuple) and is_concrete(p[0]) for p in pairs):
            table = Table(tracer.path.context, dict(pairs))
    else:
        table = tracer.as_table(source)
    rest = keywords.pop(REST, None)
    tracer.update(table, Table(tracer.path.context, keywords, rest))
    return table


def _flattened(classes):
    if isinstance(classes, tuple):
        return [cls for part in classes for cls in _flattened(part)]
    return list(typing.get_args(classes) or [typing.get_origin(classes) or classes])


def _isinstance(tracer, value, classes):
    if classes is numbers.Integral:  # as torch's norms ask of a shape, and one size may be several
        return True
    classes = tuple(_flattened(classes))
    match tracer.adopt(value):
        case Choice():
            return tracer.path.each(value, lambda option: _isinstance(tracer, option, classes))
        case Lost():
            return terms.unknown()
        case Term():
            return has_type(tracer, value, classes)
        case Symbolic():
            return value.is_instance(tracer, classes)
    own = _type(tracer, value)
    return terms.unknown() if isinstance(own, Lost) else issubclass(own, classes)


def has_type(tracer, term, classes):
    """Return the condition that a term's value is of one of some classes."""
    if term.op == "if":
        condition, *options = map(terms.as_data, term.args)
        return terms.choose(condition, *(_isinstance(tracer, one, classes) for one in options))
    names = {own.__name__ for own in _JSON_TYPES if issubclass(own, classes)}
    is_config = tracer.stand_ins.get("is config")
    if is_config and (verdict := is_config(term, classes)) is not None:
        return verdict
    if term.types is not None:
        names &= term.types
        if names == term.types or not names:
            return bool(names)
        if term.types - names == {"NoneType"}:
            return terms.binary(ast.IsNot, term, None)
    if len(names) == 1:
        return terms.binary(ast.Eq, terms.call("kind", term), *names)
    return terms.binary(ast.In, terms.call("kind", term), tuple(sorted(names)))


def _type(tracer, value):
    if isinstance(value, Tensor):
        return torch.nn.Parameter if value.role == "parameter" else torch.Tensor
    if isinstance(value, Items | Indexed | Table):
        return dict if isinstance(value, Table) else list
    if isinstance(value, Instance | Symbolic) and getattr(value, "cls", None):
        return value.cls
    if is_concrete(value) or isinstance(value, tuple):
        return type(value)
    return Lost("the type of a setting")


def _getattr(tracer, owner, name, default=ABSENT):
    found = tracer.attribute(owner, tracer.data(name))
    return tracer.required(or_else(found, default))


def _hasattr(tracer, owner, name):
    found = tracer.attribute(owner, tracer.data(name))
    return terms.unknown() if isinstance(found, Lost) else is_present(found)


def _setattr(tracer, owner, name, value):
    if tracer.set_attribute(owner, tracer.data(name), value) is not None:
        raise UntraceableError("setattr on a part of a config")


def _callable(tracer, value):
    if isinstance(value, Choice):
        return tracer.path.each(value, lambda option: _callable(tracer, option))
    if is_concrete(value):
        return callable(value)
    return not isinstance(value, Term | Items | Table | Tensor | tuple)


def _copy(tracer, value):
    """Return a deep copy, as if it had been made here."""

    def each_of(items):
        entries = [Entry(context, _copy(tracer, item)) for context, item in items.entries]
        return Items(tracer.path.context, entries)

    match value:
        case Choice():
            return map_choices(value, lambda option: _copy(tracer, option))
        case Symbolic():
            return value.copy(tracer)
        case Items():
            return each_of(value)
        case Table():
            return tracer.as_table(value)
        case Instance(cls, attributes, numbered, named):
            values = {name: _copy(tracer, part) for name, part in attributes.values.items()}
            lists = (part and each_of(part) for part in (numbered, named))
            own = Variables(tracer.path.context, values)
            return Instance(cls, own, *lists, value.checks, value.facts)
    return value


STAND_INS = {
    **{real: _on_data(name, real) for name, real in PYTHON_FUNCTIONS.items()},
    **{
        getattr(numpy, name): _on_data(name, getattr(numpy, name))
        for name in ("prod", "log2", "sqrt", "ceil", "floor", "sum")
    },
    math.pow: lambda tracer, a, b: tracer.operate(ast.Pow, a, b),
    pow: lambda tracer, a, b: tracer.operate(ast.Pow, a, b),
    len: lambda tracer, value: tracer.length(value),
    bool: lambda tracer, value: terms.call("bool", tracer.truth(value)),
    next: lambda tracer, *arguments: terms.unknown(),
    functools.reduce: lambda tracer, *arguments: terms.unknown(),
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    map: _map,
    list: _list,
    tuple: _tuple,
    set: _set,
    frozenset: _set,
    dict: _dict,
    collections.OrderedDict: _dict,
    isinstance: _isinstance,
    type: _type,
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: _setattr,
    delattr: lambda tracer, owner, name: _setattr(tracer, owner, name, ABSENT),
    callable: _callable,
    copy.copy: _copy,
    copy.deepcopy: _copy,
    functools.partial: lambda tracer, function, *first, **given: Bound(function, first, given),
    object.__init__: lambda tracer, instance: None,
}
