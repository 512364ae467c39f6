"""The values that a traced constructor works with, beside data and real Python objects."""

import ast
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from tables.tracing import terms
from tables.tracing.terms import Term

ABSENT = enum.Enum("Absence", "ABSENT").ABSENT  # the value of what was never set, or was deleted
REST = "**"  # among a call's keywords, the term for all those that are not known by name
CHANGING_METHODS = frozenset({
    "append", "clear", "extend", "insert", "pop", "remove", "reverse", "setdefault", "sort",
    "update",
})  # fmt: skip


class UntraceableError(Exception):
    """The code does something that the tracer can't follow."""


class RaisedError(Exception):
    """The traced code raises here, for every config that gets this far."""


@dataclass(eq=False)
class Lost:
    """The result of what could not be followed. It may be anything, even a layer."""

    reason: str


@dataclass(eq=False)
class Loop:
    """A loop whose number of turns depends on the config."""

    counter: Term
    count: Any
    is_backwards: bool = False  # for a list that each turn puts an item at the front of


# The conditions and loops that some code lies in, from the outermost.
Context = tuple[Term | Loop, ...]


@dataclass(eq=False)
class Choice:
    """One of two values that are not both data."""

    condition: Term
    then: Any
    otherwise: Any


class Entry(NamedTuple):
    """An item that is added once for each time that its context is reached."""

    context: Context
    value: Any


@dataclass(eq=False)
class Spread:
    """All the items of a term, within a list."""

    items: Term


@dataclass(eq=False)
class Items:
    """A list, which can change."""

    birth: Context
    entries: list[Entry] = field(default_factory=list)
    read_in: set[Loop] = field(default_factory=set)


@dataclass(eq=False)
class Starred:
    """All the arguments of a call, where the config decides how many there are."""

    entries: list[Entry]


@dataclass(eq=False)
class Table:
    """A dict, which can change.

    Attributes:
        entries: Those with plain keys. ABSENT hides a key of `rest`.
        rest: A term for its other entries, if it has any.
        computed: The pairs whose keys depend on the config.
    """

    birth: Context
    entries: dict[Any, Any] = field(default_factory=dict)
    rest: Term | None = None
    computed: Items | None = None


@dataclass(eq=False)
class Indexed:
    """What `range`, `zip` and the like give, where the length depends on the config."""

    count: Any
    item: Callable[[Any], Any]


@dataclass(eq=False)
class Tensor:
    """A tensor, of which only the shape matters.

    Attributes:
        shape: Its sizes, of which one may stand for several; or None, if they aren't known.
        role: "parameter" or "buffer", if a state dict has it.
    """

    shape: list[Any] | None = None
    role: str | None = None


@dataclass(eq=False)
class Variables:
    """Named values, such as a function's locals or an object's attributes.

    Attributes:
        birth: Where they were made. A value that is set further in holds only there.
        births: The same, for each variable that a running loop has taken over.
    """

    birth: Context
    values: dict[str, Any] = field(default_factory=dict)
    births: dict[str, Context] = field(default_factory=dict)

    def read(self, name):
        """Return a variable's value, or ABSENT."""
        return self.values.get(name, ABSENT)

    def write(self, path, name, value):
        """Give a variable a value, where the path is."""
        birth = self.births.get(name, self.birth)
        self.values[name] = path.written(self.read(name), value, birth)


@dataclass(eq=False)
class Instance:
    """An object of a class whose code is traced, most often a module.

    Attributes:
        numbered: The items of a `ModuleList` or a `Sequential`.
        named: The pairs of a name that depends on the config, and a module.
        checks: For a whole model, what building it asks of the config.
        facts: For a whole model, what its loader needs to know, such as its ties.
    """

    cls: type
    attributes: Variables
    numbered: Items | None = None
    named: Items | None = None
    checks: list[Entry] = field(default_factory=list)
    facts: dict[str, Any] | None = None

    @property
    def birth(self):
        """The context in which it was made."""
        return self.attributes.birth


class Symbolic:
    """A value of one library's own, which says itself how it behaves."""

    attributes: Variables | None = None

    def get(self, tracer, name):
        """Return an attribute, or ABSENT."""
        raise UntraceableError(f"the {name} of a {type(self).__name__}")

    def set(self, tracer, name, value):
        """Set an attribute."""
        raise UntraceableError(f"setting the {name} of a {type(self).__name__}")

    def is_instance(self, tracer, classes):
        """Return whether it is of one of these classes, as data."""
        raise UntraceableError(f"the class of a {type(self).__name__}")

    def rows(self, label):
        """Return its rows in the block of a module that holds it."""
        return ()

    def copy(self, tracer):
        """Return a copy."""
        return self

    def data(self, tracer):
        """Return it as data."""
        raise UntraceableError(f"a {type(self).__name__} as data")


@dataclass(eq=False)
class Native:
    """A function of the tracer's own, which takes the traced arguments as they are."""

    function: Callable[..., Any]


@dataclass(eq=False)
class Bound:
    """A function with its first arguments, as a method or a `partial` is."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Closure:
    """A function that the traced code defines."""

    node: ast.FunctionDef | ast.Lambda
    frame: Any
    defaults: dict[str, Any]


@dataclass(eq=False)
class Super:
    """What `super()` gives."""

    after: type
    instance: Any


_TRACED = (
    *(Term, Lost, Choice, Items, Table, Indexed, Tensor, Instance),
    *(Symbolic, Native, Bound, Closure, Super, Starred),
)


def is_concrete(value):
    """Return whether a value is an ordinary Python object, all the way down."""
    if isinstance(value, tuple | list):
        return all(map(is_concrete, value))
    if isinstance(value, slice):
        return is_concrete([value.start, value.stop, value.step])
    return not isinstance(value, _TRACED) and value is not ABSENT


def is_plain_data(value):
    """Return whether a formula can hold a value as a constant."""
    if isinstance(value, tuple | list):
        return all(map(is_plain_data, value))
    if isinstance(value, dict):
        return is_plain_data(list(value.items()))
    return value is None or type(value) in (bool, int, float, str)


def choose(condition, then, otherwise):
    """Return the value that is one of two, as a term if both are data that can't change."""
    if not isinstance(condition, Term):
        return then if condition else otherwise
    if terms.are_same(then, otherwise):
        return then
    if isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise):
        return tuple(choose(condition, a, b) for a, b in zip(then, otherwise, strict=True))
    if all(isinstance(value, Term) or is_plain_data(value) for value in (then, otherwise)):
        return terms.choose(condition, then, otherwise)
    if condition.op == "not":
        return Choice(condition.args[0], otherwise, then)
    return Choice(condition, then, otherwise)


def map_choices(value, function):
    """Return a value with a function applied to each thing that it may be."""
    if not isinstance(value, Choice):
        return function(value)
    then, otherwise = map_choices(value.then, function), map_choices(value.otherwise, function)
    return choose(value.condition, then, otherwise)


def is_present(value):
    """Return the condition that a value is not ABSENT."""
    return map_choices(value, lambda option: option is not ABSENT)


def or_else(value, default):
    """Return a value, with a default wherever it is ABSENT."""
    return map_choices(value, lambda option: default if option is ABSENT else option)


def where_present(value):
    """Return a value without the choices under which it is ABSENT."""
    if not isinstance(value, Choice):
        return value
    then, otherwise = where_present(value.then), where_present(value.otherwise)
    if then is ABSENT or otherwise is ABSENT:
        return otherwise if then is ABSENT else then
    return choose(value.condition, then, otherwise)


def by_context(entries):
    """Group neighbouring entries by their outermost condition or loop.

    Yields:
        None and a value, for an entry that has no context; or else that condition or loop, and
        the entries within it.
    """
    for _, group in groupby(entries, key=lambda entry: tuple(map(id, entry.context[:1]))):
        members = list(group)
        if members[0].context:
            yield members[0].context[0], [Entry(c[1:], value) for c, value in members]
        else:
            yield from ((None, member.value) for member in members)
