"""Keeps track of the conditions and loops that the traced code is in."""

import ast
from contextlib import contextmanager
from typing import NamedTuple

from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import Choice, Entry, Loop, Lost, RaisedError, UntraceableError, choose

_COUNTERS = "ijklmn"


class Check(NamedTuple):
    """Something that a config must get past.

    Attributes:
        kind: "refuse", if getting there is an error; "unknown", if it is not known what happens
            there; or "needs", if a formula is worked out there that may fail.
        detail: The formula; or why it is not known.
    """

    kind: str
    detail: object = None


class Path:
    """Where the tracer is, and what that implies.

    Attributes:
        context: The conditions and loops that it is in.
        owner: The model or config that is being built, whose `checks` are added to.
    """

    def __init__(self):
        self.context = ()
        self.owner = None
        self._truths = {}
        self._constants = {}
        self._refused = {}

    @property
    def loops(self):
        """The loops that it is in."""
        return [step for step in self.context if isinstance(step, Loop)]

    def new_loop(self, count):
        """Return a loop whose counter no loop around it has."""
        taken = {loop.counter for loop in self.loops}
        free = [counter for counter in map(terms.counter, _COUNTERS) if counter not in taken]
        if not free:
            raise UntraceableError("loops are nested too deeply")
        return Loop(free[0], count)

    @contextmanager
    def _moved_to(self, context):
        """Be in another context for a while. What is learnt there is forgotten afterwards."""
        saved = self.context, self._truths, self._constants
        self.context = context
        try:
            yield
        finally:
            self.context, self._truths, self._constants = saved

    @contextmanager
    def within(self, step):
        """Enter a loop, or take a condition to hold."""
        with self._moved_to((*self.context, step)):
            if isinstance(step, Term):
                self._truths, self._constants = dict(self._truths), dict(self._constants)
                self._learn(step, True)
            yield

    @contextmanager
    def back_at(self, birth):
        """Leave the conditions and loops that something made in `birth` doesn't lie in."""
        entered = self.since(birth)
        with self._moved_to(tuple(step for step in self.context if step not in entered)):
            self._truths, self._constants = {}, {}
            for step in self.context:
                if isinstance(step, Term):
                    self._learn(step, True)
            yield

    def outside_loops(self, birth):
        """Leave the loops entered since `birth`, unless a condition in them has a counter."""
        entered = self.since(birth)
        if any(isinstance(step, Term) and step.counters for step in entered):
            return self._moved_to(self.context)
        loops = [step for step in entered if isinstance(step, Loop)]
        return self._moved_to(tuple(step for step in self.context if step not in loops))

    @contextmanager
    def retracting(self):
        """Take back the checks that some code makes, if it turns out that it can't be followed."""
        checks = self.owner.checks
        count = len(checks)
        try:
            yield
        except UntraceableError:
            checks[count:] = [entry for entry in checks[count:] if entry.value.kind != "needs"]
            raise

    def _learn(self, condition, truth):
        if condition.has_unknown:  # two such terms look alike, and may differ
            return
        self._truths[condition] = truth
        if condition.op == "not":
            self._learn(condition.args[0], not truth)
        elif condition.op == ("and" if truth else "or"):
            for part in condition.args:
                self._learn(part, truth)
        elif truth and condition.op in (ast.Eq, ast.Is) and condition.args[1].op == "constant":
            self._constants[condition.args[0]] = condition.args[1].args[0]

    def decide(self, condition):
        """Return a condition's truth if the path settles it, and otherwise what is left of it."""
        condition = terms.as_condition(terms.as_data(condition))
        if not isinstance(condition, Term):
            return condition
        if condition in self._truths:
            return self._truths[condition]
        if condition.op == "not":
            return terms.as_condition(terms.negate(self.decide(condition.args[0])))
        if condition.op in ("and", "or"):
            first, second = map(self.decide, condition.args)
            if not isinstance(second, Term):
                return second if second is (condition.op == "or") else first
            return (terms.both if condition.op == "and" else terms.either)(first, second)
        if condition.op in (ast.Eq, ast.Is, ast.In) and condition.args[0] in self._constants:
            left, right = condition.args
            return terms.binary(condition.op, self._constants[left], right)
        return condition

    def resolve(self, value):
        """Return a value without the choices that the path settles."""
        while isinstance(value, Choice) or terms.is_term(value, "if"):
            condition, then, otherwise = _parts(value)
            truth = self.decide(condition)
            if isinstance(truth, Term):
                break
            value = then if truth else otherwise
        return value

    def branch(self, condition, then, otherwise):
        """Follow both of two actions, each under its condition, and return one of their results."""
        condition = self.decide(condition)
        if not isinstance(condition, Term):
            return then() if condition else otherwise()
        results = []
        for step, action in ((condition, then), (terms.negate(condition), otherwise)):
            try:
                with self.within(terms.as_condition(step)):
                    if not self._is_refused():
                        results.append(action())
            except RaisedError:
                continue
        if not results:
            raise RaisedError
        return choose(condition, results[0], results[-1])

    def when(self, condition, action):
        """Follow an action under a condition."""
        self.branch(condition, action, lambda: None)

    def each(self, value, action):
        """Follow an action for each thing that a value may be."""
        value = self.resolve(value)
        if not isinstance(value, Choice):
            return action(value)
        return self.branch(
            value.condition,
            lambda: self.each(value.then, action),
            lambda: self.each(value.otherwise, action),
        )

    def since(self, birth):
        """Return the part of the context that something made in `birth` doesn't lie in."""
        return tuple(step for step in self.context if not any(step is old for old in birth))

    def written(self, old, new, birth):
        """Return what a variable made in `birth` holds, once it is given a new value here."""
        steps = self.since(birth)
        if any(isinstance(step, Loop) for step in steps):
            return Lost("it is set in a loop")
        return _write(Path(), old, new, steps)

    def refuse(self):
        """Note that the code raises here, and stop following it."""
        if not self._is_refused():
            self._add(Check("refuse"))
            if not any(isinstance(step, Term) and step.has_unknown for step in self.context):
                self._refused.setdefault(self.owner, []).append(set(self.context))
        raise RaisedError

    def _is_refused(self):
        """Return whether no config gets here, since the code raised on the way."""
        here = set(self.context)
        return any(refused <= here for refused in self._refused.get(self.owner, ()))

    def give_up(self, reason):
        """Note that it is not known what the code does here."""
        self._add(Check("unknown", reason))

    def need(self, value):
        """Note that a value is worked out here, which fails for some configs, and return it."""
        if isinstance(value, Term) and not value.has_unknown:
            self._add(Check("needs", value))
        return value

    def _add(self, check):
        self.owner.checks.append(Entry(self.since(self.owner.birth), check))


def _parts(choice):
    if isinstance(choice, Choice):
        return choice.condition, choice.then, choice.otherwise
    return tuple(map(terms.as_data, choice.args))


def _write(path, old, new, conditions):
    """Return the value that is `new` if all the conditions hold, and otherwise `old`."""
    if not conditions:
        return new
    first, *rest = conditions
    with path.within(first):
        then = _write(path, path.resolve(old), new, rest)
    with path.within(terms.as_condition(terms.negate(first))):
        otherwise = path.resolve(old)
    return choose(first, then, otherwise)
