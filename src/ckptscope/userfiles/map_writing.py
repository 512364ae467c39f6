"""Writes a name map that gives the same links between tensors as `diff` found."""

import json
import re
from collections.abc import Iterable, Sequence

from ckptscope.userfiles.generalising import generalise
from ckptscope.userfiles.placeholders import join_choices
from ckptscope.userfiles.renames import Link

# What a map would read as a wildcard, a separator, a comment or a quotation mark.
_MAP_SYNTAX = re.compile(r"""[*{}|]|->|\s#|^[#\s"']|[\s"']$""")


def map_text(
    links: Sequence[Link], others: Iterable[str], comments: Iterable[str], suffix: str
) -> str:
    """Return the text of a map that gives these links in few rules.

    Args:
        links: What the map must do. `can_write` must hold for each.
        others: The old names that it must leave alone.
        comments: Its opening lines. JSON has no place for them.
        suffix: That of its file, which may ask for JSON or TOML.
    """
    rules = generalise(links, others)
    if not rules:  # an empty map is refused, so this one restates a name
        rules = list(links[:1])
    table = {join_choices(rule.old): _new_side(rule) for rule in rules}
    if suffix == ".json":
        return json.dumps(table, indent=2) + "\n"

    lines = [f"# {_on_one_line(comment)}" for comment in comments]
    for old, new in table.items():
        if suffix == ".toml":
            lines.append(f"{_toml_string(old)} = {_toml_string(new)}")
        else:
            lines.append(f"{old} -> {new}")
    return "".join(f"{line}\n" for line in lines)


def can_write(link: Link) -> bool:
    """Return whether a link's names would read back from a map as they are."""
    for name in (*link.old, *link.new):
        if not name or not name.isprintable() or _MAP_SYNTAX.search(name):
            return False
        if link.steps and "," in name:  # in braces, it would part two names
            return False
    return True


def _new_side(rule: Link) -> str:
    return " | ".join([join_choices(rule.new), *map(str, rule.steps)])


def _toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _on_one_line(text: str) -> str:
    if text.isprintable():
        return text
    return text.encode("unicode_escape").decode()
