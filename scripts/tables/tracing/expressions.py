"""Follows the expressions of one call of a function."""

import ast
import builtins

from tables.tracing import terms
from tables.tracing.values import (
    ABSENT,
    REST,
    Closure,
    Loop,
    RaisedError,
    Spread,
    Starred,
    Super,
    Table,
    UntraceableError,
    Variables,
    by_context,
)


class Expressions:
    """One call of a function, or a comprehension within it.

    Attributes:
        variables: Its locals.
        outer: The frame that it was defined in; or a dict of a real function's cells.
        module: Its globals.
        first_argument: `self`, if it is a method.
    """

    def __init__(self, tracer, outer, module, first_argument=None):
        self.tracer = tracer
        self.path = tracer.path
        self.variables = Variables(self.path.context)
        self.outer = outer
        self.module = module
        self.first_argument = first_argument

    def evaluate(self, node):
        """Return an expression's value."""
        handler = getattr(self, f"_{type(node).__name__.lower()}", None)
        if handler is None:
            raise UntraceableError(f"an expression of the kind {type(node).__name__}")
        return self.path.resolve(handler(node))

    def condition(self, node):
        """Return an expression's truth."""
        return self.tracer.truth(self.evaluate(node))

    def look_up(self, name):
        """Return a variable's value, which is ABSENT wherever it is not set."""
        if name in self.variables.values:
            return self.variables.values[name]
        if isinstance(self.outer, Expressions):
            return self.outer.look_up(name)
        for namespace in (self.outer, self.module, vars(builtins)):
            if name in namespace:
                return namespace[name]
        return ABSENT

    def _constant(self, node):
        return node.value

    def _name(self, node):
        value = self.look_up(node.id)
        if value is ABSENT:
            raise UntraceableError(f"{node.id} is from a package that is not installed")
        return self.tracer.required(value)

    def _namedexpr(self, node):
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _attribute(self, node):
        owner = self.evaluate(node.value)
        value = self.tracer.attribute(owner, node.attr)
        if value is ABSENT and owner is not None:  # more likely the tracer's lack than the code's
            raise UntraceableError(f"no {node.attr} was seen to be set")
        return self.tracer.required(value)

    def _subscript(self, node):
        return self.tracer.item(self.evaluate(node.value), self.evaluate(node.slice))

    def _slice(self, node):
        parts = (node.lower, node.upper, node.step)
        return slice(*(part and self.tracer.data(self.evaluate(part)) for part in parts))

    def _binop(self, node):
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        return self.tracer.operate(type(node.op), left, right)

    def _unaryop(self, node):
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Not):
            return terms.negate(self.tracer.truth(operand))
        if isinstance(node.op, ast.UAdd):
            return operand
        # Of a tensor, `~` keeps the shape as `-` does.
        return self.tracer.operate(ast.Mult, -1, operand)

    def _compare(self, node):
        left, result = self.evaluate(node.left), True
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(comparator)
            holds = self.tracer.compare(type(op), left, right)
            result = holds if result is True else terms.both(result, self.tracer.truth(holds))
            left = right
        return result

    def _boolop(self, node, start=0):
        value = self.evaluate(node.values[start])
        if start == len(node.values) - 1:
            return value
        actions = [lambda: self._boolop(node, start + 1), lambda: value]
        if isinstance(node.op, ast.Or):
            actions.reverse()
        return self.path.branch(self.tracer.truth(value), *actions)

    def _ifexp(self, node):
        return self.path.branch(
            self.condition(node.test),
            lambda: self.evaluate(node.body),
            lambda: self.evaluate(node.orelse),
        )

    def _joinedstr(self, node):
        text = ""
        for part in node.values:
            piece = self.evaluate(part)
            text = terms.binary(ast.Add, text, piece) if text != "" else piece
        return text

    def _formattedvalue(self, node):
        value = self.tracer.data_or_none(self.evaluate(node.value))
        if value is None or node.format_spec or node.conversion != -1:
            return terms.unknown()  # as is fine in a message
        return terms.call("str", value)

    def _list(self, node):
        items = self.tracer.new_items()
        for element in node.elts:
            if isinstance(element, ast.Starred):
                self.tracer.extend(items, self.evaluate(element.value))
            else:
                self.tracer.append(items, self.evaluate(element))
        return items

    def _tuple(self, node):
        return self.tracer.call(tuple, [self._list(node)])

    def _set(self, node):
        return self.tracer.call(set, [self._list(node)])

    def _dict(self, node):
        table = Table(self.path.context)
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                table = self.tracer.merged(table, self.evaluate(value))
            else:
                self.tracer.store(table, self.tracer.key(self.evaluate(key)), self.evaluate(value))
        return table

    def _lambda(self, node):
        arguments = node.args
        names = [argument.arg for argument in arguments.args]
        pairs = zip(reversed(names), reversed(arguments.defaults), strict=False)
        return Closure(node, self, {name: self.evaluate(default) for name, default in pairs})

    def _listcomp(self, node):
        items = self.tracer.new_items()
        self._generate(node.generators, lambda f: self.tracer.append(items, f.evaluate(node.elt)))
        return items

    _generatorexp = _listcomp

    def _setcomp(self, node):
        return self.tracer.call(set, [self._listcomp(node)])

    def _dictcomp(self, node):
        table = Table(self.path.context)

        def add(frame):
            key = self.tracer.key(frame.evaluate(node.key))
            self.tracer.store(table, key, frame.evaluate(node.value))

        self._generate(node.generators, add)
        return table

    def _generate(self, generators, action):
        """Call an action with a frame for each turn of a comprehension."""
        if not generators:
            action(self)
            return
        first, *rest = generators

        def turn(value):
            frame = type(self)(self.tracer, self, self.module, self.first_argument)
            frame.assign(first.target, value)
            test = ast.BoolOp(ast.And(), [*first.ifs, ast.Constant(True)])
            self.path.when(frame.condition(test), lambda: frame._generate(rest, action))

        self.visit(self.tracer.turns(self.evaluate(first.iter)), turn, self.in_loop)

    def visit(self, entries, turn, in_loop):
        """Call `turn` with each entry's value, in its context. `in_loop` enters each loop."""
        for step, inner in by_context(entries):

            def follow(inner=inner):
                self.visit(inner, turn, in_loop)

            if step is None:
                turn(inner)
            elif isinstance(step, Loop):
                if step.counter in [loop.counter for loop in self.path.loops]:
                    raise UntraceableError("a list of layers is read within another loop")
                in_loop(step, follow)
            else:
                self.path.when(step, follow)

    def in_loop(self, loop, action):
        """Follow an action once, for all the turns of a loop."""
        try:
            with self.path.within(loop):
                action()
        except RaisedError:
            return  # that is noted, and a loop of no turns gets past it

    def _call(self, node):
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            return self._super(node)
        return self.call_with(self.evaluate(node.func), node)

    def call_with(self, function, node):
        """Call a function with the arguments of a call in the code."""
        if self.tracer.is_silent(function):
            return None
        entries = self.tracer.entries(self._list(ast.List(node.args)))
        arguments = [value for _, value in entries]
        if any(context or isinstance(value, Spread) for context, value in entries):
            arguments = [Starred(entries)]
        return self.tracer.call(function, arguments, self._keywords(node))

    def _keywords(self, node):
        keywords = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
                continue
            table = self.tracer.as_table(value)
            if table.computed or (table.rest is not None and REST in keywords):
                raise UntraceableError("keywords whose names depend on the config")
            keywords = table.entries | keywords
            if table.rest is not None:
                keywords[REST] = table.rest
        return keywords

    def _super(self, node):
        if node.args:
            return Super(*map(self.evaluate, node.args))
        return Super(self.look_up("__class__"), self.first_argument)
