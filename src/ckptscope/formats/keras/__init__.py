"""Reads what Keras saves: `.keras`, `.weights.h5` with its shards, and the legacy `.h5`."""

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
WEIGHTS = "model.weights.h5"  # in a `.keras`, zipped or not


def without_output_index(name: str) -> str:
    """Return a variable's name without the `:0` that TensorFlow adds to it."""
    return name.removesuffix(":0")
