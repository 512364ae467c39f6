"""Operators, comparisons and subscripts, on any of the tracer's values."""

import ast
from collections.abc import Mapping

from ckptscope.architectures.operations import BINARY
from tables.tracing import tensors, terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    Choice,
    Entry,
    Indexed,
    Instance,
    Items,
    Loop,
    Lost,
    Spread,
    Symbolic,
    Table,
    Tensor,
    UntraceableError,
    is_concrete,
    is_plain_data,
    is_present,
    where_present,
)

_NEVER_FAIL_ON_NUMBERS = (ast.Add, ast.Sub, ast.Mult, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_PYTHON_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)


class Operators:
    """The part of the tracer that applies operators."""

    def required(self, value):
        """Return a value that the code reads, and so raises wherever it is ABSENT."""
        value = self.path.resolve(value)
        if isinstance(value, Choice) and value.otherwise is ABSENT and _is_look_up(value):
            return self.path.need(value.then)
        return self.path.each(value, lambda one: self.path.refuse() if one is ABSENT else one)

    def truth(self, value):
        """Return the condition that a value is true."""
        value = self.path.resolve(value)
        if isinstance(value, Choice):
            return self.path.each(value, self.truth)
        if isinstance(value, Items | Instance) and not self._has_length(value):
            return True
        if isinstance(value, Items | Indexed | Instance):
            return terms.as_condition(self.length(value))
        if isinstance(value, Term | Table | Lost | Tensor | Symbolic):
            return terms.as_condition(self.data(value))
        return bool(value)

    def _has_length(self, value):
        return isinstance(value, Items) or value.numbered is not None

    def length(self, value):
        """Return `len(value)`."""
        value = self.path.resolve(value)
        if isinstance(value, Choice):
            return self.path.each(value, self.length)
        if isinstance(value, Items) and self._may_be_filling(value):
            return terms.unknown()
        if isinstance(value, Items | Instance):
            ones = [Entry(c, v if isinstance(v, Spread) else 1) for c, v in self.entries(value)]
            return terms.call("len", self.data(Items(self.path.context, ones)))
        if is_concrete(value):
            return self.attempt(len, value)
        if isinstance(value, Term):
            return self.path.need(terms.call("len", value))
        return self.indexed(value).count

    def _may_be_filling(self, items):
        """Return whether a plain list of modules was made outside a loop that is running."""
        is_in_loop = any(isinstance(step, Loop) for step in self.path.since(items.birth))
        return is_in_loop and any(isinstance(item, Instance) for _, item in items.entries)

    def attempt(self, function, *arguments, **keywords):
        """Call a real function, where an error is the traced code's own."""
        try:
            return function(*arguments, **keywords)
        except _PYTHON_ERRORS:
            return self.path.refuse()

    def operate(self, op, a, b):
        """Return the result of an arithmetic operator."""
        a, b = self.adopt(a), self.adopt(b)
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return Tensor() if op is ast.MatMult else tensors.elementwise(a, b)
        for operand in (a, b):
            if isinstance(operand, Lost):
                return operand
        if isinstance(a, Choice):
            return self.path.each(a, lambda option: self.operate(op, option, b))
        if isinstance(b, Choice):
            return self.path.each(b, lambda option: self.operate(op, a, option))
        if op is ast.Add and (isinstance(a, Items) or isinstance(b, Items)):
            joined = self.copy_of(a)
            self.extend(joined, b)
            return joined
        if op is ast.Add and isinstance(a, tuple) and isinstance(b, tuple):
            return a + b
        if op is ast.Mult and isinstance(a, Items):
            return self._repeated(a, self.data(b))
        if op is ast.BitOr and isinstance(a, Table):
            return self.merged(a, b)
        if op not in BINARY:
            raise UntraceableError(f"the operator {op.__name__}")
        if is_concrete(a) and is_concrete(b):
            return self.attempt(BINARY[op], a, b)
        return self._on_data(op, self.data(a), self.data(b))

    def _on_data(self, op, a, b):
        result = self.attempt(terms.binary, op, a, b)
        are_numbers = terms.is_surely(a, terms.NUMBER) and terms.is_surely(b, terms.NUMBER)
        is_safe = op in _NEVER_FAIL_ON_NUMBERS or (isinstance(b, int | float) and b > 0)
        if are_numbers and is_safe:
            return result
        return self.path.need(result)

    def _repeated(self, items, times):
        if isinstance(times, Term) and self.data_or_none(items) is not None:
            return self._on_data(ast.Mult, self.data(items), times)
        repeated = self.new_items()
        entries = self.entries(items)
        for turn, _ in self.entries(Indexed(times, lambda number: number)):
            repeated.entries += [Entry((*turn, *context), value) for context, value in entries]
        return repeated

    def merged(self, table, other):
        """Return a new dict with the entries of two."""
        result = self.as_table(table)
        self.update(result, other)
        return result

    def update(self, table, other):
        """Add all of another dict's entries to a dict, here."""
        other = self.as_table(other)
        if other.rest is None and not other.computed:
            for context, (key, value) in self.pairs(other):
                condition = context[0] if context else True
                self.path.when(condition, lambda k=key, v=value: self.store(table, k, v))
            return
        with self.path.back_at(table.birth):  # so that what other branches wrote is kept
            before = self.data(table)
        here, after = self.data(table), self.data(other)
        if here != {}:
            after = terms.binary(ast.BitOr, here, after)
        rest = self.path.written(before, after, table.birth)
        if not isinstance(rest, Term | dict):
            raise UntraceableError("a dict is updated in a loop")
        table.entries, table.rest, table.computed = {}, terms.as_term(rest), None

    def compare(self, op, a, b):
        """Return the result of a comparison."""
        a, b = self.adopt(self.path.resolve(a)), self.adopt(self.path.resolve(b))
        if op in (ast.IsNot, ast.NotIn):
            return terms.negate(self.compare(ast.Is if op is ast.IsNot else ast.In, a, b))
        if isinstance(a, Choice):
            return self.path.each(a, lambda option: self.compare(op, option, b))
        if isinstance(b, Choice):
            return self.path.each(b, lambda option: self.compare(op, a, option))
        if op is ast.In:
            return self._contains(b, a)
        if op is not ast.Is and (isinstance(a, Tensor) or isinstance(b, Tensor)):
            return tensors.elementwise(a, b)
        if is_concrete(a) and is_concrete(b):
            return self.attempt(BINARY[op], a, b)
        if op in (ast.Is, ast.Eq, ast.NotEq):
            return self._is_equal(op, a, b)
        return self._on_data(op, self.data(a), self.data(b))

    def _is_equal(self, op, a, b):
        may_be_none = Term | Lost | Symbolic
        if op is ast.Is and not (isinstance(a, may_be_none) or isinstance(b, may_be_none)):
            return a is b
        first, second = self.data_or_none(a), self.data_or_none(b)
        if first is None or second is None:  # no setting is a class or a module
            return (a is b) is not (op is ast.NotEq)
        return terms.binary(op, first, second)

    def _contains(self, container, item):
        if isinstance(container, Symbolic) and hasattr(container, "contains"):
            return container.contains(self, item)
        if isinstance(container, Table):
            return is_present(self.find(container, self.key(item)))
        if is_concrete(container) and is_concrete(item):
            return self.attempt(BINARY[ast.In], item, container)
        if isinstance(container, Mapping) or hasattr(container, "keys"):
            container = list(container.keys())
        elif self.data_or_none(container) is None:
            return any(item is other for other in self.listed(container))
        return terms.binary(ast.In, self.data(item), self.data(container))

    def key(self, value):
        """Return a value as the key of a dict."""
        return value if is_concrete(value) else self.data(value)

    def item(self, owner, key):
        """Return `owner[key]`."""
        owner = self.adopt(self.path.resolve(owner))
        stand_in = self.stand_ins.get(getattr(type(owner), "__getitem__", None))
        stand_in = stand_in or self.stand_ins.get((id(owner), "item"))
        if stand_in:
            return stand_in(self, owner, key)
        match owner:
            case Choice():
                return self.path.each(owner, lambda option: self.item(option, key))
            case Lost():
                return owner
            case Tensor():
                return tensors.subscript(owner, key)
            case Table():
                return self._item_of_table(owner, self.key(key))
            case Instance(numbered=None):
                return self.required(self.attribute(owner, self.data(key)))
        if is_concrete(owner) and is_concrete(key):
            return self.attempt(lambda: owner[key])
        if isinstance(owner, Mapping) and not is_plain_data(owner):
            return self.item(self.as_table(owner), key)
        return self._item_of_sequence(owner, key if isinstance(key, slice) else self.data(key))

    def _item_of_table(self, table, key):
        found = self.find(table, key)
        if not isinstance(key, Term) or table.rest is not None or table.computed:
            return self.required(found)
        keys = self.data([own for own, value in table.entries.items() if value is not ABSENT])
        self.path.when(terms.binary(ast.NotIn, key, keys), self.path.refuse)
        return where_present(found)

    def _item_of_sequence(self, owner, key):
        if isinstance(owner, Items | Instance | tuple) and is_concrete(key):
            items = self.listed(owner)
            if items is not None:
                found = self.attempt(lambda: items[key])
                if not isinstance(key, slice):
                    return found
                return tuple(found) if isinstance(owner, tuple) else self.new_items(found)
            entries = self.entries(owner)
            is_certain_end = key in (0, -1) and not entries[key].context
            if is_certain_end and not isinstance(entries[key].value, Spread):
                return entries[key].value
        if self.data_or_none(owner) is None and not isinstance(key, slice):
            return self.indexed(owner).item(key)
        if isinstance(owner, Items) and self.data_or_none(owner) is None:
            return self.new_items([Spread(terms.unknown())])  # a plain list registers no module
        return self.path.need(self.attempt(terms.index, self.data(owner), key))

    def set_item(self, owner, key, value):
        """Do `owner[key] = value`. If the owner is data, return what is to replace it."""
        match owner:
            case Tensor() | Lost():
                return None
            case Table():
                self.store(owner, self.key(key), value)
                return None
            case Instance(numbered=None):
                return self.set_attribute(owner, self.data(key), value)
            case Items() | Instance() if isinstance(key, int) and self.listed(owner) is not None:
                items = owner if isinstance(owner, Items) else owner.numbered
                if not any(context for context, _ in items.entries):
                    written = self.path.written(items.entries[key].value, value, items.birth)
                    items.entries[key] = Entry((), written)
                    return None
        if value is ABSENT:
            return terms.call("without", self.data(owner), self.data(key))
        arguments = map(self.data, (owner, key, value))
        return terms.call("with_item", *arguments, types=terms.types_of(self.data(owner)))

    def unpacked(self, value, count):
        """Return the parts of a value that is assigned to several names."""
        value = self.path.resolve(value)
        if isinstance(value, Lost):
            return [value] * count
        if isinstance(value, Term) and value.op not in ("list", "tuple"):
            has_other_length = terms.binary(ast.NotEq, terms.call("len", value), count)
            if not value.has_unknown:
                self.path.when(has_other_length, self.path.refuse)
        return [self.item(value, position) for position in range(count)]

    def turns(self, value):
        """Return the entries that a loop over a value takes, with one loop for all its data."""
        value = self.path.resolve(self.adopt(value))
        if isinstance(value, Lost):
            raise UntraceableError(value.reason)
        entries = self.entries(value)
        is_simple = all(
            not isinstance(item, Spread) and all(isinstance(step, Term) for step in context)
            for context, item in entries
        )
        if is_simple or not isinstance(value, Items) or self.data_or_none(value) is None:
            return entries
        return self.entries(self.data(value))


def _is_look_up(choice):
    """Return whether a choice's first term itself fails wherever its condition doesn't hold."""
    condition, term = choice.condition, choice.then
    if terms.is_term(term, "index"):
        return condition.op is ast.In and condition.args == term.args[::-1]
    is_setting = terms.is_term(term, "attribute") or terms.is_term(term, "name")
    return is_setting and condition.op == "call" and condition.args[0] == "has"
