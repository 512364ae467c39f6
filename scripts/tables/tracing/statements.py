"""Follows the statements of one call of a function."""

import ast
import importlib
from contextlib import suppress

from tables.tracing import terms
from tables.tracing.expressions import Expressions
from tables.tracing.loops import carry_variables
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    CHANGING_METHODS,
    Choice,
    Instance,
    Items,
    Lost,
    Symbolic,
    Table,
    Tensor,
    UntraceableError,
    or_else,
)

# What makes the rest of a block be passed over. They are kept among the locals.
_JUMPS = ("#returned", "#broke", "#continued")


class Frame(Expressions):
    """One call of a function.

    Attributes:
        is_constructor: Whether to note a statement that can't be followed, and go on. Elsewhere
            the whole call is given up, which matters only if its result is used.
    """

    is_constructor = False

    def result_of(self, body):
        """Follow a function's body, and return what it returns."""
        self.variables.values |= dict.fromkeys(_JUMPS, False)
        self.run(body)
        return or_else(self.variables.read("#result"), None)

    def run(self, statements):
        """Follow some statements, as far as no jump passes them over."""
        for position, statement in enumerate(statements):
            before = self._jumps()
            self._execute(statement)
            if not all(map(terms.are_same, before, self._jumps())):
                rest = statements[position + 1 :]
                self.path.when(self._goes_on(), lambda rest=rest: self.run(rest))
                return

    def _jumps(self):
        return [self.variables.read(name) for name in _JUMPS]

    def _goes_on(self):
        goes_on = True
        for jump in self._jumps():
            if isinstance(jump, Lost | Choice):
                raise UntraceableError("a loop is left early")
            goes_on = terms.both(goes_on, terms.negate(self.path.decide(jump)))
        return goes_on

    def _execute(self, node):
        try:
            with self.path.retracting():
                self._handler_of(node)(node)
        except UntraceableError as error:
            if not self.is_constructor:
                raise
            self.path.give_up(f"{error}, in `{ast.unparse(node).splitlines()[0]}`")

    def _handler_of(self, node):
        handler = getattr(self, f"_run_{type(node).__name__.lower()}", None)
        if handler is None:
            raise UntraceableError(f"a statement of the kind {type(node).__name__}")
        return handler

    def _or_lost(self, node):
        try:
            with self.path.retracting():
                return self.evaluate(node)
        except UntraceableError as error:
            return Lost(f"{error}, in `{ast.unparse(node)[:100]}`")

    def _run_pass(self, node):
        pass

    def _run_expr(self, node):
        self.evaluate(node.value)

    def _run_assign(self, node):
        value = self._or_lost(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_annassign(self, node):
        if node.value:
            self.assign(node.target, self._or_lost(node.value))

    def _run_augassign(self, node):
        current = self.evaluate(node.target)
        is_list = isinstance(current, Items | Instance)
        if is_list and isinstance(node.op, ast.Add):
            extend = self.tracer.attribute(current, "extend")
            self.tracer.call(extend, [self.evaluate(node.value)])
        else:
            self.assign(node.target, self._or_lost(ast.BinOp(node.target, node.op, node.value)))

    def _run_delete(self, node):
        for target in node.targets:
            self.assign(target, ABSENT)

    def _run_return(self, node):
        self.variables.write(self.path, "#result", node.value and self._or_lost(node.value))
        self.variables.write(self.path, "#returned", True)

    def _run_break(self, node):
        self.variables.write(self.path, "#broke", True)

    def _run_continue(self, node):
        self.variables.write(self.path, "#continued", True)

    def _run_raise(self, node):
        self.path.refuse()

    def _run_assert(self, node):
        self.path.when(terms.negate(self.condition(node.test)), self.path.refuse)

    def _run_if(self, node):
        condition = self.tracer.truth(self._or_lost(node.test))
        self.path.branch(condition, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _run_with(self, node):
        self.run(node.body)  # such as `torch.no_grad()`, which changes no shape

    def _run_try(self, node):
        """Follow only what tries a package that may not be installed, and so does without it."""
        if not isinstance(node.body[0], ast.Import | ast.ImportFrom):
            raise UntraceableError("a statement that catches errors")
        try:
            self._handler_of(node.body[0])(node.body[0])
        except UntraceableError:
            self.run(node.handlers[0].body)
        else:
            self.run(node.body[1:] + node.orelse)

    def _run_functiondef(self, node):
        self.variables.write(self.path, node.name, self._lambda(node))

    def _run_import(self, node):
        for alias in node.names:
            module = self._module(alias.name if alias.asname else alias.name.partition(".")[0])
            self.variables.values[alias.asname or module.__name__] = module

    def _run_importfrom(self, node):
        module = self._module("." * node.level + (node.module or ""))
        for alias in node.names:
            self.variables.values[alias.asname or alias.name] = getattr(module, alias.name)

    def _module(self, name):
        with suppress(ImportError):
            return importlib.import_module(name, self.module["__package__"])
        raise UntraceableError(f"{name} is not installed")

    def _run_for(self, node):
        if node.orelse:
            raise UntraceableError("a loop with an `else`")
        flags = self.variables.values
        outer_jumps = {name: flags[name] for name in _JUMPS[1:]}

        def body(value):
            self.assign(node.target, value)
            self.run(node.body)

        def turn(value):
            flags["#continued"] = False
            self.path.when(self._goes_on(), lambda: body(value))

        def in_loop(loop, action):
            carry_variables(self, node, loop, lambda: self.in_loop(loop, action))
            self._goes_on()

        try:
            self.visit(self.tracer.turns(self.evaluate(node.iter)), turn, in_loop)
        finally:
            flags |= outer_jumps

    def assign(self, target, value):
        """Give a value to a name, an attribute, an item or several of them."""
        match target:
            case ast.Name(name):
                self.tracer.suggest_name(value, name)
                self.variables.write(self.path, name, value)
            case ast.Attribute(owner_node, name):
                self.tracer.suggest_name(value, name)
                self._change(owner_node, lambda own: self.tracer.set_attribute(own, name, value))
            case ast.Subscript(owner_node, key_node):
                key = self.evaluate(key_node)
                self._change(owner_node, lambda owner: self.tracer.set_item(owner, key, value))
            case ast.Tuple(targets) | ast.List(targets):
                parts = self.tracer.unpacked(value, len(targets))
                for part_target, part in zip(targets, parts, strict=True):
                    self.assign(part_target, part)
            case _:
                raise UntraceableError(f"assigning to {type(target).__name__}")

    def _change(self, place, change):
        """Apply a change to what a place holds. Data can't change, so it is replaced."""

        def apply(owner):
            replacement = change(owner)
            if replacement is not None:
                self._replace(place, owner, replacement)

        self.path.each(self.evaluate(place), apply)

    def _replace(self, place, old, new):
        """Put changed data in its place, and wherever else `self` holds the same object."""
        self.assign(place, new)
        holder = getattr(self.first_argument, "attributes", None)
        if not (holder and isinstance(place, ast.Name) and isinstance(old, Term)):
            return
        for name in self.tracer.names_holding(self.first_argument, old):
            holder.write(self.path, name, new)

    def _call(self, node):
        function = node.func
        if not (isinstance(function, ast.Attribute) and function.attr in CHANGING_METHODS):
            return super()._call(node)

        def call_on(owner):
            if isinstance(owner, Items | Table | Instance | Symbolic | Tensor):
                return self.call_with(self.tracer.attribute(owner, function.attr), node)
            if isinstance(owner, Lost):
                return owner
            changed, result = self.call_with(self.tracer.changer(owner, function.attr), node)
            self._replace(function.value, owner, changed)
            return result

        return self.path.each(self.evaluate(function.value), call_on)
