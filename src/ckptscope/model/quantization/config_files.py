"""Reads the files in which a quantizer states its settings apart from `config.json`."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import Companions

MLX_KEY = "quantization"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", MLX_KEY)  # in a model's config
FILES_KEY = "quantizer_files"

_FILES_OF_ANY_SCHEME = ("quantize_config.json", "quantization_config.json")
# Each of these is read only if a tensor's name ends so, since a remote file costs a request.
_FILES_BY_ENDING = {"qweight": "quant_config.json", "weight_scale": "hf_quant_config.json"}


def with_quantizer_config(
    config: Mapping[str, Any], tensors: Sequence[Tensor], companions: Companions
) -> Mapping[str, Any]:
    """Return a model's config, with the quantizer's own files by name under `FILES_KEY`.

    A file that only repeats the config's `quantization_config` is left out.

    Raises:
        AccessError: Such a file can't be fetched.
        DamageError: It is not a JSON object.
    """
    files = {}
    for name in _files_to_read(tensors):
        document = companions.json(name)
        if document and document != config.get("quantization_config"):
            files[name] = document
    if not files:
        return config
    return {**config, FILES_KEY: files}


def _files_to_read(tensors: Sequence[Tensor]) -> list[str]:
    dtypes = set(map(attrgetter("dtype"), tensors))
    code_dtypes = set(filter(may_hold_codes, dtypes))
    if not code_dtypes or tensors[0].graph:
        return []
    if not any(len(tensor.shape) > 1 and tensor.dtype in code_dtypes for tensor in tensors):
        return []

    files = list(_FILES_OF_ANY_SCHEME)
    for ending, name in _FILES_BY_ENDING.items():
        if any(tensor.name.endswith(ending) for tensor in tensors):
            files.append(name)
    return files


def may_hold_codes(dtype: DType) -> bool:
    """Return whether quantized weights are ever stored in a type."""
    if dtype.kind is Kind.FLOAT:
        return dtype.bits <= 8
    return dtype.kind in (Kind.INT, Kind.UINT) and dtype.bits < 64
