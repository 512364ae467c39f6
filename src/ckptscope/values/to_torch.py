"""Values as a torch tensor."""

from typing import Any

import numpy as np

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError, missing_package
from ckptscope.values.excerpts import Index, read_index
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import bits_dtype, is_native


def read_torch(values: Values, index: Index | None, name: str) -> Any:
    """Types of under eight bits, which torch can't compute with, are widened exactly."""
    try:
        import torch
    except ImportError:
        raise missing_package("read_torch needs torch", "torch") from None
    dtype = values.dtype
    if dtype.kind is Kind.STRING:
        raise UndecodableError("torch has no tensors of strings", "use `read` for a NumPy array")
    array = read_index(values, index, name)
    if dtype.bits < 8:
        wider = {Kind.FLOAT: np.float32, Kind.INT: np.int8, Kind.UINT: np.uint8}[dtype.kind]
        return torch.from_numpy(array.astype(wider))
    if dtype == "complex32":
        return torch.from_numpy(array).to(torch.complex32)
    if is_native(dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(bits_dtype(dtype))).view(getattr(torch, dtype))
