"""Lets a result print itself, in a terminal and in a notebook."""

from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

Result = TypeVar("Result")

_VIEW_BY_METHOD = {
    "__str__": "as_text",
    "__repr__": "as_summary",
    "_repr_html_": "as_html",
    "to_markdown": "as_markdown",
}


def viewable(result: type[Result]) -> type[Result]:
    """Give a result's class `str`, a short `repr`, HTML and Markdown."""
    for method, view in _VIEW_BY_METHOD.items():
        setattr(result, method, _method_calling(view))
    return result


def _method_calling(view: str) -> Callable[[object], str]:
    """Return a method that calls a function of `views.results`.

    The view is looked up by name when it is used, so no command pays for it or depends on it.
    """

    def show(self: object) -> str:
        views = import_module("ckptscope.views.results")
        return str(getattr(views, view)(self))

    return show
