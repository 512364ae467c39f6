"""Finds the key that each value stands under, in text of any syntax.

The text may be a command line, a repr, an environment, YAML or JSON. One may be a string within
another, and any may be cut short, so it is searched for keys and never parsed as a whole.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Extent = tuple[int, int]  # a start and an end in a text

_LONGEST_VALUE = 8192  # bounds the search for a value's end
_LONGEST_WORD = 1024  # of a value without quotes, which may hold many other keys
_MOST_LEVELS = 8  # of a dotted key, which keeps its innermost ones

_NAME = r"[\w.-]{1,80}"
_QUOTE = r"""\\{0,15}["']"""  # each string around it doubles the backslashes
_STRING_START = rf"[bru]?{_QUOTE}"
_NEXT_ARGUMENT = rf"(?:(?:{_QUOTE})?,\s*|[ \t]*\\?\n\s*(?:- )?|[ \t]+)"
_LOGIN_OPTION = rf"""(?:{_STRING_START})?(?:--|https?:)[^\s"'\\]+{_NEXT_ARGUMENT}"""
_KEYS = (
    rf"""(?:^|(?<=["']))(?P<indent>[ \t]*(?:- )?)(?P<yaml>{_NAME}):(?:[ \t]+|$)""",
    rf"(?<![\w.-])(?P<assigned>{_NAME})(?:{_QUOTE}\]?)?[ \t]*[:=](?!=)[ \t]*",
    rf"(?<![\w.-])(?P<flag>--?[A-Za-z][\w.-]{{0,80}}){_NEXT_ARGUMENT}",
    rf"\bwandb(?:\.|{_NEXT_ARGUMENT}(?:{_STRING_START})?)(?P<login>login)"
    rf"(?:(?=\()|{_NEXT_ARGUMENT}(?:{_LOGIN_OPTION})*)",
    # The first of a pair: quoted, or in either of YAML's styles.
    rf"(?:[(\[]\s*{_STRING_START}|\[|- - )(?!wandb\b)(?P<paired>{_NAME})"
    rf"(?:(?:{_QUOTE})?,\s*|[ \t]*\n\s*- )",
    # An item of a list has no key of its own.
    rf"""(?:[(\[,]\s*(?={_STRING_START}[^"']*["']\s*[,\])]|{_NAME}/)|^[ \t]*- (?!- ))(?P<item>)""",
)
_KEY = re.compile("|".join(_KEYS), re.MULTILINE)

_QUOTED = re.compile(
    r"""[bru]?(?P<quote>\\{0,15}["'])(?P<value>.*?)(?:(?<!\\)(?P=quote)|\Z)""", re.DOTALL
)
_REST_OF_LINE = re.compile(r"""(?:(?!["'][,}\])]).)*""")
_WORD = re.compile(r"""(?:(?:Basic|Bearer|Token) )?(?:[^\s"',;&]+|[,;&](?![\w.-]+[=:]))*+""")
_OPENING = re.compile(r"(?:[A-Za-z_][\w.]{0,80})?[(\[{]")  # also of a call, as in `SecretStr(`
_BRACKET = re.compile(r"[(\[{}\])]")
_BLOCK_START = re.compile(r"(?:[|>][+-]?)?[ \t]*\n\s*")
_ESCAPED_SPACE = re.compile(r"(?<!\\)\\+[nrt]")

# W&B, OmegaConf and pydantic keep a setting's value one level down, under such a name.
_WRAPPERS = frozenset({"value", "_value", "_val", "_content", "default", "_secret_value"})


@dataclass(frozen=True)
class KeyedValue:
    """A value in a text, and the dotted key that it stands under."""

    key: str
    start: int
    end: int
    is_nested: bool  # it holds other values: in brackets, or in an indented block


def joined_key(parent: str, name: str) -> str:
    """Return the dotted key of a value within another."""
    levels = [level for level in f"{parent}.{name}".split(".") if level and level not in _WRAPPERS]
    return ".".join(levels[-_MOST_LEVELS:])


def keyed_values(key: str, text: str) -> Iterator[KeyedValue]:
    """Yield each value in a text that has a key of its own, in order.

    Args:
        key: The key of the text as a whole.
        text: Any text.
    """
    text = _ESCAPED_SPACE.sub(_unescape_in_place, text)
    closings = _closing_brackets(text)
    parents = [KeyedValue(key, 0, len(text) + 1, is_nested=True)]
    stated_name = ""
    for match in _KEY.finditer(text):
        while parents[-1].end <= match.start():
            parents.pop()
        name = match[match.lastindex or 0]
        if name == "value" and stated_name:  # as in {"name": "HF_TOKEN", "value": "..."}
            name = stated_name
        value = _value_after(match, joined_key(parents[-1].key, name), closings)
        if value.is_nested:
            parents.append(value)
        stated_name = ""
        if name in ("name", "key") and not value.is_nested:
            stated_name = text[value.start : value.end]
        if value.end > value.start:
            yield value


def replace_extents(text: str, extents: Iterable[Extent], replacement: str) -> str:
    """Return the text with each extent replaced. Those that overlap are replaced as one."""
    pieces: list[str] = []
    position = 0
    for start, end in sorted(extents):
        if not pieces or start >= position:
            pieces += [text[position:start], replacement]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _unescape_in_place(escape: re.Match[str]) -> str:
    """Return the white space that an escape stands for, padded so that no position moves."""
    if escape[0].endswith("n"):
        return "\n".rjust(len(escape[0]))
    return " " * len(escape[0])


def _closing_brackets(text: str) -> dict[int, int]:
    """Return where each pair of brackets ends, by where its contents start."""
    closings = {}
    unclosed = []
    for bracket in _BRACKET.finditer(text):
        if bracket[0] in "([{":
            unclosed.append(bracket.end())
        elif unclosed:
            closings[unclosed.pop()] = bracket.end()
    return closings


def _value_after(match: re.Match[str], key: str, closings: dict[int, int]) -> KeyedValue:
    """Return the value that follows a match of `_KEY`."""
    text = match.string
    start = match.end()
    limit = start + _LONGEST_VALUE
    quoted = _QUOTED.match(text, start, limit)
    if quoted:
        return KeyedValue(key, quoted.start("value"), quoted.end("value"), is_nested=False)

    block = _BLOCK_START.match(text, start, limit)
    if block and match["yaml"]:
        return KeyedValue(key, block.end(), _end_of_block(match), is_nested=True)

    end = _end_of_bare_value(match)
    opening = _OPENING.match(text, start, limit)
    if opening:
        closing = closings.get(opening.end(), len(text))
        return KeyedValue(key, start, max(closing, end), is_nested=True)
    return KeyedValue(key, start, end, is_nested=False)


def _end_of_bare_value(match: re.Match[str]) -> int:
    """Return where a value without quotes ends: in YAML with its line, and else with its word."""
    pattern = _WORD
    if match["yaml"]:
        pattern = _REST_OF_LINE
    value = pattern.match(match.string, match.end(), match.end() + _LONGEST_WORD)
    assert value  # both match an empty text
    return match.end() + len(value[0].rstrip(" \t\r,;)]}\\"))


def _end_of_block(match: re.Match[str]) -> int:
    """Return where the lines that are indented under a YAML key end."""
    indent = len(match["indent"])
    lines = re.compile(rf".*(?:\s*\n {{{indent}}}(?:[ \t]|- ).*)*")
    block = lines.match(match.string, match.end(), match.end() + _LONGEST_VALUE)
    assert block  # it matches an empty text
    return block.end()
