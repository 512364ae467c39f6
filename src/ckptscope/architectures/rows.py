"""Evaluates an entry's control rows: conditions, loops and checks.

    ["if", condition, rows]            and further rows for when it doesn't hold
    ["for", counter, count, rows]      or "backwards", which counts down
    ["refuse", condition]              the library raises; with no condition, on getting here
    ["needs", formula]                 the library works this out, and raises if it fails
    ["unknown", class]                 what the class does here is not known

`skeleton.py` has the rows that hold tensors.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.formulas import Scope, Variables, settings_text

Row = Sequence[Any]


def walk(
    rows: Sequence[Row], scope: Scope, variables: Variables | None = None, condition: str = ""
) -> Iterator[tuple[Row, Variables]]:
    """Yield each non-control row every time that a config reaches it, with the loops' counters.

    Args:
        rows: Those of a block.
        scope: For their formulas.
        variables: The counters of the loops that the block lies in.
        condition: The innermost one that the rows lie in, for messages.

    Raises:
        NotKnownError: The config reaches a gap in the tables.
        RefusedError: The library would refuse it.
    """
    variables = variables or {}
    for row in rows:
        match row:
            case ["if", test, then, *otherwise]:
                if scope.evaluate(test, variables):
                    yield from walk(then, scope, variables, test)
                elif otherwise:
                    yield from walk(otherwise[0], scope, variables, test)
            case ["for" | "backwards" as order, counter, count, body]:
                turns = scope.evaluate(f"range({count})", variables)
                for turn in turns if order == "for" else reversed(turns):
                    scope.count_step()
                    yield from walk(body, scope, {**variables, counter: turn}, condition)
            case ["refuse", test]:
                if scope.evaluate(test, variables):
                    raise _refusal(test, scope, variables)
            case ["refuse"]:
                raise _refusal(condition or "None", scope, variables)
            case ["needs", formula]:
                _work_out(formula, scope, variables)
            case ["unknown", owner]:
                raise NotKnownError(f"the tables don't cover what {owner} does with this config")
            case _:
                yield row, variables


def _work_out(formula: str, scope: Scope, variables: Variables) -> None:
    try:
        scope.evaluate(formula, variables)
    except NotKnownError:
        return  # no tensor depends on it


def _refusal(condition: str, scope: Scope, variables: Variables) -> RefusedError:
    settings = scope.settings_in(condition, variables)
    if not settings:
        return RefusedError("its class refuses it")
    if len(settings) == 1:
        return RefusedError(f"its class refuses {settings_text(settings)}")
    return RefusedError(f"its class refuses these together: {settings_text(settings)}")
