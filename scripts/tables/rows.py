"""Turns a traced model into the rows of a table, which `architectures/skeleton.py` describes."""

from collections import Counter

from torch import nn

from tables.printing import count_uses, parts_of, terms_in
from tables.tracing import terms
from tables.tracing.terms import Term
from tables.tracing.values import (
    ABSENT,
    Choice,
    Entry,
    Instance,
    Loop,
    Lost,
    Spread,
    Symbolic,
    Tensor,
    by_context,
    map_choices,
)

SKIP = ("skip",)


class Blocks:
    """The blocks of one entry. Modules that have the same rows share one.

    Attributes:
        rows: Each block's, by its name.
        gaps: Why each "unknown" row is there, for whoever improves the tracer.
    """

    def __init__(self):
        self.rows = {}
        self.gaps = []
        self._names = {}
        self._taken = Counter()
        self._open = []

    def add(self, module):
        """Add a module's block, and return its name; or None if it has no rows."""
        return self._name_for(module, self._rows_of(module))

    def _name_for(self, module, rows):
        if not rows:
            return None
        if rows not in self._names:
            stem = module.cls.__name__
            self._taken[stem] += 1
            name = stem if self._taken[stem] == 1 else f"{stem} {self._taken[stem]}"
            self._names[rows], self.rows[name] = name, rows
        return self._names[rows]

    def _rows_of(self, module):
        self._open.append(module)
        rows = []
        for name, value in module.attributes.values.items():
            rows += self._member(name, value)
        if module.named:
            rows += self._within(module.named.entries, lambda pair: self._member(*pair))
        if module.numbered:
            items = self._within(module.numbered.entries, self._item)
            rows += [("list", items)] if _has_more_than_skips(items) else []
        if module.facts is not None:
            checks = self.check_rows(module.checks, self._terms_under(rows), module.cls.__name__)
            heading = (
                [("model", module.cls.__name__, *module.facts.values())] if module.facts else []
            )
            rows = [*heading, *checks, *rows]
        self._open.pop()
        return tuple(rows)

    def _terms_under(self, rows):
        """Yield the terms in some rows, and in the blocks that they name."""
        for row in rows:
            if isinstance(row, tuple) and row[:1] == ("block",):
                yield from self._terms_under(self.rows[row[2]])
            if isinstance(row, tuple):
                yield from self._terms_under(row)
            elif isinstance(row, Term):
                yield row

    def _within(self, entries, rows_for):
        rows = []
        for step, inner in by_context(entries):
            if step is None:
                rows += rows_for(inner)
            elif body := self._within(inner, rows_for):
                _add_nested(rows, step, body)
        return tuple(rows)

    def _item(self, value):
        """Return the rows for an item of a list, which takes a number even if it has no tensor."""
        if isinstance(value, Choice):
            return _either(value.condition, self._item(value.then), self._item(value.otherwise))
        if isinstance(value, Term | Spread):
            return self._gap("a layer is carried from one turn of a loop to the next")
        return self._member(None, value) or (SKIP,)

    def _member(self, name, value):
        """Return the rows for a module's attribute."""
        label = ("named", name) if isinstance(name, Term) else name
        match value:
            case Choice(condition, then, otherwise):
                return _either(condition, self._member(name, then), self._member(name, otherwise))
            case Lost(reason):
                return self._gap(reason)
            case Tensor(role=str(role)):
                return ((role, label, _shape(value)),)
            case Instance() if value in self._open:
                return self._gap("a module holds itself")
            case Instance() if issubclass(value.cls, nn.Module):
                return self._child(label, value)
            case Symbolic():
                return value.rows(label)
        return ()

    def _child(self, label, module):
        rows = self._rows_of(module)
        if not rows:
            return ()
        if len(rows) == 1 and rows[0][0] == "list" and len(rows[0]) == 2:
            return (("list", rows[0][1], label),)
        if _holds_only_parameters(module, rows):
            shapes = [(name, _shape(value)) for name, value in module.attributes.values.items()]
            flat = [part for pair in shapes if pair[1] is not terms.as_term(None) for part in pair]
            return (("layer", label, _kind_of(module.cls), *flat),)
        return (("block", label, self._name_for(module, rows)),)

    def _gap(self, reason):
        owner = self._open[-1].cls.__name__
        self.gaps.append(f"{owner}: {reason}")
        return (("unknown", owner),)

    def check_rows(self, checks, evaluated, owner):
        """Return the rows for what building asks of a config.

        Args:
            checks: As the path noted them.
            evaluated: The terms that other rows work out in any case.
            owner: The class whose checks they are.
        """
        entries = dict.fromkeys(_simplified(entry) for entry in checks)
        needed = [check.detail for _, check in entries if check.kind == "needs"]
        conditions = [_term_of(step) for c, check in entries if check.kind != "needs" for step in c]
        parts = [part for term in needed for part in parts_of(term)]
        covered = count_uses([*evaluated, *conditions, *parts])

        def is_wanted(context, check):
            if any((context[:length], check) in entries for length in range(len(context))):
                return False
            if check.kind != "needs":
                return True
            is_known = not any(term.has_unknown for term in map(_term_of, context))
            return is_known and check.detail not in covered

        def rows_for(check):
            if check.kind == "unknown":
                self.gaps.append(f"{owner}: {check.detail}")
                return [("unknown", owner)]
            return [(check.kind, *terms_in(check.detail))]

        return self._within([entry for entry in entries if is_wanted(*entry)], rows_for)


def _term_of(step):
    return terms.as_term(step.count) if isinstance(step, Loop) else step


def _simplified(entry):
    """Return a check without the loops whose counters it doesn't depend on."""
    context, check = entry
    counters = set().union(*(term.counters for term in terms_in(check.detail)))
    kept = []
    for step in reversed(context):
        if not isinstance(step, Loop) or step.counter.args[0] in counters:
            kept.insert(0, step)
            counters |= _term_of(step).counters
    return Entry(tuple(kept), check)


def _add_nested(rows, step, body):
    if isinstance(step, Loop):
        keyword = "backwards" if step.is_backwards else "for"
        rows.append((keyword, step.counter.args[0], terms.as_term(step.count), body))
    elif body == (("refuse",),):
        rows.append(("refuse", step))
    elif rows and rows[-1][0] == "if" and len(rows[-1]) == 3 and _are_opposite(rows[-1][1], step):
        _, condition, then = rows.pop()
        rows += _either(condition, then, body)
    else:
        rows.append(("if", step, body))


def _are_opposite(a, b):
    return not a.has_unknown and terms.as_condition(terms.negate(a)) is b


def _either(condition, then, otherwise):
    if then == otherwise:
        return then
    if not then:
        return (("if", terms.as_term(terms.negate(condition)), otherwise),)
    return (("if", condition, then, otherwise) if otherwise else ("if", condition, then),)


def _has_more_than_skips(rows):
    for row in rows:
        inner = {"if": row[2:], "for": row[3:], "backwards": row[3:]}.get(row[0])
        if row != SKIP and (inner is None or any(map(_has_more_than_skips, inner))):
            return True
    return False


def _holds_only_parameters(module, rows):
    def are_parameters(rows):
        return all(
            all(map(are_parameters, row[2:])) if row[0] == "if" else row[0] == "parameter"
            for row in rows
        )

    is_shared = module.facts is not None or module.named or getattr(module.cls, "is_shared", False)
    return not is_shared and are_parameters(rows)


def _shape(value):
    """Return the term for a stored tensor's shape, which is None wherever there is none."""

    def of_one(option):
        if option is ABSENT or not isinstance(option, Tensor) or option.role is None:
            return None
        return terms.unknown() if option.shape is None else terms.sequence(option.shape)

    return terms.as_term(map_choices(value, of_one))


def _kind_of(cls):
    """Return the name of torch's layer that a class is or extends, or else its own."""
    of_torch = (own for own in cls.__mro__ if own.__module__.startswith("torch.nn"))
    nearest = next(of_torch)
    return cls.__name__ if nearest is nn.Module else nearest.__name__
