"""joblib's arrays, whose bytes lie between a pickle's opcodes, right after their description."""

from math import prod

from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.arrays import array_call, holds_objects, item_size
from ckptscope.formats.pytorch.records import Blob, Record, attributes_of, text_of
from ckptscope.sources.cursor import Cursor

WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"


def is_pickled_apart(wrapper: Record) -> bool:
    """Return whether a whole pickle follows the wrapper, as it does for an array of objects."""
    return holds_objects(attributes_of(wrapper)["dtype"])


def take_array(wrapper: Record, cursor: Cursor) -> Record:
    """Return the array that follows a wrapper, as NumPy would have pickled it, and pass it."""
    fields = attributes_of(wrapper)
    dtype = fields["dtype"]
    if fields.get("numpy_array_alignment_bytes") is not None:
        padding = cursor.take(1)[0]
        cursor.skip(padding)
    shape = checked_shape(fields["shape"], cursor.source)
    data = Blob(cursor.source, cursor.position, prod(shape) * item_size(dtype), is_text=False)
    cursor.skip(data.size)
    return array_call((shape, dtype, text_of(fields["order"]) == "F", data))
