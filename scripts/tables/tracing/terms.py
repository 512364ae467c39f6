"""Terms: formulas over a config's settings, simplified as they are built.

"Data" is a term, or a plain value such as `3` or `[1, "a"]`. Each function here takes data, and
gives a plain value where it can.
"""

import ast

from ckptscope.architectures.operations import BINARY, FUNCTIONS

BOOL = frozenset({"bool"})
INT = frozenset({"int"})
STR = frozenset({"str"})
LIST = frozenset({"list"})
TUPLE = frozenset({"tuple"})
DICT = frozenset({"dict"})
CONFIG = frozenset({"Config"})
NUMBER = frozenset({"int", "float", "bool"})
_REAL = frozenset({"int", "float"})

COMPARISONS = (ast.Eq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Is, ast.In)
_OPPOSITES = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_RESULT_TYPES = {
    **dict.fromkeys(("len", "int", "ceil", "floor", "isqrt", "gcd", "lcm"), INT),
    **dict.fromkeys(("bool", "all", "any", "has", "startswith", "endswith"), BOOL),
    **dict.fromkeys(("list", "sorted", "joined", "split", "keys", "values", "items"), LIST),
    **dict.fromkeys(("float", "log", "log2", "sqrt"), frozenset({"float"})),
    **dict.fromkeys(("str", "kind", "lower", "upper", "strip"), STR),
    **dict.fromkeys(("dict", "without"), DICT),
    **dict.fromkeys(("config_of", "changed"), CONFIG),
    "tuple": TUPLE,
    "set": frozenset({"set"}),
}


class Term:
    """A formula. Equal ones are the same object, so they are compared with `is`.

    Attributes:
        op: A word such as "if" or "call", or the class of an operator, such as `ast.Add`.
        args: Terms, and names.
        types: The names of the types that its value can have; None if they aren't known.
        counters: The loop counters that it depends on.
        has_unknown: Whether some part of it could not be traced.
    """

    __slots__ = ("args", "counters", "has_unknown", "op", "types")

    def __bool__(self):
        raise TypeError("a term has no truth until there is a config")

    @property
    def operands(self):
        """The terms among its arguments."""
        return [argument for argument in self.args if isinstance(argument, Term)]


_made = {}


def make(op, *args, types=None):
    """Return the one term that has this operation and these arguments."""
    key = (op, repr(args) if op == "constant" else args, types)
    if key not in _made:
        term = _made[key] = Term()
        term.op, term.args, term.types = op, args, types
        term.has_unknown = op == "unknown" or any(part.has_unknown for part in term.operands)
        term.counters = frozenset().union(*(part.counters for part in term.operands))
        if op == "counter":
            term.counters = frozenset(args)
        elif op == "for":
            item, own, count = args
            term.counters = item.counters - own.counters | count.counters
    return _made[key]


def is_term(value, op=None):
    """Return whether a value is a term, and of this operation if one is given."""
    return isinstance(value, Term) and op in (None, value.op)


def as_term(data):
    """Return data as a term."""
    if isinstance(data, Term):
        return data
    return make("constant", data, types=frozenset({type(data).__name__}))


def as_data(term):
    """Return a constant's plain value, or else the term itself."""
    return term.args[0] if is_term(term, "constant") else term


def types_of(data):
    """Return the names of the types that data can have, or None."""
    return as_term(data).types


def is_surely(data, types):
    """Return whether data has one of these types, whatever the config."""
    own = types_of(data)
    return own is not None and own <= types


def _are_plain(*values):
    return not any(isinstance(value, Term) for value in values)


def are_same(a, b):
    """Return whether two values are one, where 1, 1.0 and True are not."""
    if a is b:
        return True
    return type(a) is type(b) and isinstance(a, int | float | str) and a == b


def unknown():
    """Return the term for a value that could not be traced."""
    return make("unknown")


def name(text, types=None):
    """Return the term for a setting, or another name that the tables' reader provides."""
    return make("name", text, types=types)


def counter(letter):
    """Return the term for a loop's counter."""
    return make("counter", letter, types=INT)


def attribute(owner, text, types=None):
    """Return the term for a setting of a config."""
    return make("attribute", as_term(owner), text, types=types)


def sequence(items, is_tuple=False):
    """Return a list or a tuple of data."""
    if _are_plain(*items):
        return tuple(items) if is_tuple else list(items)
    if is_tuple:
        return make("tuple", *map(as_term, items), types=TUPLE)
    return make("list", *map(as_term, items), types=LIST)


def table(entries):
    """Return a dict of data, given one with plain keys."""
    if _are_plain(*entries.values()):
        return dict(entries)
    flat = [as_term(part) for entry in entries.items() for part in entry]
    return make("dict", *flat, types=DICT)


def comprehension(item, own_counter, count):
    """Return the list of an item for each value of a counter."""
    is_indexed = is_term(item, "index") and item.args[1] is own_counter
    if is_indexed and count is call("len", item.args[0]):
        return call("list", item.args[0])
    return make("for", as_term(item), own_counter, as_term(count), types=LIST)


def negate(data):
    """Return `not data`."""
    if not isinstance(data, Term):
        return not data
    if data.op == "not":
        return call("bool", data.args[0])
    return make("not", as_condition(data), types=BOOL)


def as_condition(data):
    """Return the simplest data that has the same truth."""
    if not isinstance(data, Term):
        return bool(data)
    if data.op == "call" and data.args[0] == "bool":
        return data.args[1]
    if data.op in ("list", "tuple", "dict") or data.types == CONFIG:
        return True
    return data


def both(a, b):
    """Return the condition that two conditions hold."""
    return as_condition(choose(a, b, a))


def either(a, b):
    """Return the condition that at least one of two holds."""
    return as_condition(choose(a, a, b))


def choose(condition, then, otherwise):
    """Return `then if condition else otherwise`."""
    if not isinstance(condition, Term):
        return then if condition else otherwise
    if as_term(then) is as_term(otherwise):
        return then
    if condition.op == "not" and condition is not then and condition is not otherwise:
        return choose(condition.args[0], otherwise, then)

    types = None
    if types_of(then) and types_of(otherwise):
        types = types_of(then) | types_of(otherwise)
    is_bool = condition.types == BOOL
    if then is True and otherwise is False:
        return call("bool", condition)
    if then is False:
        return _connect("and", negate(condition), otherwise, types)
    if otherwise is True:
        return _connect("or", negate(condition), then, types)
    if otherwise is condition or (is_bool and otherwise is False):
        return _connect("and", condition, then, types)
    if then is condition or (is_bool and then is True):
        return _connect("or", condition, otherwise, types)
    if _is_lookup_with_default(condition, then, otherwise):
        return method(then.args[0], "get", then.args[1], otherwise)
    return make("if", condition, as_term(then), as_term(otherwise), types=types)


def _connect(op, first, second, types):
    if second is (op == "and") and first.types == BOOL:
        return first
    return make(op, first, as_term(second), types=types)


def _is_lookup_with_default(condition, then, otherwise):
    """Return whether a choice is `table[key] if key in table else` a value that can't fail."""
    if condition.op is not ast.In or not is_term(then, "index"):
        return False
    is_simple = as_term(otherwise).op in ("constant", "name")
    return is_simple and then.args == condition.args[::-1] and then.args[0].types == DICT


def binary(op, a, b):
    """Return the result of an operator, such as `ast.Add` or `ast.Lt`."""
    a, b = as_data(a), as_data(b)
    if _are_plain(a, b):
        return BINARY[op](a, b)
    if op in _OPPOSITES:
        return negate(binary(_OPPOSITES[op], a, b))
    if op in COMPARISONS:
        return _compare(op, a, b)
    if op in (ast.Add, ast.Sub) and are_same(b, 0):
        return a
    if op in (ast.Mult, ast.FloorDiv) and are_same(b, 1) and not is_surely(a, _REAL - INT):
        return a
    if (op is ast.Mult and are_same(a, 1)) or (op is ast.Add and (are_same(a, 0) or a == [])):
        return b
    return make(op, as_term(a), as_term(b), types=_arithmetic_types(op, a, b))


def _arithmetic_types(op, a, b):
    types = [(types_of(part) or frozenset("?")) - {"NoneType"} for part in (a, b)]
    if all(own <= INT | BOOL for own in types) and op not in (ast.Div, ast.Pow):
        return INT
    if all(own <= NUMBER for own in types) or op in (ast.Div, ast.FloorDiv, ast.Mod, ast.Pow):
        return _REAL
    for container in (LIST, TUPLE, STR, DICT):
        if container in types:
            return container
    return None


def _compare(op, a, b):
    if is_term(a, "if") and _are_plain(b) and _has_plain_branch(a):
        condition, then, otherwise = a.args
        if op in (ast.Eq, ast.Is, ast.In):
            return choose(condition, binary(op, then, b), binary(op, otherwise, b))
    if op is ast.Is and _are_plain(b) and types_of(a) and type(b).__name__ not in types_of(a):
        return False
    if op is ast.In and b in ([], (), {}):
        return False
    if op is ast.Eq and a is b and not a.has_unknown:
        return True
    return make(op, as_term(a), as_term(b), types=BOOL)


def _has_plain_branch(choice):
    branches = choice.args[1:]
    return any(b.op == "constant" or (b.op == "if" and _has_plain_branch(b)) for b in branches)


def index(items, key):
    """Return `items[key]`."""
    if _are_plain(items, key):
        return items[key]
    if isinstance(key, slice):
        key = sliced(key.start, key.stop, key.step)
    is_literal = is_term(items, "list") or is_term(items, "tuple")
    if is_literal and type(key) is int and -len(items.args) <= key < len(items.args):
        return as_data(items.args[key])
    types = None
    if is_term(key, "slice"):
        types = types_of(items)
    elif isinstance(items, list | tuple) and items:
        types = frozenset(type(item).__name__ for item in items)
    return make("index", as_term(items), as_term(key), types=types)


def sliced(start, stop, step):
    """Return the term for `start:stop:step`."""
    return make("slice", as_term(start), as_term(stop), as_term(step))


def call(function, *arguments, types=None):
    """Return the result of one of the functions that formulas have."""
    arguments = [as_data(argument) for argument in arguments]
    if _are_plain(*arguments) and function in FUNCTIONS:
        return FUNCTIONS[function](*arguments)
    if len(arguments) == 1 and isinstance(arguments[0], Term):
        (only,) = arguments
        if function in ("bool", "int", "str", "list", "tuple") and only.types == {function}:
            return only
        if function == "len" and only.op in ("list", "tuple"):
            return len(only.args)
        if function == "len" and only.op == "for":
            return as_data(only.args[2])
        if function in ("len", "list") and only.op == "call" and only.args[0] in ("list", "tuple"):
            return call(function, only.args[1])
    if function in ("min", "max") and all(is_surely(part, INT) for part in arguments):
        types = INT
    types = types or _RESULT_TYPES.get(function)
    return make("call", function, *map(as_term, arguments), types=types)


def method(owner, text, *arguments):
    """Return the result of one of the methods that formulas have."""
    arguments = [as_data(argument) for argument in arguments]
    if text == "get" and len(arguments) == 2 and arguments[1] is None:
        arguments.pop()
    types = _RESULT_TYPES.get(text)
    return make("method", text, as_term(owner), *map(as_term, arguments), types=types)


class Recurrence:
    """The variables that one turn of a loop leaves for the next.

    Attributes:
        counter: The loop's.
        outer: The counters of the loops around it.
        first: Each variable's value before the loop.
        following: Each variable's value after a turn, which may depend on those before the turn.
    """

    def __init__(self, own_counter, outer):
        self.counter = own_counter
        self.outer = outer
        self.first = {}
        self.following = {}

    def before_turn(self, variable, turn):
        """Return the term for a variable's value when a turn starts."""
        return make("carried", self, variable, *self.outer, as_term(turn))
