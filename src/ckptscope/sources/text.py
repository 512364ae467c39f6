"""Reads a text file in whatever encoding an editor or a shell saved it."""

from typing import NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.sources.location import Location

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_ANY_NOISE = 10.0  # hashes and tensor names look like noise to a detector that expects prose


class Text(NamedTuple):
    """A file's text, and the encoding that it was in."""

    text: str
    encoding: str


def decode_text(data: bytes) -> Text | None:
    """Return the text, with Unix line ends and no byte order mark, or None if no encoding fits."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=_ANY_NOISE, preemptive_behaviour=False
    )
    # Prefer UTF-8: the detector ranks by likeness to prose, which misleads it on a short text.
    utf_8 = (own for own in matches if own.encoding == "utf_8" and "\0" not in str(own))
    best = next(utf_8, matches.best())
    if best is None:
        return None
    text = str(best).replace("\ufeff", "")  # files that were joined keep a mark for each
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\0\x1a")  # DOS ends a file with Ctrl-Z
    return Text(text, best.encoding)


def read_text(location: Location) -> Text:
    """Read a small text file.

    Raises:
        UsageError: It is not text.
    """
    text = decode_text(location.read())
    if text is None:
        raise UsageError(f"{location} is not UTF-8, UTF-16 or Windows-1252", "save it as UTF-8")
    return text
