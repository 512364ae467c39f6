"""Weights that an ONNX model keeps in files beside it."""

from collections import defaultdict
from math import prod

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import DamageError, NotFoundError
from ckptscope.core.formatting import clip, plural
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import Contents, raw_range
from ckptscope.sources.base import Source


class ExternalData:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._opened: dict[str, Source | DamageError | NotFoundError] = {}
        self._needed: dict[str, int] = defaultdict(int)
        self._users: dict[str, list[str]] = defaultdict(list)

    def storage(self, name: str, keys: dict[str, str], dtype: DType, shape: Shape) -> Storage:
        location, size = keys.get("location", ""), dtype.bytes_for(prod(shape))
        offset, length = (_number(keys.get(key, "0")) for key in ("offset", "length"))
        if offset is None or length is None or 0 < length < size:
            self._contents.flag("malformed", "an impossible external range", name)
            return Storage(Address(location), 0, size, missing=size)
        size = size or length
        self._needed[location] = max(self._needed[location], offset + max(size, length))
        self._users[location].append(name)
        source = self._open(location)
        if isinstance(source, Source):
            return raw_range(source, offset, size)
        return Storage(Address(location), offset, size, missing=size)

    def report(self) -> None:
        contents = self._contents
        for location, opened in self._opened.items():
            needed, users = self._needed[location], self._users[location]
            if isinstance(opened, DamageError):
                contents.findings.append(opened.finding._replace(tensors=tuple(users)))
            elif isinstance(opened, NotFoundError):
                message = (
                    f"{contents.label} keeps {plural(len(users), 'tensor')} in {clip(location)}, "
                    f"which is missing and must have {needed:,} bytes"
                )
                contents.report("missing-external-data", message, opened.hint, users)
            elif needed > opened.size:
                from ckptscope.formats.lookalikes import stand_in

                if impostor := stand_in(opened):
                    contents.findings.append(
                        impostor.error(opened).finding._replace(tensors=tuple(users))
                    )
                else:
                    contents.report_cut(opened, needed)

    def _open(self, location: str) -> Source | DamageError | NotFoundError:
        if location not in self._opened:
            try:
                source = self._opened[location] = self._contents.open_sibling(location)
                self._contents.keep(source)
            except (DamageError, NotFoundError) as error:
                self._opened[location] = error
        return self._opened[location]


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
