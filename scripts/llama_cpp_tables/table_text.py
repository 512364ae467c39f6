"""Lays out a table as TOML, with a line for each key, tensor or condition."""

import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from ckptscope.architectures.llama_cpp.tables import Common, Entry


def table_text(table: Common | Entry, build: str) -> str:
    """Return a table's file."""
    lines = [f"# Made from llama.cpp {build} by scripts/make_llama_cpp_tables.py. Don't edit it."]
    fields = table._asdict()
    sections = {name: value for name, value in fields.items() if isinstance(value, Mapping)}
    lines += [_line(name, value) for name, value in fields.items() if name not in sections]
    for heading, section in sections.items():
        lines += ["", f"[{heading}]", *(_line(name, value) for name, value in section.items())]
    return "\n".join(lines) + "\n"


def _line(name: str, value: Any) -> str:
    key = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name)
    line = f"{key} = {_value(value)}"
    if isinstance(value, list) and len(line) > 100:
        items = textwrap.fill(_value(value)[1:-1], 96, break_on_hyphens=False)
        return f"{key} = [\n{textwrap.indent(items, '    ')},\n]"
    return line


def _value(value: Any) -> str:
    if not hasattr(value, "_fields"):
        return json.dumps(value)
    defaults = {name: json.dumps(default) for name, default in value._field_defaults.items()}
    texts = {name: json.dumps(item) for name, item in value._asdict().items()}
    stated = (f"{name} = {text}" for name, text in texts.items() if text != defaults.get(name))
    return "{ " + ", ".join(stated) + " }"
