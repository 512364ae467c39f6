"""A bounded pool of open files, so that a model may have more shards than a process has files."""

import os
import threading
from collections import OrderedDict

_MOST_OPEN = 64


class Descriptor:
    """An open file. It closes once neither the pool nor a reading thread holds it."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._position_lock = threading.Lock()

    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)

    def read(self, offset: int, most: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self.number, most, offset)
        with self._position_lock:
            os.lseek(self.number, offset, os.SEEK_SET)
            return os.read(self.number, most)


class DescriptorPool:
    """Keeps the files that were used last, each under its owner's key."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may release a file while the lock is held
        self._open: OrderedDict[object, Descriptor] = OrderedDict()

    def get(self, key: object, path: str) -> Descriptor:
        with self._lock:
            descriptor = self._open[key] = self._open.get(key) or Descriptor(path)
            self._open.move_to_end(key)
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
            return descriptor

    def release(self, key: object) -> None:
        with self._lock:
            self._open.pop(key, None)


POOL = DescriptorPool()
