"""`inspect`'s memory flags, as a request for an estimate."""

from collections.abc import Callable

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UsageError
from ckptscope.formats.gguf.types import DTYPE_BY_ID
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.memory.estimate import MemoryEstimate, MemoryRequest, RuntimeName, estimate
from ckptscope.userfiles.convert_presets import float_dtype
from ckptscope.userfiles.sizes import parse_size

_BLOCK_TYPES = {dtype.lower(): dtype for dtype in DTYPE_BY_ID.values() if dtype.kind is Kind.BLOCK}


def estimator(
    context: int | None,
    batch: int,
    runtime: RuntimeName | None,
    cache_dtype: str | None,
    memory: int | str | None,
) -> Callable[[Checkpoint], MemoryEstimate]:
    """Raises UsageError for a bad request, before any file is opened."""
    if 0 in (context, batch):
        raise UsageError("the context and the batch must be at least 1", "give a larger number")
    name = cache_dtype and cache_dtype.lower().replace("fp8", "float8_e4m3fn")
    dtype = (
        _BLOCK_TYPES.get(name) or float_dtype(name) if name else None
    )  # llama.cpp takes blocks too
    request = MemoryRequest(
        context, batch, runtime, dtype, None if memory is None else parse_size(memory)
    )
    return lambda checkpoint: estimate(request, checkpoint.model.settings, checkpoint.manifest)
