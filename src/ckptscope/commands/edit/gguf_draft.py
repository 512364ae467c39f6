"""Edits a GGUF's keys. Each keeps its type, and a new one gets the type that llama.cpp reads."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptscope.architectures.llama_cpp.tables import common_table, entry_for
from ckptscope.architectures.llama_cpp.vocabulary import TOKENS
from ckptscope.commands.edit.draft import Draft, Templates
from ckptscope.commands.edit.places import names_file
from ckptscope.commands.edit.values import (
    Typed,
    as_text,
    parsed,
    refuse_senseless_number,
    wrong_type,
)
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, plural
from ckptscope.formats.gguf.header import Header
from ckptscope.formats.gguf.types import ALIGNMENT
from ckptscope.model.settings.gguf import (
    ARCHITECTURE,
    key_of_setting,
    setting_as_shared,
    setting_as_stored,
)
from ckptscope.model.tokenizer.from_gguf import STOP_KEYS, TEMPLATE, templates_in
from ckptscope.model.tokenizer.tokenizer import DEFAULT_TEMPLATE
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location
from ckptscope.sources.overlay import Spliced

_ITEMS = re.compile(r"(?P<key>.+)\[(?P<first>\d{1,9})(\.\.(?P<last>\d{1,9}))?\]")
_TEMPLATE_NAMES = "tokenizer.chat_templates"
_TYPES_IN_THE_SPECIFICATION = {
    "general.file_type": "uint32",
    "general.quantization_version": "uint32",
    "general.base_model.count": "uint32",
    "general.dataset.count": "uint32",
    "general.sampling.top_k": "int32",
    "general.sampling.top_p": "float32",
    "general.sampling.min_p": "float32",
    "general.sampling.temp": "float32",
    "general.sampling.xtc_probability": "float32",
    "general.sampling.xtc_threshold": "float32",
    "general.sampling.penalty_last_n": "int32",
    "general.sampling.penalty_repeat": "float32",
    "general.sampling.mirostat": "int32",
    "general.sampling.mirostat_tau": "float32",
    "general.sampling.mirostat_eta": "float32",
    "general.tags": "string[]",
    "general.languages": "string[]",
}
_TEXT_KEYS = ("general.", TEMPLATE)  # any other key with such a prefix holds text


class GgufDraft(Draft):
    """A GGUF, or its splits. llama.cpp reads the keys of the first."""

    def __init__(self, files: list[Location]) -> None:
        super().__init__(files[0], files[0].parent, [file.name for file in files])
        self._path = files[0].name
        self._source = self.open(self._path)
        self._header = Header(self._source)
        self._architecture = str(self._header.get(ARCHITECTURE))

    def get(self, key: str) -> Any:
        """Return the value of one of its keys, or of a setting under its shared name."""
        header = self._header
        if key == "chat_template":
            metadata = {own: header.get(own) for own in self._template_keys()}
            if templates := templates_in(metadata):
                return Templates(templates)
        own = self._own_key(key)
        if own not in header:
            raise self.no_such_key(key, header.keys())
        if key == "eos_token_id":
            ids = list(dict.fromkeys(header.get(stop) for stop in STOP_KEYS if stop in header))
            return ids if len(ids) > 1 else ids[0]
        return setting_as_shared(key, header.get(own))

    def set(self, key: str, value: Any) -> None:
        """Give a key, some items of an array, or a setting a value."""
        if isinstance(value, Templates):
            self._set_templates(value)
        elif key == "eos_token_id" and isinstance(parsed(value), list):
            self._set_stop_tokens(parsed(value))
        elif key not in self._header and (items := _ITEMS.fullmatch(key)):
            last = int(items["last"] or items["first"])
            self._set_items(
                self._own_key(items["key"]), range(int(items["first"]), last + 1), value
            )
        else:
            self._set_key(self._own_key(key), setting_as_stored(key, value))

    def copy(self, key: str, source: Draft) -> None:
        """Take another GGUF's key as it is stored, since a token need not be valid UTF-8."""
        if isinstance(source, GgufDraft) and key in source._header:
            _refuse_layout_key(key)
            old = self._header.get(key)
            if self._header.copy(key, source._header):
                self._record_if_changed(key, old)
                return
        super().copy(key, source)

    def unset(self, key: str) -> None:
        """Remove a key. `chat_template` stands for every template."""
        keys = [self._own_key(key)]
        if key == "chat_template":
            keys = self._template_keys()
        if not any(own in self._header for own in keys):
            raise self.no_such_key(key, self._header.keys())
        for own in keys:
            self._remove(own)

    def new_files(self) -> dict[str, Source | None]:
        """Return the first file, with its new header."""
        if not self.changes:
            return {}
        self._refuse_absent_tokens()
        header = self._header
        return {self._path: Spliced(header.to_bytes(), self._source, header.data_start)}

    def _refuse_absent_tokens(self) -> None:
        """Raise UsageError for a further stop token that llama.cpp would ignore."""
        for key in STOP_KEYS[1:]:  # `check` compares the first with the embedding
            number = self._header.get(key)
            if type(number) is int and any(change.key == key for change in self.changes):
                tokens = self._header.get(TOKENS)
                if isinstance(tokens, list) and number >= len(tokens):
                    message = f"{key} would be {number}, and there are {len(tokens):,} tokens"
                    raise UsageError(message, "give the id of a token, counted from 0")

    def _own_key(self, key: str) -> str:
        """Return the file's key for a name, which may be a setting's shared one."""
        if key in self._header:
            return key
        if own := key_of_setting(key, self._architecture):
            return own
        if self._is_stray(key):
            raise self.no_such_key(key, self._header.keys())
        return key

    def _is_stray(self, key: str) -> bool:
        """Return whether a new key has no namespace, or a folder's or another architecture's."""
        namespace, _, rest = key.partition(".")
        if namespace == self._header.get(ARCHITECTURE):
            return not rest
        is_foreign = names_file(key) or namespace in common_table().architectures
        return is_foreign or not (namespace and rest)

    def _set_key(self, key: str, value: Any) -> None:
        _refuse_layout_key(key)
        old = self._header.get(key)
        type_name = self._type_for(key, value)
        new = _as_type(key, type_name, value)
        refuse_senseless_number(key, new)
        with _refusing_overflow(key, type_name, value):
            self._header.set(key, type_name, new)
        self._record_if_changed(key, old)

    def _set_items(self, key: str, indexes: range, value: Any) -> None:
        old = self._header.get(key)
        if not isinstance(old, list):
            raise UsageError(f"{self.target} has no array {clip(key)}", "set the whole key")
        if not indexes or indexes.stop > len(old):
            message = f"{key} has {plural(len(old), 'item')}, and not those that were named"
            raise UsageError(message, "count from 0, as in KEY[2] or KEY[2..5]")
        type_name = self._header.type_of(key).removesuffix("[]")
        item = _as_type(key, type_name, value)
        with _refusing_overflow(key, type_name, value):
            self._header.set_items(key, indexes, item)
        for index in indexes:
            if old[index] != item:
                self.record(self._path, f"{key}[{index}]", old[index], item)

    def _set_stop_tokens(self, ids: list[Any]) -> None:
        if not 0 < len(ids) <= len(STOP_KEYS):
            raise wrong_type("eos_token_id", "one to three ids in a GGUF", ids)
        current = self._header.get(STOP_KEYS[0])
        in_order = sorted(ids, key=lambda number: number != current)  # templates write this one
        for key, number in zip(STOP_KEYS, in_order, strict=False):
            self._set_key(key, number)
        for key in STOP_KEYS[len(ids) :]:
            self._remove(key)

    def _set_templates(self, templates: Templates) -> None:
        named = [name for name in templates if name != DEFAULT_TEMPLATE]
        values: dict[str, Any] = {f"{TEMPLATE}.{name}": templates[name] for name in named}
        if DEFAULT_TEMPLATE in templates:
            values[TEMPLATE] = templates[DEFAULT_TEMPLATE]
        if named:
            values[_TEMPLATE_NAMES] = named
        for key in self._template_keys():
            if key not in values:
                self._remove(key)
        for key, value in values.items():
            self._set_key(key, value)

    def _template_keys(self) -> list[str]:
        keys = self._header.keys()
        return [key for key in keys if key.startswith(TEMPLATE)]

    def _remove(self, key: str) -> None:
        _refuse_layout_key(key)
        if key in self._header:
            self.record(self._path, key, self._header.get(key), None)
            self._header.remove(key)

    def _record_if_changed(self, key: str, old: Any) -> None:
        new = self._header.get(key)
        if repr(new) != repr(old):
            self.record(self._path, key, old, new)

    def _type_for(self, key: str, value: Any) -> str:
        """Return the type that a key has; or that llama.cpp reads it as; or that its value has."""
        if key in self._header:
            return self._header.type_of(key)
        readings = dict(common_table().keys)
        if entry := entry_for(self._architecture):
            readings |= {f"{self._architecture}.{name}": own for name, own in entry.keys.items()}
        if key in readings:
            return readings[key].type
        if key in _TYPES_IN_THE_SPECIFICATION:
            return _TYPES_IN_THE_SPECIFICATION[key]
        if isinstance(value, Typed) and key.startswith(_TEXT_KEYS) and key != _TEMPLATE_NAMES:
            return "string"
        return _type_of_value(key, parsed(value))


def _refuse_layout_key(key: str) -> None:
    if key == ALIGNMENT or key.startswith("split."):
        message = f"{key} says where the tensors are, so it can't be edited"
        raise UsageError(message, "llama-gguf-split splits and merges a model")


def _type_of_value(key: str, value: Any) -> str:
    if isinstance(value, list) and value and not isinstance(value[0], list):
        has_fractions = any(type(item) is float for item in value)
        item_type = "float32" if has_fractions else _type_of_value(key, value[0])
        return item_type.replace("uint32", "int32") + "[]"
    if type(value) is int:
        return "uint32" if 0 <= value < 1 << 32 else "int64"
    types = {bool: "bool", float: "float32", str: "string"}
    if type(value) not in types:
        raise wrong_type(key, "text, a number, true, false or a list of one of those", value)
    return types[type(value)]


def _as_type(key: str, type_name: str, value: Any) -> Any:
    """Return a value as a type has it. Raise UsageError if it is of another kind."""
    if type_name == "string":
        return as_text(key, value)
    value = parsed(value)
    if type_name.endswith("[]") and isinstance(value, list):
        return [_as_type(key, type_name.removesuffix("[]"), item) for item in value]
    if type_name == "bool" and type(value) is bool:
        return value
    if type_name in ("float32", "float64") and type(value) in (int, float):
        return value
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if re.fullmatch(r"u?int\d+", type_name) and is_whole:
        return int(value)
    raise wrong_type(key, type_name, value)


@contextmanager
def _refusing_overflow(key: str, type_name: str, value: Any) -> Iterator[None]:
    """Turn the error of a number that its type can't hold into a message."""
    try:
        yield
    except (struct.error, OverflowError):
        raise wrong_type(key, type_name, value) from None
