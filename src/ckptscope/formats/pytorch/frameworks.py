"""The arrays of JAX, MLX and Paddle, each of which pickles itself around one of NumPy's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.tensors import Tensor
from ckptscope.formats.pytorch.arrays import Embedded, array_call, numpy_function
from ckptscope.formats.pytorch.records import Record, fields_of, text_of
from ckptscope.sources.base import Source

_NUMPY_FUNCTIONS = ("_reconstruct", "_frombuffer")
_MLX_UINT16 = 2  # in MLX's numbering of its dtypes


class _Wrapped(NamedTuple):
    array: Any
    uint16_is_bfloat16: bool = False  # which NumPy lacks


def array_of(record: Record, embedded: Embedded, within: Source) -> Tensor | None:
    """Return the tensor of a NumPy array, or of an array that wraps one; else None."""
    unwrap = _WRAPPERS.get(record.name)
    if unwrap is None:
        is_numpy = numpy_function(record) in _NUMPY_FUNCTIONS
        return embedded.array(record, within) if is_numpy else None
    array, uint16_is_bfloat16 = unwrap(record)
    if type(array) is not Record:
        return None
    tensor = embedded.array(array, within, owner=record)
    if tensor and tensor.dtype == "uint16" and uint16_is_bfloat16:
        return tensor._replace(dtype=DTYPES["bfloat16"])
    return tensor


def _jax_array(record: Record) -> _Wrapped:
    """JAX passes NumPy's function, its arguments, and then the array's state."""
    return _Wrapped(array_call(record.args[2]))


def _mlx_array(record: Record) -> _Wrapped:
    """MLX's state is the array, in newer releases with the number of MLX's own dtype."""
    if type(record.state) is not tuple:
        return _Wrapped(record.state)
    array, dtype_number = record.state
    return _Wrapped(array, uint16_is_bfloat16=dtype_number != _MLX_UINT16)


def _paddle_tensor(record: Record) -> _Wrapped:
    """This is how `pickle.dump` saves one. Paddle has no uint16."""
    return _Wrapped(record.args[0], uint16_is_bfloat16=True)


def _paddle_dense_tensor(record: Record) -> _Wrapped:
    """`paddle.save` writes a static graph's tensor as `eval("data", {"data": array})`."""
    if len(record.args) != 2 or text_of(record.args[0]) != "data":
        return _Wrapped(None)
    return _Wrapped(fields_of(record.args[1]).get("data"), uint16_is_bfloat16=True)


_WRAPPERS: dict[str, Callable[[Record], _Wrapped]] = {
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "mlx.core.array": _mlx_array,
    "paddle.base.dygraph.math_op_patch._rebuild_tensor": _paddle_tensor,
    "builtins.eval": _paddle_dense_tensor,
}
