"""Writes docs/json.md from the JSON Schema, and docs/functions.md from the public docstrings.

    python scripts/make_reference.py

A test fails if either page is out of date.
"""

import ast
import inspect
import json
import re
import textwrap
from pathlib import Path

import ckptscope
from ckptscope.loading.options import Options

DOCS = Path(__file__).parents[1] / "docs"

JSON_INTRODUCTION = """\
# JSON

<!-- Written by scripts/make_reference.py. Edit schema.json, and run that. -->

With `--json`, a command prints one JSON document, on exit code 0 and on exit code 1. It is indented
in a terminal and compact in a pipe. NaN and infinity are written as the strings `"NaN"`,
`"Infinity"` and `"-Infinity"`.

[schema.json](schema.json) is their JSON Schema, with a definition for each command. The tests
validate every command's output against it. Later releases may add fields, so ignore any that you
don't know. In scripts, rely on codes and verdicts, and not on the wording of messages.

Other pages list the [codes and rules of findings](findings.md), the
[cause codes of `diff`](comparing.md#causes) and the
[warning codes of `convert`](converting.md#warnings).
"""

FUNCTIONS_INTRODUCTION = """\
# Functions

<!-- Written by scripts/make_reference.py. Edit the docstrings, and run that. -->

[Python](python.md) has examples, and describes the results and the errors. The signatures use these
names for types:

| Name | Meaning |
|---|---|
| `Target` | A `str` or a `Path`. An input can be any [target](commands.md#targets), or a URL |
| `Targets` | A `Target`, or a list of them |
| `StateDict` | A mapping of names to NumPy arrays or torch tensors |
| `NameMap` | The path of a [name map](files.md#name-maps), or a dict of old names to new names |
| `Assignments` | A dict of keys to values, or a list of `KEY=VALUE` texts |
| `Order` | `"file"`, `"name"` or `"size"` |
| `Index` | What NumPy takes between square brackets: integers, slices, or a tuple of them |
| `Array` | A NumPy array |
| `**options` | Any of the [shared options](#shared-options) |
"""


def table(columns, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, *rows)]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join(lines)


def link_to(reference):
    name = reference["$ref"].removeprefix("#/$defs/")
    return f"[{name}](#{name.lower()})"


def type_text(schema):
    if "$ref" in schema:
        return link_to(schema)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(type_text, choices))
    if "const" in schema or "enum" in schema:
        values = schema.get("enum") or [schema["const"]]
        return ", ".join(f"`{json.dumps(value)}`" for value in values)
    types = schema.get("type", "any")
    text, *others = [types] if isinstance(types, str) else types
    if "items" in schema:
        text = f"list of {type_text(schema['items'])}"
    elif "additionalProperties" in schema:
        text = f"object of {type_text(schema['additionalProperties'])}"
    return " or ".join([text, *others])


def definition_text(definition):
    paragraphs = [definition["description"]]
    if "allOf" in definition:
        parents = " and ".join(map(link_to, definition["allOf"]))
        paragraphs[0] += f" It has all the fields of {parents}."
    elif "properties" not in definition:
        paragraphs[0] += f" Type: {type_text(definition)}."
    rows = []
    for field, schema in definition.get("properties", {}).items():
        is_optional = field not in definition["required"]
        kind = type_text(schema) + (" (optional)" if is_optional else "")
        rows.append((f"`{field}`", kind, schema["description"]))
    if rows:
        paragraphs.append(table(("Field", "Type", "Meaning"), rows))
    return "\n\n".join(paragraphs)


def json_page():
    schema = json.loads((DOCS / "schema.json").read_text("utf-8"))
    commands = [reference["$ref"].removeprefix("#/$defs/") for reference in schema["anyOf"]]
    definitions = schema["$defs"]
    others = sorted(definitions.keys() - set(commands))
    parts = [JSON_INTRODUCTION.rstrip()]
    for title, names in (("Commands", commands), ("Types", others)):
        parts.append(f"## {title}")
        parts += [f"### {name}\n\n{definition_text(definitions[name])}" for name in names]
    return "\n\n".join(parts) + "\n"


def signature_of(function, name):
    """Return a signature with its types as the source spells them, and a line for each argument."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    annotations = {
        node.arg: ast.unparse(node.annotation).strip("'")
        for node in ast.walk(definition.args)
        if isinstance(node, ast.arg) and node.annotation
    }
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.append(f"**{parameter.name}")
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f" = {default_text(parameter)}"
        arguments.append(f"{parameter.name}: {annotations[parameter.name]}{default}")

    returned = ast.unparse(definition.returns).strip("'")
    ending = "" if definition.name == "__init__" else f" -> {returned}"
    one_line = f"{name}({', '.join(arguments)}){ending}"
    if len(one_line) <= 100:
        return one_line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){ending}"])


def default_text(parameter):
    if callable(parameter.default):
        return "..."
    return repr(parameter.default)


def sections_of(documented):
    """Return a docstring's opening text, and each of its sections, such as `Args`, by title."""
    opening, *rest = re.split(r"^(\w+):\n", inspect.getdoc(documented), flags=re.M)
    return opening.strip(), dict(zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True))


def entries_of(section):
    """Return the name and the text of each `name: text` entry."""
    entries = re.findall(r"^(\S[^:]*): (.*(?:\n .*)*)", section, re.M)
    return [(f"`{name}`", " ".join(text.split())) for name, text in entries]


def function_text(function, name, documented=None):
    opening, sections = sections_of(documented or function)
    parts = [f"```text\n{signature_of(function, name)}\n```", opening]
    arguments = [entry for entry in entries_of(sections.get("Args", "")) if "**" not in entry[0]]
    if arguments:
        parts.append(table(("Argument", "Meaning"), arguments))
    if "Returns" in sections:
        parts.append(f"**Returns:** {sections['Returns'].strip()}")
    if "Raises" in sections:
        parts.append(table(("Raises", "When"), entries_of(sections["Raises"])))
    return "\n\n".join(parts)


def attributes_text(cls, names):
    opening, sections = sections_of(cls)
    described = dict(entries_of(sections["Attributes"]))
    rows = [(f"`{name}`", described[f"`{name}`"]) for name in names]
    return f"{opening}\n\n{table(('Name', 'Meaning'), rows)}"


def functions_page():
    parts = [FUNCTIONS_INTRODUCTION.rstrip()]
    for name in sorted(ckptscope.__all__):
        function = getattr(ckptscope, name)
        if inspect.isfunction(function):
            parts.append(f"## {name}\n\n{function_text(function, f'ckptscope.{name}')}")

    session, checkpoint = ckptscope.Session, ckptscope.Checkpoint
    manifest = "path format files tensors totals metadata findings details state_key"
    finding = "code rule severity message hint tensors fix"
    classes = {
        "Shared options": attributes_text(Options, Options.__annotations__),
        "Session": function_text(session.__init__, "ckptscope.Session", documented=session),
        "Checkpoint": attributes_text(checkpoint, ["manifest"]),
        "Checkpoint.read": function_text(checkpoint.read, "checkpoint.read"),
        "Checkpoint.read_torch": function_text(checkpoint.read_torch, "checkpoint.read_torch"),
        "Manifest": attributes_text(ckptscope.Manifest, manifest.split()),
        "Tensor": attributes_text(ckptscope.Tensor, ["name", "dtype", "shape", "alias_of"]),
        "Finding": attributes_text(ckptscope.Finding, finding.split()),
    }
    parts += [f"## {title}\n\n{text}" for title, text in classes.items()]
    return "\n\n".join(parts) + "\n"


PAGES = {DOCS / "json.md": json_page, DOCS / "functions.md": functions_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page(), "utf-8", newline="\n")
