"""Reads NumPy's arrays of objects, each a pickle in a `.npy`, which may hold a dict of weights."""

from ckptscope.formats.contents import Contents
from ckptscope.formats.pytorch.legacy import read_nested_storage
from ckptscope.formats.pytorch.storages import resolve_nothing
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.pytorch.walk import walk
from ckptscope.sources.base import Source


class ObjectArrays:
    """The arrays of objects in one file, whose imports are judged together."""

    def __init__(self, contents: Contents) -> None:
        self._unpickling = Unpickling(contents, read_nested_storage)

    def read(self, source: Source, start: int, prefix: str) -> int:
        """List what the pickle at `start` holds, and return the position where it ends."""
        pickle = self._unpickling.load(source, start)
        walk(self._unpickling, pickle, resolve_nothing, prefix)
        if pickle.damage:
            raise pickle.damage
        return pickle.end

    def finish(self) -> None:
        """Report on the file's arrays of objects as a whole."""
        self._unpickling.finish()
