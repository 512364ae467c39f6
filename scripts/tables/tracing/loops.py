"""Follows the variables that one turn of a loop leaves for the next, such as a growing width."""

import ast
from collections import Counter

from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    CHANGING_METHODS,
    Instance,
    Items,
    Lost,
    Symbolic,
    Table,
    Tensor,
    or_else,
)


def carry_variables(frame, node, loop, follow_body):
    """Follow a loop's body, with a term for each variable's value at the start of a turn."""
    tracer, path = frame.tracer, frame.path
    recurrence = _recurrence_of(frame, node, loop)
    places = dict(_places_set_in(node, frame))
    earlier = {}
    for label, (variables, name) in places.items():
        earlier[label] = variables.read(name), variables.births.get(name, variables.birth)
        variables.births[name] = (*path.context, loop)
        first = _as_carried(tracer, variables.read(name))
        _record(path, recurrence.first, label, first)
        variables.values[name] = _stand_in(recurrence, label, loop.counter, first)
    outer_birth = frame.variables.births.get("#continued", frame.variables.birth)
    frame.variables.births["#continued"] = (*path.context, loop)

    try:
        follow_body()
    finally:
        frame.variables.births["#continued"] = outer_birth
        for label, (variables, name) in places.items():
            with path.within(loop):
                following = _as_carried(tracer, variables.read(name))
            _record(path, recurrence.following, label, following)
            variables.values[name], variables.births[name] = earlier[label]
            variables.write(path, name, _stand_in(recurrence, label, loop.count, following))


def _recurrence_of(frame, node, loop):
    """Return the one recurrence of a loop that starts from this state.

    So each task head's copy of a model has the same terms, and the tables hold them once.
    """
    tracer, path = frame.tracer, frame.path
    holder = getattr(frame.first_argument, "attributes", None) or frame.variables
    values = [*frame.variables.values.values(), *holder.values.values()]
    state = [value for value in values if isinstance(value, Term | int | float | str | Symbolic)]
    steps = [getattr(step, "count", step) for step in (*path.context, loop)]
    key = (node, *map(tracer.data_or_none, [*state, *steps]))
    outer = [running.counter for running in path.loops]
    return tracer.recurrences.setdefault(key, terms.Recurrence(loop.counter, outer))


def _record(path, values, label, term):
    term = terms.unknown() if term is None else term
    if values.setdefault(label, term) is not term:
        path.give_up("two runs of a loop differ in a way that the tracer can't see")


def _stand_in(recurrence, label, turn, example):
    if example is None:
        return Lost(f"`{label}` is carried from one turn of a loop to the next")
    return recurrence.before_turn(label, turn)


def _as_carried(tracer, value):
    """Return a value as a term; or None if it is something that no formula can carry."""
    value = tracer.path.resolve(value)
    if isinstance(value, Tensor | Lost | Symbolic):
        return None
    return tracer.data_or_none(or_else(value, terms.unknown()))


def _places_set_in(node, frame):
    """Yield each local or attribute that a loop sets, with the variables that it is one of."""
    reads = Counter(ast.unparse(part) for part in ast.walk(node) if _is_place(part))
    changes = Counter(map(ast.unparse, _changed_in_place(node)))
    assigned = {ast.unparse(place) for place in _assigned(node)}
    subscripts = (part for part in ast.walk(node) if isinstance(part, ast.Subscript))
    with_items_set = {
        ast.unparse(own.value) for own in subscripts if isinstance(own.ctx, ast.Store)
    }
    for label in sorted(assigned | changes.keys()):
        owner, _, name = label.rpartition(".")
        holder = frame.look_up(owner) if owner else frame
        if holder is frame:
            variables = frame.variables
        elif isinstance(holder, Instance | Symbolic) and owner not in assigned:
            variables = holder.attributes
        else:
            continue
        if variables is None:
            continue
        value = frame.path.resolve(variables.read(name))
        is_read_too = reads[label] > changes[label]
        has_item_set = isinstance(value, Items) and label in with_items_set
        if label in assigned or _must_carry(frame, value, is_read_too or has_item_set):
            yield label, (variables, name)


def _must_carry(frame, value, is_read_too):
    """Return whether to carry a container that a loop changes. A list can also just grow."""
    if isinstance(value, Items) and any(isinstance(item, Instance) for _, item in value.entries):
        return False
    if isinstance(value, Items | Table):
        return is_read_too and frame.tracer.data_or_none(value) is not None
    return value is not ABSENT and isinstance(value, Term | list | dict | int | float | str | tuple)


def _is_place(node):
    is_attribute = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    return is_attribute or isinstance(node, ast.Name)


def _assigned(node):
    in_place = [part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    for part in ast.walk(node):
        if _is_place(part) and isinstance(part.ctx, ast.Store) and part not in in_place:
            yield part


def _changed_in_place(node):
    for part in ast.walk(node):
        match part:
            case ast.AugAssign(place) | ast.Subscript(place, ctx=ast.Store()):
                pass
            case ast.Call(ast.Attribute(place, name)) if name in CHANGING_METHODS:
                pass
            case _:
                continue
        while isinstance(place, ast.Subscript):
            place = place.value
        if _is_place(place):
            yield place
