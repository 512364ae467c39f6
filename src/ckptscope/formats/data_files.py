"""Locates the weights that a file keeps in files beside it, and reports those that it lacks."""

from collections import defaultdict

from ckptscope.core.errors import DamageError, NotFoundError
from ckptscope.core.formatting import clip, plural
from ckptscope.core.tensors import Address, Storage
from ckptscope.formats.contents import Contents, raw_range
from ckptscope.sources.base import Source


class DataFiles:
    """The data files of one checkpoint. Each is opened once, however many tensors lie in it.

    One that is absent is reported under `missing_code`.
    """

    def __init__(self, contents: Contents, missing_code: str) -> None:
        self._contents = contents
        self._missing_code = missing_code
        # Each of these is by location, which is a file's path as the checkpoint states it.
        self._opened: dict[str, Source | DamageError | NotFoundError] = {}
        self._needed_bytes: dict[str, int] = defaultdict(int)
        self._tensor_names: dict[str, list[str]] = defaultdict(list)

    def storage(
        self, name: str, location: str, offset: int, size: int, padded_size: int = 0
    ) -> Storage:
        """Return where a tensor's data lies. The file must hold its padding too."""
        end = offset + max(size, padded_size)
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
        self._contents.report(self._missing_code, message, error.hint, names)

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
