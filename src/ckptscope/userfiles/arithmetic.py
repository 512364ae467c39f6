"""Parses and works out the arithmetic on `{i}` in a name map, such as `{i-2}` or `{2*i+1}`."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

_CHARACTERS = re.compile(r"[-+*/%()\s0-9i]{2,40}")
_OPERATORS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_LONGEST_NUMBER = 18  # digits


@dataclass(frozen=True)
class Formula:
    """A calculation with the number that `{i}` has matched. `parse_formula` makes one."""

    text: str
    tree: ast.expr

    def __str__(self) -> str:
        return f"{{{self.text}}}"

    @property
    def has_inverse(self) -> bool:
        """Whether it only scales and shifts, so that each result comes from one number."""
        if self.text.count("i") > 1 or "//" in self.text or "%" in self.text:
            return False
        try:
            first, second, third = (_value(self.tree, Fraction(number)) for number in range(3))
        except ZeroDivisionError:
            return False
        return third - second == second - first != 0

    def result(self, digits: str) -> str | None:
        """Return what it makes of a number; None unless that is whole, and not negative."""
        if not _is_number(digits):
            return None
        try:
            return _as_index(_value(self.tree, Fraction(int(digits))))
        except ZeroDivisionError:
            return None

    def argument(self, digits: str) -> str | None:
        """Return the number that gives this result, or None. `has_inverse` must hold."""
        if not _is_number(digits):
            return None
        shift = _value(self.tree, Fraction(0))
        scale = _value(self.tree, Fraction(1)) - shift
        return _as_index((int(digits) - shift) / scale)


def parse_formula(text: str) -> Formula | None:
    """Parse the text between two braces. Return None if it is not a formula."""
    if not _CHARACTERS.fullmatch(text) or "i" not in text:
        return None
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return None
    if not isinstance(tree, ast.BinOp) or not _is_arithmetic(tree):
        return None
    return Formula(text, tree)


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Name("i") | ast.Constant(int()):
            return True
        case ast.BinOp(left, operation, right):
            return type(operation) in _OPERATORS and _is_arithmetic(left) and _is_arithmetic(right)
    return False


def _value(node: ast.expr, index: Fraction) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.BinOp(left, operation, right):
            return Fraction(_OPERATORS[type(operation)](_value(left, index), _value(right, index)))
    return index


def _is_number(digits: str) -> bool:
    return digits.isdecimal() and len(digits) <= _LONGEST_NUMBER


def _as_index(number: Fraction) -> str | None:
    if number < 0 or number.denominator != 1:
        return None
    return str(number.numerator)
