"""Lists and dicts whose contents depend on the config, and their conversion to data."""

import ast
import enum
from collections.abc import Mapping, MappingView
from functools import reduce

from tables.tracing import terms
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
    by_context,
    choose,
    is_concrete,
    is_plain_data,
    is_present,
    or_else,
    where_present,
)

_SEQUENCES = frozenset({"list", "tuple", "str", "NoneType", "int"})  # the last two fail either way


class Containers:
    """The part of the tracer that deals with data, lists and dicts."""

    def data(self, value):
        """Return a value as data.

        Raises:
            UntraceableError: It is a module, a function or the like.
        """
        value = self.path.resolve(value)
        match value:
            case Term():
                return value
            case Choice(condition, then, otherwise):
                return self.path.branch(
                    condition, lambda: self.data(then), lambda: self.data(otherwise)
                )
            case Lost() | Tensor():
                return terms.unknown()
            case Items():
                return self._entries_as_data(self.entries(value))
            case Table():
                return self._table_as_data(value)
            case Indexed(count, item):
                loop = self.path.new_loop(count)
                with self.path.within(loop):
                    return terms.comprehension(self.data(item(loop.counter)), loop.counter, count)
            case Symbolic():
                return value.data(self)
            case enum.Enum() if value is not ABSENT:
                return self.data(value.value)
            case tuple() | list():
                return terms.sequence(list(map(self.data, value)), isinstance(value, tuple))
            case set() | frozenset():
                return terms.call("set", self.data(sorted(value, key=repr)))
            case Mapping():
                return terms.table({self.data(key): self.data(item) for key, item in value.items()})
            case range() | MappingView():
                return self.data(list(value))
        if is_plain_data(value):
            return value
        raise UntraceableError(f"{type(value).__name__} is no data")

    def data_or_none(self, value):
        """Return a value as a term, or None if it is not data."""
        try:
            return terms.as_term(self.data(value))
        except UntraceableError:
            return None

    def _entries_as_data(self, entries):
        pieces = [[]]  # runs of single items, and terms for several
        for step, inner in by_context(entries):
            if step is not None:
                pieces += [self._group_as_data(step, inner), []]
            elif isinstance(inner, Spread):
                pieces += [terms.call("list", inner.items), []]
            else:
                pieces[-1].append(self.data(inner))
        lists = [terms.sequence(p) if isinstance(p, list) else p for p in pieces if p != []]
        return reduce(lambda a, b: terms.binary(ast.Add, a, b), lists, [])

    def _group_as_data(self, step, entries):
        with self.path.within(step):
            items = self._entries_as_data(entries)
        if not isinstance(step, Loop):
            return terms.as_term(terms.choose(step, items, []))
        if step.is_backwards:
            raise UntraceableError("a list of numbers is filled from the front")
        if terms.are_same(terms.call("len", items), 1):
            return terms.comprehension(terms.index(items, 0), step.counter, step.count)
        return terms.call("joined", terms.comprehension(items, step.counter, step.count))

    def _table_as_data(self, table):
        entries = {key: self.path.resolve(value) for key, value in table.entries.items()}
        data = {}
        if table.rest is not None:
            data = terms.call("without", table.rest, *entries) if entries else table.rest
        certain = {}
        for key, value in entries.items():
            presence = is_present(value)
            if presence is True:
                certain[key] = self.data(value)
            elif presence is not False:
                with self.path.within(terms.as_condition(presence)):
                    entry = terms.table({key: self.data(or_else(value, None))})
                data = _merged(data, terms.choose(presence, entry, {}))
        data = _merged(data, terms.table(certain))
        if table.computed:
            data = _merged(data, terms.call("dict", self.data(table.computed)))
        return data

    # Lists

    def new_items(self, values=()):
        """Return a new list of these values."""
        return Items(self.path.context, [Entry((), value) for value in values])

    def entries(self, value):
        """Return the items of anything that can be iterated over, each with its context."""
        value = self.path.resolve(value)
        match value:
            case Items():
                return self._visible(value)
            case Instance(numbered=Items() as items):
                return self._visible(items)
            case Table(rest=None, computed=None):
                return self.pairs(value, lambda key, _: key)
            case Choice(condition, then, otherwise) if self.data_or_none(value) is None:
                entries = []
                for step, option in ((condition, then), (terms.negate(condition), otherwise)):
                    step = terms.as_condition(step)
                    with self.path.within(step):
                        entries += [Entry((step, *c), item) for c, item in self.entries(option)]
                return entries
            case Term(op="list" | "tuple"):
                return [Entry((), terms.as_data(item)) for item in value.args]
            case tuple() | list() | range() | str() | Mapping():
                return [Entry((), item) for item in value]
            case set() | frozenset():
                return [Entry((), item) for item in sorted(value, key=repr)]
        if is_concrete(value):
            if not hasattr(value, "__iter__"):
                self.path.refuse()
            return [Entry((), item) for item in value]
        indexed = self.indexed(value)
        if not isinstance(indexed.count, Term):
            return [Entry((), indexed.item(number)) for number in range(indexed.count)]
        loop = self.path.new_loop(indexed.count)
        return [Entry((loop,), indexed.item(loop.counter))]

    def _visible(self, items):
        """Return a list's entries, as the path leaves them."""
        running = self.path.loops
        items.read_in.update(running)
        visible = []
        for context, value in items.entries:
            if any(step in running for step in context):
                raise UntraceableError("a list is read in the loop that fills it")
            first_loop = next((n for n, s in enumerate(context) if isinstance(s, Loop)), None)
            conditions = [self.path.decide(step) for step in context[:first_loop]]
            if not any(condition is False for condition in conditions):
                undecided = [condition for condition in conditions if condition is not True]
                visible.append(Entry((*undecided, *context[len(conditions) :]), value))
        return visible

    def listed(self, value):
        """Return the items of a sequence as a plain list, or None if the config decides on them."""
        entries = self.entries(value)
        if any(context or isinstance(item, Spread) for context, item in entries):
            return None
        return [item for _, item in entries]

    def indexed(self, value):
        """Return a sequence as its length and a function that gives each item."""
        value = self.path.resolve(value)
        if isinstance(value, Indexed):
            return value
        if isinstance(value, Tensor):
            if not value.shape:
                return Indexed(terms.unknown(), lambda _: Tensor())
            return Indexed(value.shape[0], lambda _: Tensor(value.shape[1:]))
        if not isinstance(value, Term | Choice | Lost | Table | Symbolic):
            items = self.listed(value)
            if items is not None:
                return Indexed(len(items), lambda number: self._pick(items, number))
        data = self.data(value)
        if terms.types_of(data) and not terms.is_surely(data, _SEQUENCES):
            data = terms.call("list", data)
        return Indexed(terms.call("len", data), lambda number: terms.index(data, number))

    def _pick(self, items, number):
        if not isinstance(number, Term):
            return items[number]
        data = self.data_or_none(items)
        if data is not None:
            return terms.index(terms.as_data(data), number)
        picked = items[-1]
        for position in reversed(range(len(items) - 1)):
            picked = choose(terms.binary(ast.Eq, number, position), items[position], picked)
        return picked

    def append(self, items, value, context=()):
        """Add an item to a list, here."""
        here = self.path.since(items.birth)
        if any(step in items.read_in for step in here):
            raise UntraceableError("a list is filled in the loop that reads it")
        items.entries.append(Entry((*here, *context), value))

    def extend(self, items, values):
        """Add all the items of a sequence to a list, here."""
        values = self.path.resolve(values)
        if isinstance(values, Term) and values.op not in ("list", "tuple"):
            self.append(items, Spread(values))
            return
        if isinstance(values, Lost):
            raise UntraceableError(values.reason)
        for context, value in self.entries(values):
            self.append(items, value, context)

    def copy_of(self, values):
        """Return a new list of all the items of a sequence."""
        items = self.new_items()
        self.extend(items, values)
        return items

    # Dicts

    def as_table(self, value):
        """Return a new dict with the entries of any mapping."""
        value = self.path.resolve(value)
        birth = self.path.context
        match value:
            case Table():
                computed = value.computed and self.copy_of(value.computed)
                return Table(birth, dict(value.entries), value.rest, computed)
            case Choice(condition, then, otherwise):
                return self.either_table(condition, self.as_table(then), self.as_table(otherwise))
            case Term():
                return Table(birth, rest=value)
            case Mapping():
                return Table(birth, dict(value))
            case None:
                return Table(birth)
        raise UntraceableError(f"{type(value).__name__} is no dict")

    def either_table(self, condition, a, b):
        """Return the dict that is one of two."""
        if a.rest is not b.rest or a.computed or b.computed:
            rest = terms.choose(condition, self.data(a), self.data(b))
            return Table(self.path.context, rest=rest)
        keys = dict.fromkeys([*a.entries, *b.entries])
        entries = {key: choose(condition, self.find(a, key), self.find(b, key)) for key in keys}
        return Table(self.path.context, entries, a.rest)

    def find(self, table, key):
        """Return a dict's value for a key, which is ABSENT wherever it has none."""
        if table.computed or (isinstance(key, Term) and table.rest is not None):
            return _looked_up(self.data(table), key)
        if isinstance(key, Term):
            found = ABSENT
            for own, value in table.entries.items():
                found = choose(terms.binary(ast.Eq, key, self.data(own)), value, found)
            return found
        if key in table.entries:
            return self.path.resolve(table.entries[key])
        return ABSENT if table.rest is None else _looked_up(table.rest, key)

    def store(self, table, key, value):
        """Set a dict's value for a key, here. ABSENT removes it."""
        in_loop = any(isinstance(step, Loop) for step in self.path.since(table.birth))
        if not (isinstance(key, Term) or in_loop or table.computed):
            with self.path.back_at(table.birth):  # so that what other branches wrote is kept
                old = self.find(table, key)
            table.entries[key] = self.path.written(old, value, table.birth)
            return
        if value is ABSENT:
            raise UntraceableError("a key that depends on the config is removed")
        table.computed = table.computed or Items(table.birth)
        self.append(table.computed, (key, value))

    def pairs(self, table, function=lambda key, value: (key, value)):
        """Return entries for a function of each key and value, in a dict without a `rest`."""
        entries = []
        for key, value in table.entries.items():
            presence = self.path.decide(is_present(value))
            if presence is not False:
                context = () if presence is True else (presence,)
                entries.append(Entry(context, function(key, where_present(value))))
        if table.computed:
            entries += [Entry(c, function(*pair)) for c, pair in self.entries(table.computed)]
        return entries


def _looked_up(data, key):
    return choose(terms.binary(ast.In, key, data), terms.index(terms.as_term(data), key), ABSENT)


def _merged(a, b):
    if a == {} or b == {}:
        return b if a == {} else a
    return terms.binary(ast.BitOr, a, b)
