"""Text files that people write, however their editor or shell saved them."""

import codecs

from ckptscope.sources.location import Location


def read_text(location: Location) -> str:
    data = location.read()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif data[:64].count(0) > len(data[:64]) // 3:  # UTF-16 without its mark
        text = data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    else:
        try:
            text = data.decode()
        except UnicodeError:
            text = data.decode("cp1252", "replace")
    # Joined files keep a mark at the start of each.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")
