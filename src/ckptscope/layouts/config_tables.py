"""Lists the tensors of a config's model from the architecture tables, as a save would have them."""

from collections import Counter
from math import prod
from typing import Any

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.configs import Config, named_classes
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.lookup import full_config, model_class
from ckptscope.architectures.overrides import BUFFER_DTYPES
from ckptscope.core.dtypes import DTYPES, FLOAT32, DType, Kind
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Address, Encoding, Role, Storage, Tensor

_TORCH_SYNONYMS = {"half": "float16", "float": "float32", "double": "float64"}


def tensors_from_tables(stated: dict[str, Any], label: str) -> list[Tensor]:
    """Return the tensors that a config describes. They hold nothing, and tied ones share a storage.

    Raises:
        NotKnownError: The tables don't cover it.
        RefusedError: Its library would refuse it.
    """
    config = full_config(stated)
    chosen = model_class(config)
    if not chosen.is_certain:
        raise NotKnownError(f"the tables have no {clip(named_classes(stated)[0], 60)}")
    architecture = Architecture(config, chosen.name)
    float_dtype = _float_dtype(config)

    tensors = []
    storages: dict[tuple[str, int], Storage] = {}
    pieces: Counter[str] = Counter()  # one of the model's tensors may be saved as several
    for name, (expected, origin) in architecture.as_saved().items():
        if expected.shape is None:
            raise NotKnownError(f"the tables lack the shape of {clip(name)}")
        dtype, role = float_dtype, Role.WEIGHT
        if expected.is_buffer:
            dtype, role = _buffer_dtype(name, float_dtype), Role.BUFFER

        identity = (architecture.ties.get(origin, origin), pieces[origin])
        pieces[origin] += 1
        if identity not in storages:
            address = Address(label, embedded=len(storages))
            size = dtype.bytes_for(prod(expected.shape))
            storages[identity] = Storage(address, 0, size, encoding=Encoding.ABSENT)
        tensors.append(Tensor(name, dtype, expected.shape, storages[identity], role=role))
    return tensors


def _float_dtype(config: Config) -> DType:
    """Return the type that a config states for its weights; or float32, as torch builds them."""
    name = str(config.get("dtype"))
    dtype = DTYPES.get(_TORCH_SYNONYMS.get(name, name))
    return dtype if dtype and dtype.kind is Kind.FLOAT else FLOAT32


def _buffer_dtype(name: str, float_dtype: DType) -> DType:
    for dtype, endings in BUFFER_DTYPES.items():
        if name.endswith(endings):
            return DTYPES[dtype]
    return float_dtype
