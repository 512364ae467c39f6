"""The methods of lists, dicts and texts, and the attributes of terms."""

import ast

from ckptscope.architectures.operations import METHODS
from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    Bound,
    Entry,
    Indexed,
    Items,
    Loop,
    Native,
    Table,
    UntraceableError,
    is_concrete,
    is_plain_data,
    or_else,
)

OF_DATA = METHODS | {"copy", "format"}


def attribute(tracer, owner, name):
    """Return a method of data or of a container, or else a setting of a term for a config."""
    own = {Items: _OF_LISTS, Table: _OF_DICTS}.get(type(owner), {})
    if name in own:
        return Bound(Native(own[name]), (owner,))
    if name in OF_DATA:
        return Bound(Native(_of_data), (owner, name))
    if isinstance(owner, Term):
        return tracer.stand_ins["setting"](tracer, owner, name)
    raise UntraceableError(f"the method {name}")


def _of_data(tracer, owner, name, *arguments):
    if is_concrete([owner, *arguments]):
        return tracer.attempt(getattr(owner, name), *arguments)
    if name == "copy":
        return owner
    if name == "format":
        return _formatted(tracer, owner, arguments)
    if isinstance(owner, dict) and not is_plain_data(owner):
        return tracer.call(attribute(tracer, tracer.as_table(owner), name), arguments)
    data = tracer.data(owner)
    if name == "get" and len(arguments) == 2 and tracer.data_or_none(arguments[1]) is None:
        return _get(tracer, Table(tracer.path.context, rest=data), *arguments)
    if name == "items":
        pairs = terms.method(data, name)
        count = terms.call("len", data)
        return Indexed(
            count, lambda n: tuple(terms.index(terms.index(pairs, n), k) for k in (0, 1))
        )
    return tracer.path.need(terms.method(data, name, *map(tracer.data, arguments)))


def _formatted(tracer, template, arguments):
    if not isinstance(template, str) or template.count("{}") != len(arguments):
        return terms.unknown()  # as is fine in a message
    text, *pieces = template.split("{}")
    for argument, piece in zip(arguments, pieces, strict=True):
        text = terms.binary(ast.Add, text, terms.call("str", tracer.data(argument)))
        text = terms.binary(ast.Add, text, piece) if piece else text
    return text


def change(tracer, data, name, *arguments, **keywords):
    """Call a method that changes its object. Return the changed copy of data, and the result."""
    is_list = name in ("append", "extend", "insert", "reverse", "sort") or isinstance(data, list)
    if name == "pop" and not (arguments and terms.is_surely(tracer.data(arguments[0]), terms.STR)):
        is_list = True
    copy = tracer.copy_of(data) if is_list else tracer.as_table(data)
    result = tracer.call(attribute(tracer, copy, name), arguments, keywords)
    as_data = tracer.data_or_none(copy)
    return (copy if as_data is None else terms.as_data(as_data)), result


# Lists


def _append(tracer, items, value):
    tracer.append(items, value)


def _extend(tracer, items, values):
    tracer.extend(items, values)


def _insert(tracer, items, position, value):
    if not terms.are_same(position, 0):
        raise UntraceableError("inserting into the middle of a list")
    here = tracer.path.since(items.birth)
    if items.entries and any(isinstance(step, Loop) for step in here):
        raise UntraceableError("inserting in a loop, into a list that has items")
    backwards = [Loop(s.counter, s.count, True) if isinstance(s, Loop) else s for s in here]
    items.entries.insert(0, Entry(tuple(backwards), value))


def _replace_all(tracer, items, values):
    """Give a list other contents, here."""
    here = tracer.path.since(items.birth)
    if len(here) > 1 or (here and not isinstance(here[0], Term)):
        raise UntraceableError("a list is rearranged within a loop or a branch")
    entries = tracer.copy_of(values).entries
    if here:
        elsewhere = terms.as_condition(terms.negate(here[0]))
        entries = [Entry((*here, *context), value) for context, value in entries]
        entries += [Entry((elsewhere, *context), value) for context, value in items.entries]
    items.entries = entries


def _pop_item(tracer, items, position=-1):
    if position not in (0, -1):
        raise UntraceableError("taking an item from the middle of a list")
    item = tracer.item(items, position)
    _replace_all(tracer, items, tracer.item(items, slice(-1) if position else slice(1, None)))
    return item


def _reverse(tracer, items):
    _replace_all(tracer, items, tracer.item(items, slice(None, None, -1)))


_OF_LISTS = {
    "append": _append,
    "extend": _extend,
    "insert": _insert,
    "pop": _pop_item,
    "reverse": _reverse,
    "sort": lambda tracer, items: _replace_all(tracer, items, tracer.call(sorted, [items])),
    "copy": lambda tracer, items: tracer.copy_of(items),
}


# Dicts


def _get(tracer, table, key, default=None):
    found = tracer.find(table, tracer.key(key))
    return tracer.path.resolve(or_else(found, default))


def _pop(tracer, table, key, default=ABSENT):
    value = tracer.required(_get(tracer, table, key, default))
    tracer.store(table, tracer.key(key), ABSENT)
    return value


def _setdefault(tracer, table, key, default=None):
    value = _get(tracer, table, key, default)
    tracer.store(table, tracer.key(key), value)
    return value


def _update(tracer, table, other=None, **keywords):
    tracer.update(table, other)
    tracer.update(table, Table(tracer.path.context, keywords))


def _view(name, function):
    def view(tracer, table):
        if table.rest is not None:
            return _of_data(tracer, tracer.data(table), name)
        return Items(tracer.path.context, tracer.pairs(table, function))

    return view


_OF_DICTS = {
    "get": _get,
    "pop": _pop,
    "setdefault": _setdefault,
    "update": _update,
    "copy": lambda tracer, table: tracer.as_table(table),
    "keys": _view("keys", lambda key, value: key),
    "values": _view("values", lambda key, value: value),
    "items": _view("items", lambda key, value: (key, value)),
}
