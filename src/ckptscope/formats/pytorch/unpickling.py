"""Loads the pickles of one file, and gathers what they have in common."""

from collections.abc import Callable
from typing import Any

from ckptscope.core.errors import over_limit
from ckptscope.formats.contents import Contents
from ckptscope.formats.pytorch.embedded import Embedded
from ckptscope.formats.pytorch.imports import Imports
from ckptscope.formats.pytorch.opaque import OpaqueBytes
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import Record, bytes_of
from ckptscope.formats.pytorch.script_code import ScriptClass
from ckptscope.sources.base import Source

# A plain pickle holds a storage as a call of this, on the bytes of a whole legacy file.
LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_DEEPEST_NESTING = 3

# Given such a file and the position where it starts, returns its storage.
NestedReader = Callable[["Unpickling", Source, int], Any]


class Unpickling:
    """The reading of one file, which may hold any number of pickles.

    Attributes:
        contents: Where their tensors, metadata and findings go.
        imports: The names that they would import.
        embedded: The arrays and bytes that lie inside them.
        opaque: Their byte strings that belong to no tensor.
        find_script_class: Gives what a TorchScript class declares; None where its code is missing.
    """

    def __init__(self, contents: Contents, read_nested: NestedReader) -> None:
        self.contents = contents
        self.imports = Imports()
        self.embedded = Embedded(contents)
        self.opaque = OpaqueBytes(contents, self.embedded)
        self.find_script_class: Callable[[str], ScriptClass | None] = lambda class_name: None
        self._read_nested = read_nested
        self._nested_storages: dict[Record, Any] = {}
        self._nesting = 0

    def load(self, source: Source, start: int = 0, repeats: bool = False) -> Pickle:
        """Interpret the pickle at `start`, and note its imports. `repeats` is as for `Pickle`."""
        pickle = Pickle(source, start, repeats)
        if repeats and pickle.damage:  # the shortcut may be to blame
            pickle = Pickle(source, start)
        self.imports.add(pickle)
        if LOAD_FROM_BYTES in pickle.globals:
            self._load_nested_storages(pickle)
        return pickle

    def load_whole(self, source: Source, start: int = 0) -> Pickle:
        """Load a pickle that is of no use in part, and raise DamageError if it is damaged."""
        pickle = self.load(source, start)
        if pickle.damage:
            raise pickle.damage
        return pickle

    def nested_storage(self, call: Record, within: Source) -> Any:
        """Return the storage of a `LOAD_FROM_BYTES` call; None where it can't be read."""
        if call in self._nested_storages:
            return self._nested_storages[call]
        data = bytes_of(call.args[0])
        if data is None:
            return None
        if self._nesting >= _DEEPEST_NESTING:
            raise over_limit(within, f"pickles nested more than {_DEEPEST_NESTING} deep")
        self._nested_storages[call] = None  # so that damage is met only once
        self._nesting += 1
        try:
            source, start = self.embedded.open(data, within)
            self._nested_storages[call] = self._read_nested(self, source, start)
        finally:
            self._nesting -= 1
        return self._nested_storages[call]

    def finish(self) -> None:
        """Report what only the whole file shows: its imports, and bytes that may be weights."""
        self.imports.report(self.contents)
        self.opaque.report()

    def _load_nested_storages(self, pickle: Pickle) -> None:
        """Load each one, used or not: torch unpickles them all, and without restriction."""
        for call in pickle.calls:
            if call.name == LOAD_FROM_BYTES and call.args:
                with self.contents.surviving_damage():
                    self.nested_storage(call, pickle.source)
