"""Reads the values that `--set` gives. Each gets the type of the key that it is for."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.sources.session import Session
from ckptscope.sources.text import read_text

Assignments = Mapping[str, Any] | Sequence[str]

TEMPLATE_KEYS = ("chat_template", "tokenizer.chat_template")
_BUILT_IN_TEMPLATE = re.compile(r"[\w-]+")  # llama.cpp also takes a name, such as chatml
_OR_TEXT = ("chat_template", "stop_strings", "_token")  # each may be a list, a table or a text
_NEVER_NEGATIVE = ("_eps", "_epsilon", "rope_theta", "freq_base")


class Typed(str):
    """What a user typed after `KEY=`, which may stand for a number, a list or itself."""

    def as_json(self) -> Any:
        """Return what it spells as JSON, or else the text."""
        python_words = {"True": True, "False": False, "None": None}
        try:
            return json.loads(self)
        except (ValueError, RecursionError):
            return python_words.get(self, str(self))


def assignments_of(given: Assignments, session: Session) -> list[tuple[str, Any]]:
    """Return each key with its value. A mapping's values are taken as they are.

    Raises:
        AccessError: The file after an `@` can't be read.
        UsageError: A text is not `KEY=VALUE`.
    """
    if isinstance(given, Mapping):
        return list(given.items())
    if isinstance(given, str):
        given = [given]
    return [_assignment(text, session) for text in given]


def _assignment(text: str, session: Session) -> tuple[str, Typed]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(
            f"--set {clip(text, 60)} is not KEY=VALUE", "write it as rope_theta=500000"
        )
    if value.startswith("@@"):
        value = value[1:]
    elif value.startswith("@"):
        file = session.locate(value[1:])
        value = read_text(file).text
        if not value:
            raise UsageError(f"{file} is empty", f"to remove {clip(key, 60)}, use --unset")
    typed = Typed(value)
    if key in TEMPLATE_KEYS:
        _refuse_mistaken_template(typed)
    return key, typed


def _refuse_mistaken_template(text: Typed) -> None:
    """Raise UsageError for a path or a whole config, which a loader would use as every prompt."""
    if isinstance(text.as_json(), dict):
        message = "the template that was given is a JSON document"
        raise UsageError(message, "to take a model's template, use --from FOLDER chat_template")
    if "{" not in text and not _BUILT_IN_TEMPLATE.fullmatch(text):
        message = f"{clip(text, 60)!r} is not a template, since it fills nothing in"
        raise UsageError(message, "to read one from a file, write chat_template=@FILE")


def as_text(key: str, value: Any) -> str:
    """Return a value for a place that holds only text. Raise UsageError for any other."""
    if not isinstance(value, str):
        raise wrong_type(key, "text", value)
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise UsageError(f"the value of {key} is not valid Unicode", "give it as UTF-8")
    return str(value)


def parsed(value: Any) -> Any:
    """Return a value, parsed as JSON if it was given as `KEY=VALUE`."""
    if isinstance(value, Typed):
        return value.as_json()
    return value


def fitted_to(old: Any, key: str, value: Any) -> Any:
    """Return a value for a place in a JSON file, in the type of the value that it replaces.

    Raises:
        UsageError: It is of another kind.
    """
    holds_text = isinstance(old, str) or (key.endswith("_token") and "add_" not in key)
    if isinstance(value, Typed) and holds_text and value != "null":
        return as_text(key, value)
    value = parsed(value)
    if type(old) is int and type(value) is float and value.is_integer():
        return int(value)
    is_number, was_number = (type(own) in (int, float) for own in (value, old))
    if isinstance(old, bool) and not isinstance(value, bool | None):
        raise wrong_type(key, "true or false", value)
    if was_number and not (is_number or isinstance(value, list | None)):
        raise wrong_type(key, "a number", value)
    if isinstance(old, list | dict) and isinstance(value, str) and not key.endswith(_OR_TEXT):
        raise wrong_type(key, "JSON", value)
    if key.endswith("_token_id") and value == []:  # on which `generate` raises
        raise wrong_type(key, "at least one id", value)
    refuse_senseless_number(key, value)
    if type(old) is float and is_number and abs(value) < 1 << 63:
        return float(value)
    return value


def refuse_senseless_number(key: str, value: Any) -> None:
    """Raise UsageError for a number with which a model loads, and then can't compute."""
    if type(value) is float and math.isnan(value):
        raise wrong_type(key, "a number", value)
    if type(value) in (int, float) and value < 0 and key.endswith(_NEVER_NEGATIVE):
        raise UsageError(f"{key} can't be negative", "check its sign")


def wrong_type(key: str, wanted: str, value: Any) -> UsageError:
    """Return the error for a value that a key can't have."""
    message = f"{key} takes {wanted}, and {clip(repr(value), 60)} is not that"
    return UsageError(message, "write numbers, true, false and lists as JSON does")
