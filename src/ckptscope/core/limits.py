"""Bounds on what a file may ask of us, set above anything real. docs/formats.md lists them."""

MAX_TENSORS = 2_000_000
MAX_HEADER_BYTES = 256 << 20  # for any one table, text or JSON document that is held in memory
MAX_DEPTH = 100
MAX_RANK = 64
MAX_ELEMENTS = 1 << 62

# Deflate reaches 1000:1. Real headers stay near 15:1, and real weights near 1:1.
MAX_INFLATION = 64
FREE_HEADER_INFLATION_BYTES = 2 << 20
FREE_ARCHIVE_INFLATION_BYTES = 256 << 20

# A few stored bytes can stand for any number of elements: an expanded or a sparse tensor.
FREE_EXPANSION_BYTES = 1 << 30
MAX_EXPANSION = 1000

# References may repeat a pickle's parts, but only so far beyond what the pickle spells out.
FREE_VISITS = 250_000
MAX_REACHED = 200_000_000  # for parts without tensors, which are not walked again


def most_expanded_bytes(stored_bytes: int) -> int:
    """Return the largest size that this many stored bytes may expand to."""
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes)
