"""Lists the tensors of a config's model from the architecture tables, as a save would have them."""

from collections import Counter
from math import prod
from typing import Any

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.configs import Config, named_classes
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.lookup import full_config, model_class
from ckptscope.architectures.overrides import BUFFER_DTYPES
from ckptscope.architectures.skeleton import Expected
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
    ties = _ties_on_disk(architecture, stated)

    tensors = []
    storages: dict[tuple[str, int], Storage] = {}
    pieces: Counter[str] = Counter()  # one of the model's tensors may be saved as several
    for name, (expected, origin) in _in_order_of_modules(architecture):
        if expected.shape is None:
            raise NotKnownError(f"the tables lack the shape of {clip(name)}")
        dtype, role = float_dtype, Role.WEIGHT
        if expected.is_buffer:
            dtype, role = _buffer_dtype(name, float_dtype), Role.BUFFER

        identity = (ties.get(origin, origin), pieces[origin])
        pieces[origin] += 1
        if identity not in storages:
            address = Address(label, embedded=len(storages))
            size = dtype.bytes_for(prod(expected.shape))
            storages[identity] = Storage(address, 0, size, encoding=Encoding.ABSENT)
        tensors.append(Tensor(name, dtype, expected.shape, storages[identity], role=role))
    return tensors


def _in_order_of_modules(architecture: Architecture) -> list[tuple[str, tuple[Expected, str]]]:
    """Return the saved tensors, in the order of the model's tensors that they come from."""
    places = {name: place for place, name in enumerate(architecture.tensors)}
    saved = architecture.as_saved()
    origins = {name: origin for name, (_, origin) in saved.items()}
    return sorted(saved.items(), key=lambda item: places[origins[item[0]]])


def _ties_on_disk(architecture: Architecture, stated: dict[str, Any]) -> dict[str, str]:
    """Return the class's ties, but for a head that the config says is stored apart.

    T5's class sets the flag whatever a file says, and unties a head on finding that it differs.
    """
    flag = "tie_word_embeddings"
    if stated.get(flag) is not False or not architecture.config.get(flag):
        return architecture.ties
    tensors = architecture.tensors
    return {
        copy: original
        for copy, original in architecture.ties.items()
        if tensors[copy].layer != "Linear"
    }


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
