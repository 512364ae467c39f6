"""Edits the metadata in a safetensors header, or in those of all the shards of one model."""

import json
from typing import Any

from ckptscope.commands.edit.draft import Draft
from ckptscope.commands.edit.values import as_text
from ckptscope.core.errors import UsageError
from ckptscope.formats.jsontext import json_object
from ckptscope.formats.safetensors.reader import MAX_HEADER
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.names import CONFIG, is_named_as_index
from ckptscope.model.settings.gguf import is_shared_name
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location
from ckptscope.sources.overlay import Spliced

_METADATA = "__metadata__"
_LENGTH_BYTES = 8

_FORMATS = ("pt", "tf", "flax", "mlx", "np", "paddle")


class _Header:
    """One file's header, with its metadata apart from its tensors."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._length = int.from_bytes(source.read_at(0, _LENGTH_BYTES), "little")
        text = source.read_at(_LENGTH_BYTES, self._length).rstrip(b"\0 ")
        self._tensors = json_object(text, source)
        self.metadata: dict[str, Any] = self._tensors.pop(_METADATA, None) or {}
        self._as_read = dict(self.metadata)

    def new_file(self) -> Source | None:
        """Return the file with its new header; None if nothing has changed."""
        if self.metadata == self._as_read:
            return None
        header = {_METADATA: self.metadata} if self.metadata else {}
        text = json.dumps(header | self._tensors, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        if len(text) > MAX_HEADER:
            message = f"the header of {self._source} would be longer than safetensors allows"
            raise UsageError(message, "keep so long a text in a file beside it")
        start = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        return Spliced(start, self._source, _LENGTH_BYTES + self._length)


class SafetensorsDraft(Draft):
    """A safetensors file; or shards, with their index first if they have one."""

    def __init__(self, files: list[Location]) -> None:
        super().__init__(files[0], files[0].parent, [file.name for file in files])
        shards = [path for path in self.members if not is_named_as_index(path)]
        self._headers = {path: _Header(self.open(path)) for path in shards}

    def get(self, key: str) -> Any:
        """Return a key's text, from the first shard that has it."""
        for header in self._headers.values():
            if key in header.metadata:
                return header.metadata[key]
        keys = (own for header in self._headers.values() for own in header.metadata)
        raise self.no_such_key(key, keys)

    def set(self, key: str, value: Any) -> None:
        """Give a key a text, in each shard."""
        key, text = as_text("a key", key), as_text(key, value)
        if key == "format" and text not in _FORMATS:
            message = f"format names a framework, and loaders know none that is called {text!r}"
            raise UsageError(message, f"give one of {', '.join(_FORMATS)}")
        self._refuse_setting(key)
        for path, header in self._headers.items():
            if header.metadata.get(key) != text:
                self.record(path, key, header.metadata.get(key), text)
                header.metadata[key] = text

    def unset(self, key: str) -> None:
        """Remove a key from each shard."""
        self.get(key)
        for path, header in self._headers.items():
            if key in header.metadata:
                self.record(path, key, header.metadata.pop(key), None)

    def new_files(self) -> dict[str, Source | None]:
        """Return each shard whose header has changed."""
        new = {path: header.new_file() for path, header in self._headers.items()}
        return {path: source for path, source in new.items() if source}

    def _refuse_setting(self, key: str) -> None:
        """Raise UsageError for a new key that a loader looks for in the files beside these."""
        is_new = all(key not in header.metadata for header in self._headers.values())
        if is_new and is_shared_name(key) and Companions(self.target).has(CONFIG):
            message = f"{key} is a setting of the model, which no loader takes from a header"
            raise UsageError(message, f"edit its folder, {self.folder}")
