"""Text, however an editor or a shell saved it."""

from typing import NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.sources.location import Location

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_ANY_MESS = 10.0  # hashes and tensor names look like noise to a detector that expects prose


class Text(NamedTuple):
    text: str
    encoding: str


def decode_text(data: bytes) -> Text | None:
    """The text with Unix line ends and no byte order mark; None if no encoding fits."""
    from charset_normalizer import from_bytes

    found = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=_ANY_MESS, preemptive_behaviour=False
    ).best()
    if found is None:
        return None
    # Files that were joined keep a mark at the start of each, and DOS ends a file with Ctrl-Z.
    text = str(found).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return Text(text.rstrip("\0\x1a"), found.encoding)


def read_text(location: Location) -> Text:
    """Raises UsageError where the file is no text."""
    found = decode_text(location.read())
    if found is None:
        raise UsageError(f"{location} is not UTF-8, UTF-16 or Windows-1252", "save it as UTF-8")
    return found
