"""Finds each statement of how weights are quantized: in a config, a file beside it or a header."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import clip
from ckptscope.formats.jsontext import json_object
from ckptscope.model.quantization.config_files import FILES_KEY, MLX_KEY, QUANTIZATION_KEYS

UNNAMED = "unnamed"
UNKNOWN_SCHEME = "an unknown scheme"
METHOD_KEYS = ("quant_method", "method")

_SPELLINGS = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
_WORDS_FOR_NOTHING = ("", "none", "null", "false", "{}")
_DEEPEST_PART = 6


class Statement(NamedTuple):
    """A quantization method with its options.

    Attributes:
        method: In lower case. UNNAMED if options name none, and empty where nothing is stated.
        options: As the method's library writes them.
        source: Where it stands: a path in the config, a file's name or the header.
        unknown: The method, option or conflict that keeps the weights from being decoded.
    """

    method: str
    options: Mapping[str, Any]
    source: str = ""
    unknown: str | None = None

    @property
    def name(self) -> str:
        """The method, for a message."""
        if self.method in ("", UNNAMED):
            return UNKNOWN_SCHEME
        return clip(self.method, 40)

    @property
    def is_mlx_table(self) -> bool:
        """Whether it stands where MLX keeps its settings, and looks like those."""
        has_mlx_options = "bits" in self.options or "mode" in self.options
        return self.source.endswith(MLX_KEY) and has_mlx_options

    @property
    def may_be_about_other_things(self) -> bool:
        """Whether it is only a word or a table under `quantization`, as a codec's config has."""
        if not self.source.endswith(MLX_KEY) or self.is_mlx_table:
            return False
        return "quant_method" not in self.options


NOTHING_STATED = Statement("", {})


def statements_in_config(config: Mapping[str, Any]) -> Iterator[tuple[list[str], Statement]]:
    """Yield each statement in a config, with the path of keys to the part that has it."""
    yield from _statements_in_part(config, [])
    for name, document in table_in(config, FILES_KEY).items():
        if statement := _statement_in_file(name, document):
            yield [], statement


def statements_in_header(metadata: Mapping[str, Any]) -> Iterator[Statement]:
    """Yield what a file states in its own metadata, as Nunchaku's do."""
    for key in (*QUANTIZATION_KEYS, "quant_method"):
        if statement := _statement(metadata.get(key), f"the header's {key}"):
            yield statement


def _statements_in_part(
    part: Mapping[str, Any], path: list[str]
) -> Iterator[tuple[list[str], Statement]]:
    for key in QUANTIZATION_KEYS:
        if statement := _statement(part.get(key), ".".join([*path, key])):
            yield path, statement
    if len(path) == _DEEPEST_PART:
        return
    for key, value in part.items():
        if isinstance(value, dict) and key not in (*QUANTIZATION_KEYS, FILES_KEY):
            yield from _statements_in_part(value, [*path, str(key)])


def _statement_in_file(name: str, document: object) -> Statement | None:
    if isinstance(document, dict) and isinstance(document.get("quantization"), dict):
        # ModelOpt nests its options, beside the `producer`.
        outer = {key: document[key] for key in METHOD_KEYS if key in document}
        document = {**outer, **document["quantization"]}
    return _statement(document, name)


def _statement(value: object, source: str) -> Statement | None:
    """Return what a value states: a table of options, that table as JSON, or a method's name."""
    if not value:
        return None
    if isinstance(value, dict):
        return Statement(_named_method(value), value, source)
    if options := json_table(value):
        return Statement(_named_method(options), options, source)
    if str(value).lower() in _WORDS_FOR_NOTHING:
        return None
    return Statement(method_called(value), {}, source)


def _named_method(options: Mapping[str, Any]) -> str:
    for key in METHOD_KEYS:
        if options.get(key):
            return method_called(options[key])
    return UNNAMED


def method_called(name: object) -> str:
    """Return the method that a name stands for, as `methods.toml` spells it."""
    method = str(name).lower()
    return _SPELLINGS.get(method, method)


def table_in(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the table under a key, or an empty one if the key holds anything else."""
    found = table.get(key)
    if isinstance(found, dict):
        return found
    return {}


def json_table(text: object) -> dict[str, Any]:
    """Return the JSON object in some text, or an empty table if it holds none."""
    if isinstance(text, str):
        text = text.encode(errors="replace")
    if not isinstance(text, bytes):
        return {}
    try:
        return json_object(text, "the header")
    except DamageError:
        return {}
