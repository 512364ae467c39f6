"""Works out which quantized weights an output will be found to hold, before it is written."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.plan import Planned
from ckptscope.core.dtypes import Kind
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import QUANTIZER_FILES
from ckptscope.model import derive
from ckptscope.model.quantization.config_files import with_quantizer_config
from ckptscope.model.quantization.records import Quantization
from ckptscope.sources.session import Session
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_CONFIGS = frozenset({"config.json", *QUANTIZER_FILES})


def read_back(
    planned: Sequence[Planned],
    destination: Destination,
    source_config: Mapping[str, Any],
    metadata: Mapping[str, str],
    store: Store,
    session: Session,
) -> Quantization:
    """Return the quantization that a reader will find in the output, using the source's values.

    Args:
        planned: The output's tensors.
        destination: Where they go.
        source_config: The source's config, which counts only if it is written too.
        metadata: The header's metadata, which counts only in a safetensors file.
        store: The source's bytes.
        session: Locates the output's folder.

    Raises:
        AccessError, DamageError: That folder has a config already, which can't be read.
    """
    from ckptscope.model.quantization.schemes import find_quantization

    tensors = [_as_written(tensor) for tensor in planned]
    config = source_config
    if _CONFIGS.isdisjoint(destination.companion_names):
        beside = Companions(session.locate(destination.path))
        config = with_quantizer_config(beside.config(), tensors, beside)
    if destination.path.suffix != ".safetensors":
        metadata = {}
    return find_quantization(tensors, config, metadata, partial(read_scalars, store=store))


def _as_written(planned: Planned) -> Tensor:
    """Return a tensor under its name in the output, with nothing that a graph told of it."""
    values, entry = planned.weight.values, planned.entry
    # Schemes tell integers apart by their width, but no wide floats.
    if entry.dtype != values.dtype and entry.dtype.kind in (Kind.INT, Kind.UINT):
        values = derive.combined(values, Operation.ADD, 0, dtype=entry.dtype)
    return values._replace(name=entry.name, graph=None)
