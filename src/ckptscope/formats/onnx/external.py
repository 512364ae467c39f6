"""Locates the weights that an ONNX model keeps in files beside it, and reports those it lacks."""

from collections import defaultdict
from math import prod

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import DamageError, NotFoundError
from ckptscope.core.formatting import clip, plural
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import Contents, raw_range
from ckptscope.sources.base import Source

_LONGEST_NUMBER = 19  # digits


class ExternalData:
    """The data files of one model. Each is opened once, however many tensors lie in it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        # Each of these is by location, which is a file's path as the model states it.
        self._opened: dict[str, Source | DamageError | NotFoundError] = {}
        self._needed_bytes: dict[str, int] = defaultdict(int)
        self._tensor_names: dict[str, list[str]] = defaultdict(list)

    def storage(self, name: str, keys: dict[str, str], dtype: DType, shape: Shape) -> Storage:
        """Return where a tensor's data lies, given the keys of its `external_data`."""
        location = keys.get("location", "")
        offset = _number(keys.get("offset", "0"))
        length = _number(keys.get("length", "0"))  # 0 where it is not stated
        size = dtype.bytes_for(prod(shape))
        if offset is None or length is None or 0 < length < size:
            self._contents.flag("malformed", "an impossible external range", name)
            return Storage(Address(location), 0, size, missing=size)
        size = size or length  # a dtype that we don't know gives no size
        end = offset + max(size, length)
        self._needed_bytes[location] = max(self._needed_bytes[location], end)
        self._tensor_names[location].append(name)
        source = self._open(location)
        if isinstance(source, Source):
            return raw_range(source, offset, size)
        return Storage(Address(location), offset, size, missing=size)

    def report(self) -> None:
        """Report each file that is damaged, missing or too short. Call it once all is listed."""
        for location, opened in self._opened.items():
            if isinstance(opened, DamageError):
                self._report_damage(location, opened)
            elif isinstance(opened, NotFoundError):
                self._report_missing(location, opened)
            elif opened.size < self._needed_bytes[location]:
                self._report_short(location, opened)

    def _report_damage(self, location: str, error: DamageError) -> None:
        names = tuple(self._tensor_names[location])
        self._contents.findings.append(error.finding._replace(tensors=names))

    def _report_missing(self, location: str, error: NotFoundError) -> None:
        names = self._tensor_names[location]
        message = (
            f"{self._contents.label} keeps {plural(len(names), 'tensor')} in {clip(location)}, "
            f"which is missing and must have {self._needed_bytes[location]:,} bytes"
        )
        self._contents.report("missing-external-data", message, error.hint, names)

    def _report_short(self, location: str, source: Source) -> None:
        from ckptscope.formats.lookalikes import stand_in

        if found := stand_in(source):
            self._report_damage(location, found.error(source))
        else:
            self._contents.report_cut(source, self._needed_bytes[location])

    def _open(self, location: str) -> Source | DamageError | NotFoundError:
        """Return the file at a location, or else why it can't be opened."""
        if location not in self._opened:
            try:
                source = self._contents.open_sibling(location)
            except (DamageError, NotFoundError) as error:
                self._opened[location] = error
            else:
                self._contents.keep(source)
                self._opened[location] = source
        return self._opened[location]


def _number(text: str) -> int | None:
    if text.isascii() and text.isdigit() and len(text) <= _LONGEST_NUMBER:
        return int(text)
    return None
