"""Locates the weights that an ONNX model keeps in files beside it."""

import re
from collections.abc import Iterator
from math import prod

from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import Contents
from ckptscope.formats.data_files import DataFiles

_LONGEST_NUMBER = 19  # digits
_PREPACKED_RANGE = re.compile(r"\|([0-9]{1,19});([0-9]{1,19});")


class ExternalData(DataFiles):
    """The data files of one model."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, "missing-external-data")

    def locate(self, name: str, keys: dict[str, str], dtype: DType, shape: Shape) -> Storage:
        """Return where a tensor's data lies, given the keys of its `external_data`."""
        location = keys.get("location", "")
        offset = _number(keys.get("offset", "0"))
        length = _number(keys.get("length", "0"))  # 0 where it is not stated
        size = dtype.bytes_for(prod(shape))
        if offset is None or length is None or 0 < length < size:
            self._contents.flag("malformed", "an impossible external range", name)
            return Storage(Address(location), 0, size, missing=size)
        size = size or length  # a dtype that we don't know gives no size
        storage = self.storage(name, location, offset, size, padded_size=length)
        for key, value in keys.items():
            if key.startswith("prepacked_"):
                self._contents.prepacked += _prepacked(storage.address, value)
        return storage


def _prepacked(address: Address, listed: str) -> Iterator[Storage]:
    """Yield the ranges that ONNX Runtime lists as `KEY|OFFSET;LENGTH;CHECKSUM|...`."""
    for offset, length in _PREPACKED_RANGE.findall(listed):
        yield Storage(address, int(offset), int(length))


def _number(text: str) -> int | None:
    if text.isascii() and text.isdigit() and len(text) <= _LONGEST_NUMBER:
        return int(text)
    return None
