"""Tokenizes texts and fills in chat templates, in a worker. It imports nothing of ckptscope's."""

import json
import re
import time
from collections.abc import Iterable
from typing import Any

_LONGEST_ERROR = 200

_FUEL = 1_000_000  # instructions; a real template takes a few thousand
_LONGEST_PROMPT = 1 << 20  # characters, beyond those of the conversation
_NOW = time.gmtime(1_735_732_800)  # noon on 1 January 2025
_NOT_IN_JINJA2 = ("bool", "chain", "endingwith", "lines", "split", "startingwith", "zip")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class Tokenizing:
    """The tasks of the `tokenizers` library."""

    def __init__(self) -> None:
        import tokenizers

        self._library = tokenizers

    def build(self, document: dict[str, Any], splits_special: bool) -> None:
        """Build the tokenizer that the other tasks use."""
        self._tokenizer = self._library.Tokenizer.from_str(json.dumps(document))
        self._tokenizer.no_truncation()  # as transformers turns these off for a plain call
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = splits_special

    def encode(self, texts: list[str], add_special: bool) -> list[list[int]]:
        """Return the token ids of each text."""
        encode = self._tokenizer.encode
        return [encode(text, add_special_tokens=add_special).ids for text in texts]

    def decode(self, ids: list[list[int]]) -> list[str]:
        """Return the text that each list of ids stands for."""
        return [self._tokenizer.decode(own, skip_special_tokens=False) for own in ids]


class Rendering:
    """The tasks of minijinja, which is set up as transformers sets up Jinja2."""

    def __init__(self) -> None:
        import minijinja

        self._library = minijinja
        self._refusal: str | None = None

    def syntax_error(self, template: str) -> str | None:
        """Return why a template doesn't parse, if minijinja and Jinja2 agree that it doesn't."""
        try:
            self._environment().add_template("chat", _as_plain_jinja(template))
        except self._library.TemplateError:
            return _jinja2_error(template)
        return None

    def render(self, template: str, variables: dict[str, Any]) -> dict[str, str]:
        """Return the `text` that a template gives, its own `refusal`, or minijinja's `failure`."""
        # As literals, the values are minijinja's own, and lead to no object of Python's.
        assignments = [f"{{% set {name} = {_literal(variables[name])} %}}" for name in variables]
        # The newline after a block is trimmed, and must not be the template's own.
        page = "".join(assignments) + "\n" + _as_plain_jinja(template)
        self._refusal = None
        try:
            text = self._environment().render_str(page)
        except Exception as error:
            if self._refusal is not None:
                return {"refusal": self._refusal}
            if "ran out of fuel" in str(error):
                raise ValueError("the template takes too many steps") from None
            first_line, _, _ = str(error)[:_LONGEST_ERROR].partition("\n")
            cause, _, _ = first_line.partition(" (in <")  # its line is one too high
            return {"failure": f"minijinja can't render it: {cause}"}
        if len(text) > len(page) + _LONGEST_PROMPT:
            raise ValueError("the template writes too much")
        return {"text": text}

    def _environment(self) -> Any:
        environment = self._library.Environment(
            globals={"raise_exception": self._raise_exception, "strftime_now": _strftime_now},
            filters={"tojson": _to_json},
            tests={"iterable": lambda value: isinstance(value, Iterable)},  # as none is not
            trim_blocks=True,
            lstrip_blocks=True,
            fuel=_FUEL,
            debug=False,
        )
        for name in _NOT_IN_JINJA2:  # transformers can't fill in a template that uses one
            environment.remove_filter(name)
            environment.remove_test(name)
        return environment

    def _raise_exception(self, message: object) -> None:
        self._refusal = str(message)[:_LONGEST_ERROR]
        raise ValueError(self._refusal)


def _as_plain_jinja(template: str) -> str:
    """Return a template with Jinja2's line ends, and without transformers' `generation` tag."""
    template = template.replace("\r\n", "\n").replace("\r", "\n")
    return _GENERATION_TAG.sub(r"\1with\2", template)


def _jinja2_error(template: str) -> str | None:
    import jinja2

    try:  # parsing evaluates nothing, as compiling would
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_as_plain_jinja(template))
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    return None


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value)  # no value has a null inside it


def _strftime_now(pattern: str) -> str:
    return time.strftime(pattern, _NOW)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
