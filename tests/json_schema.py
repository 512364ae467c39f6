"""Validates a command's JSON against docs/schema.json, and refuses any field that it lacks."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

from ckptscope.cli.names import COMMANDS

SCHEMA = json.loads((Path(__file__).parents[1] / "docs/schema.json").read_text("utf-8"))
DEFINITIONS = SCHEMA["$defs"]


def with_inherited_fields(definition):
    """Return an object's definition with the fields of its `allOf` written out."""
    properties = dict(definition.get("properties", {}))
    required = list(definition.get("required", []))
    for reference in definition.get("allOf", []):
        parent = with_inherited_fields(DEFINITIONS[reference["$ref"].removeprefix("#/$defs/")])
        properties |= parent["properties"]
        required += parent["required"]
    others = definition.get("additionalProperties", False)
    fields = {"properties": properties, "required": required, "additionalProperties": others}
    return {"type": "object", **fields}


def closed(definition):
    """The published schema allows new fields. Ours must all be in it."""
    if definition.get("type") == "object":
        return with_inherited_fields(definition)
    return definition


@cache
def validator_of(command):
    definitions = {name: closed(definition) for name, definition in DEFINITIONS.items()}
    return Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{command}"})


def validate_output(arguments, document):
    command = arguments[0] if arguments[0] in COMMANDS else "inspect"
    validator_of({"browse": "tree"}.get(command, command)).validate(document)
