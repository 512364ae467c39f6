"""Lets a result print itself, in a terminal and in a notebook."""

from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

Result = TypeVar("Result")


def viewable(result: type[Result]) -> type[Result]:
    """Gives the class `str`, a short `repr` and HTML.

    The views are looked up by name when first used, so no command pays for them or depends on them.
    """

    def method(view: str) -> Callable[[object], str]:
        return lambda self: str(getattr(import_module("ckptscope.views.results"), view)(self))

    for name, view in (
        ("__str__", "as_text"),
        ("__repr__", "as_summary"),
        ("_repr_html_", "as_html"),
        ("to_markdown", "as_markdown"),
    ):
        setattr(result, name, method(view))
    return result
