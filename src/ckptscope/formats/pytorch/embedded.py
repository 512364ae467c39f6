"""Makes tensors of the arrays whose data lies inside a pickle: NumPy's, JAX's, MLX's, Paddle's."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, is_numpy_text
from ckptscope.core.shapes import Shape, column_major, permutation
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.pytorch.arrays import (
    ArrayParts,
    array_parts,
    array_record,
    has_fields,
    is_big_endian,
    known_dtype,
    numpy_function,
    type_name,
)
from ckptscope.formats.pytorch.records import Blob, Record, bytes_of, fields_of, text_of
from ckptscope.formats.unread import unknown_array, unread_data
from ckptscope.sources.base import Memory, Slice, Source
from ckptscope.sources.decoded import Decoded, Latin1Decoder

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8
_NUMPY_FUNCTIONS = ("_reconstruct", "_frombuffer")
_MLX_UINT16 = 2  # in MLX's numbering of its dtypes


class Embedded:
    """The data that lies within one file's pickles, with an address for each piece."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._arrays: dict[Record, Tensor | None] = {}  # so that tied arrays share an address

    def open(
        self, data: bytes | Blob, within: Source, size: int | None = None
    ) -> tuple[Source, int]:
        """Return a source, and the position from which its bytes are the data.

        Knowing the `size` saves a pass over bytes that are kept as text.
        """
        if isinstance(data, Blob) and not data.is_text:
            return Slice(data.source, 0, data.offset + data.size), data.offset
        openers = self._contents.openers
        address = within.address._replace(embedded=len(openers))
        if isinstance(data, bytes):
            openers[address] = partial(Memory, address, data)
        else:
            text = data.open()
            if size is None or size > text.size:
                size = _count_characters(text)
            openers[address] = partial(Decoded, address, size, Latin1Decoder(text))
        return openers[address](), 0

    def locate(self, data: bytes | Blob, within: Source) -> Storage:
        """Return where data lies, as it was written, without reading it."""
        if isinstance(data, Blob):
            return Storage(data.source.address, data.offset, data.size)
        source, start = self.open(data, within)
        return Storage(source.address, start, len(data))

    def array(self, record: Record, within: Source) -> Tensor | None:
        """Return the tensor of a NumPy array, or of another framework's array that wraps one.

        An array that can't be decoded gives a stand-in. One of objects, text or dates gives None,
        as does a record that is not an array.
        """
        unwrap = _UNWRAPPERS.get(record.name)
        if unwrap is None:
            if numpy_function(record) not in _NUMPY_FUNCTIONS:
                return None
            return self._numpy_array(record, record, within)
        array, uint16_is_bfloat16 = unwrap(record)
        if type(array) is not Record:
            return None
        tensor = self._numpy_array(array, record, within)
        if tensor and tensor.dtype == "uint16" and uint16_is_bfloat16:
            return tensor._replace(dtype=DTYPES["bfloat16"])
        return tensor

    def _numpy_array(self, array: Record, owner: Record, within: Source) -> Tensor | None:
        """Return an array's tensor, made only once for its `owner`, the record in the pickle."""
        if owner not in self._arrays:
            parts = array_parts(array)
            if parts is None:
                return None
            self._arrays[owner] = self._make_tensor(parts, within)
        return self._arrays[owner]

    def _make_tensor(self, parts: ArrayParts, within: Source) -> Tensor | None:
        dtype = known_dtype(type_name(parts.dtype))
        if dtype is None:
            return self._make_stand_in(parts, within)
        data = _required_data(parts)
        shape, strides = _layout(parts, within)
        size = dtype.bytes_for(prod(shape))
        source, start = self.open(data, within, size)
        if source.size - start != size:
            raise ValueError("an array whose shape disagrees with its data")
        storage = Storage(source.address, start, size, big_endian=is_big_endian(parts.dtype))
        return Tensor("", dtype, shape, storage, strides=strides)

    def _make_stand_in(self, parts: ArrayParts, within: Source) -> Tensor | None:
        """Return a stand-in for an array that we don't decode, unless it holds no numbers."""
        if _are_python_floats(parts.data):
            shape = checked_shape(parts.dimensions, within)
            return unread_data("floats kept as Python objects", shape=shape)
        name = type_name(parts.dtype)
        if type(parts.data) is list or is_numpy_text(name):
            return None
        data = _required_data(parts)
        shape, _ = _layout(parts, within)
        storage = self.locate(data, within)
        if has_fields(parts.dtype):
            return unread_data("records", storage, shape)
        return unknown_array(name, storage, shape)


def _count_characters(text: Source) -> int:
    return sum(len(chunk.translate(None, _CONTINUATION_BYTES)) for chunk in text.chunks())


def _required_data(parts: ArrayParts) -> bytes | Blob:
    data = bytes_of(parts.data)
    if data is None:
        raise ValueError("an array without its data")
    return data


def _are_python_floats(data: Any) -> bool:
    return type(data) is list and len(data) > 1 and all(type(item) is float for item in data)


def _layout(parts: ArrayParts, within: Source) -> tuple[Shape, Shape | None]:
    """Return an array's shape, and its strides unless they are row-major."""
    shape = checked_shape(parts.dimensions, within)
    if parts.axes is not None:
        return _transposed_layout(shape, checked_shape(parts.axes, within))
    if parts.is_fortran:
        return shape, column_major(shape)
    return shape, None


def _transposed_layout(stored_shape: Shape, axes: Shape) -> tuple[Shape, Shape]:
    if sorted(axes) != list(range(len(stored_shape))):
        raise ValueError("an array with impossible axes")
    (window,) = permutation(stored_shape, axes).windows
    return window.shape, window.strides


class _Unwrapped(NamedTuple):
    """The NumPy array that another framework pickles inside its own."""

    array: Any
    uint16_is_bfloat16: bool = False  # which NumPy lacks


def _unwrap_jax(record: Record) -> _Unwrapped:
    """Unwrap a call that is given NumPy's function, its arguments, and then the array's state."""
    return _Unwrapped(array_record(record.args[2]))


def _unwrap_mlx(record: Record) -> _Unwrapped:
    """Unwrap a state that is the array, in newer releases with the number of MLX's own dtype."""
    if type(record.state) is not tuple:
        return _Unwrapped(record.state)
    array, dtype_number = record.state
    return _Unwrapped(array, uint16_is_bfloat16=dtype_number != _MLX_UINT16)


def _unwrap_paddle(record: Record) -> _Unwrapped:
    """Unwrap a tensor as `pickle.dump` saves it. Paddle has no uint16."""
    return _Unwrapped(record.args[0], uint16_is_bfloat16=True)


def _unwrap_paddle_static(record: Record) -> _Unwrapped:
    """Unwrap a static graph's tensor, which is saved as `eval("data", {"data": array})`."""
    if len(record.args) != 2 or text_of(record.args[0]) != "data":
        return _Unwrapped(None)
    return _Unwrapped(fields_of(record.args[1]).get("data"), uint16_is_bfloat16=True)


_UNWRAPPERS: dict[str, Callable[[Record], _Unwrapped]] = {
    "jax._src.array._reconstruct_array": _unwrap_jax,
    "jax._src.device_array.reconstruct_device_array": _unwrap_jax,
    "mlx.core.array": _unwrap_mlx,
    "paddle.base.dygraph.math_op_patch._rebuild_tensor": _unwrap_paddle,
    "builtins.eval": _unwrap_paddle_static,
}
