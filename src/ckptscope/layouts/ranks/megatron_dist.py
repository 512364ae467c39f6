"""Gives Megatron's `torch_dist` checkpoint the tensors that its model has.

It is a distributed checkpoint in which each weight of the layers is stacked into one tensor. The
step and the training script's arguments are in the same folder, in `common.pt`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import prod

from ckptscope.core.errors import NotFoundError
from ckptscope.core.recipes import Rearranged
from ckptscope.core.shapes import reshaping
from ckptscope.core.tensors import Derived, Tensor, Tiled
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.ranks.files import absorb_file
from ckptscope.sources.location import Location

_STACKED = re.compile(r"(?P<stack>.*\.layers)\.(?P<part>\D.*)", re.S)
_OF_THE_TRAINER = re.compile(r"(chained_\d+\.)?optimizer\.|.*/shard_\d", re.S)
# Every model is saved under Transformer Engine's names, in which a norm is part of the next layer.
_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def is_from_megatron(contents: Contents) -> bool:
    """Return whether a distributed checkpoint has the objects that Megatron saves for each rank."""
    names = [*contents.metadata, *(tensor.name for tensor in contents.tensors)]
    return any("_extra_state/shard_" in name or "rng_state/shard_" in name for name in names)


def as_megatron_model(stored: Contents, metadata_file: Location, files: OpenFiles) -> Contents:
    """Return the checkpoint with its weights under `model`, one for each layer."""
    merged = Contents(stored.label)
    merged.absorb(stored)
    merged.entries |= {"model", "optimizer"}
    with suppress(NotFoundError):
        common = files.read(metadata_file.beside("common.pt"))
        absorb_file(common, merged)
        merged.metadata = common.metadata | merged.metadata
        for tensor in common.tensors:
            merged.add(tensor._replace(name=f"common.{tensor.name}"))

    arguments = merged.metadata.get("args")
    implementation = arguments.get("transformer_impl") if isinstance(arguments, dict) else None
    for tensor in stored.tensors:
        if _OF_THE_TRAINER.match(tensor.name):
            merged.add(tensor)
            continue
        for weight in _unstacked(tensor, has_own_norms=implementation != "transformer_engine"):
            merged.add(weight._replace(name="model." + weight.name.removeprefix("model.")))
    return merged


def _unstacked(tensor: Tensor, has_own_norms: bool) -> Iterator[Tensor]:
    """Yield each layer's tensor from a stack of them; or else the tensor as it is."""
    stacked = _STACKED.fullmatch(tensor.name)
    tiles = [((0,) * len(tensor.shape), tensor)]
    if isinstance(tensor.assembly, Tiled):
        tiles = list(zip(tensor.assembly.origins, tensor.assembly.parts, strict=True))
    if stacked is None or any(part.shape[:1] != (1,) for _, part in tiles):
        yield tensor
        return

    part_name = stacked["part"]
    if has_own_norms:
        for fused, own in _NORMS.items():
            part_name = part_name.replace(fused, own)
    shape = tensor.shape[1:]
    for layer in sorted({origin[0] for origin, _ in tiles}):
        origins, parts = zip(*(tile for tile in tiles if tile[0][0] == layer), strict=True)
        sparse_stack = Tensor("", tensor.dtype, tensor.shape, assembly=Tiled(parts, origins))
        recipe = Rearranged(reshaping(shape, offset=layer * prod(shape)))
        name = f"{stacked['stack']}.{layer}.{part_name}"
        yield Tensor(name, tensor.dtype, shape, assembly=Derived(recipe, (sparse_stack,)))
