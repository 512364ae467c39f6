"""What all the pickles of one file share."""

from collections.abc import Callable
from typing import Any

from ckptscope.core.errors import over_limit
from ckptscope.formats.contents import Contents
from ckptscope.formats.pytorch.arrays import Embedded, payload
from ckptscope.formats.pytorch.imports import Imports
from ckptscope.formats.pytorch.opaque import OpaqueBytes
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import Blob, Record
from ckptscope.sources.base import Source


class Unpickling:
    def __init__(self, contents: Contents, read_nested: Callable[["Unpickling", Source, int], Any]):
        self.contents = contents
        self.imports = Imports()
        self.embedded = Embedded(contents)
        self.opaque = OpaqueBytes(contents, self.embedded)
        self.script_parameters: Callable[[str], set[str] | None] = lambda name: None
        self._read_nested = read_nested
        self._nested: dict[int, Any] = {}
        self._nesting = 0

    def load(self, source: Source, start: int = 0, repeats: bool = False) -> Pickle:
        pickle = Pickle(source, start, repeats)
        if repeats and pickle.damage:  # the shortcut may be to blame
            pickle = Pickle(source, start)
        self.imports.add(pickle)
        if "torch.storage._load_from_bytes" in pickle.globals:
            # torch unpickles these bytes without restriction, whether or not anything uses them.
            for call in pickle.calls:
                if call.name == "torch.storage._load_from_bytes" and call.args:
                    with self.contents.surviving_damage():
                        self.nested_storage(call, payload(call.args[0]), source)
        return pickle

    def finish(self) -> None:
        """Report what only the whole file shows: its imports, and bytes that may be weights."""
        self.imports.report(self.contents)
        self.opaque.report()

    def nested_storage(self, call: Record, data: bytes | Blob | None, within: Source) -> Any:
        """The storage that a plain pickle holds as the bytes of a whole legacy file."""
        if data is not None and id(call) not in self._nested:
            if self._nesting > 2:
                raise over_limit(within, "pickles within pickles within pickles")
            self._nested[id(call)] = call, None
            self._nesting += 1
            try:
                self._nested[id(call)] = (
                    call,
                    self._read_nested(self, *self.embedded.open(data, within)),
                )
            finally:
                self._nesting -= 1
        return self._nested.get(id(call), (call, None))[1]
