"""How an output breaks with a recorded one. Added fields and reworded prose are no break."""

import csv
import re
from math import isclose

# JSON fields that hold sentences for people.
_PROSE = {
    "message", "hint", "description", "reason", "meaning", "remark", "quality", "causes",
    "checked", "not_checked", "warnings", "problems",
}  # fmt: skip
# What prose must keep: numbers, names with a dot, digit or underscore, finding codes, verdicts.
_FACT = re.compile(
    r"\[[a-z-]+\]|[\w{}]*[\d_][\w{}]*(?:[.,/][\w{}]+)*|\w+(?:[./][\w{}]+)+"
    r"|^(?:PASS|WARN|FAIL|identical|equivalent|different|verified|failed)\b",
    re.M,
)
_LIBRARY_VERSION = re.compile(r"(?<=onnx )\d+\.\d+\.\d+")


def lost_facts(old, new):
    """The facts of the text `old` that the text `new` lacks."""
    old, new = (set(_FACT.findall(_LIBRARY_VERSION.sub("", text))) for text in (old, new))
    return sorted(old - new)


def json_breaks(old, new, path=""):
    """Yields each place where `new` doesn't say what `old` did."""
    key = path.rpartition(".")[2]
    if key == "findings" and isinstance(new, list):  # a further note changes no verdict
        yield from _finding_breaks(old, new, path)
    elif key in _PROSE and type(old) is type(new) and isinstance(old, str | list):
        old_text, new_text = (item if type(item) is str else "\n".join(item) for item in (old, new))
        if (lost := lost_facts(old_text, new_text)) or (old and not new):
            yield f"{path} lost {lost or old}"
    elif isinstance(old, dict) and isinstance(new, dict):
        yield from (f"{path}.{name} is gone" for name in old if name not in new)
        for name in old.keys() & new.keys():
            yield from json_breaks(old[name], new[name], f"{path}.{name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, items in enumerate(zip(old, new, strict=True)):
            yield from json_breaks(*items, f"{path}.{position}")
    elif not _is_same_value(old, new):
        yield f"{path} was {old!r}, and is {new!r}"


def _finding_breaks(old, new, path):
    added = list(new)
    for finding in old:
        kept = [item for item in added if not any(json_breaks(finding, item))]
        if kept:
            added.remove(kept[0])
        else:
            yield f"{path} lost {finding}"
    yield from (f"{path} gained {item}" for item in added if item["severity"] != "note")


def _is_same_value(old, new):
    if type(old) is float is type(new):  # sums depend on the order that a processor adds in
        return isclose(old, new, rel_tol=1e-5, abs_tol=1e-12)
    return type(old) is type(new) and old == new


def csv_breaks(old, new):
    """Columns may be added after the recorded ones."""
    old, new = (list(csv.reader(text.splitlines())) for text in (old, new))
    width = len(old[0])
    return list(json_breaks(old, [row[:width] for row in new]))
