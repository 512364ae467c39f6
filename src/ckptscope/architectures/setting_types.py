"""Checks whether a setting's value has the type that its class demands, such as `int | None`."""

import ast
from functools import cache

_PLAIN: dict[str, type | tuple[type, ...]] = {
    "bool": bool,
    "dict": dict,
    "float": float,
    "list": (list, tuple),  # a file has no tuples, so one of these is a default
    "str": str,
    "tuple": tuple,
}
_WORDS = {
    "None": "null",
    "bool": "true or false",
    "dict": "an object",
    "float": "a number with a decimal point",
    "int": "a whole number",
    "list": "a list",
    "str": "a string",
}


def has_type(value: object, type_text: str) -> bool:
    """Return whether a value has a type. As in transformers, 5 is not a float, nor true an int."""
    return type_text == "any" or _matches(value, _parse(type_text))


def type_in_words(type_text: str) -> str:
    """Return a type as a person would say it, such as `a whole number or null`."""
    words = [word for option in _options(_parse(type_text)) if (word := _word_for(option))]
    return " or ".join(dict.fromkeys(words)) or "what no file can state"


def _word_for(node: ast.expr) -> str:
    match node:
        case ast.Subscript(ast.Name("list"), item):
            return f"a list, each item {type_in_words(ast.unparse(item))}"
        case ast.Subscript(ast.Name(name)) | ast.Name(name):
            return _WORDS.get(name, "")
    return _WORDS.get(ast.unparse(node), ast.unparse(node))


def _options(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return _options(node.left) + _options(node.right)
    return [node]


def _matches(value: object, node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, _, right):
            return _matches(value, left) or _matches(value, right)
        case ast.Name("any"):
            return True
        case ast.Name("int"):
            return type(value) is int
        case ast.Name(name):
            return isinstance(value, _PLAIN.get(name, ()))
        case ast.Subscript(ast.Name("list"), item_type):
            return isinstance(value, list | tuple) and all(_matches(v, item_type) for v in value)
        case ast.Subscript(ast.Name("dict"), ast.Tuple([key_type, item_type])):
            if not isinstance(value, dict):
                return False
            return all(_matches(k, key_type) and _matches(v, item_type) for k, v in value.items())
    literal = ast.literal_eval(node)
    return type(value) is type(literal) and value == literal


@cache
def _parse(type_text: str) -> ast.expr:
    return ast.parse(type_text, mode="eval").body
