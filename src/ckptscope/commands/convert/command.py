"""`convert`: writes any checkpoint as clean safetensors or NumPy files."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal, Unpack

import msgspec

from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.converter import Converter, Request
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.given_config import given_config
from ckptscope.commands.convert.merging import base_among
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError
from ckptscope.loading.opening import open_components
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.session import Target
from ckptscope.transforms.adapters import open_adapter
from ckptscope.transforms.norms import parse_norm_kinds
from ckptscope.userfiles.name_maps import NameMap, read_renames
from ckptscope.userfiles.option_values import float_dtype, parse_size
from ckptscope.userfiles.presets import ConvertPreset, listed, read_convert_preset


@checked_arguments
@recording_inputs()
def convert(
    source: Target | None = None,
    output: Target | None = None,
    *,
    output_dir: Target | None = None,
    preset: Target | None = None,
    layout: Literal["torch", "stored"] | None = None,
    dtype: str | None = None,
    strip_prefix: Sequence[str] = (),
    name_map: NameMap | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    strict: bool = False,
    dequantize: bool = False,
    adapter: Target | None = None,
    adapter_scale: float | None = None,
    fold: Sequence[str] = (),
    epsilon: float | None = None,
    names: Literal["transformers"] | None = None,
    config: Target | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Write a checkpoint as safetensors or NumPy: the whole output, or on an error none of it.

    The `adapter` is merged first; then come `names`, `fold` and the name map.

    Args:
        source: A file, a folder or a URL. A preset may name it instead.
        output: A `.safetensors`, `.npz` or `.npy` file; or a folder, which also gets the config
            and the tokenizer.
        output_dir: A folder, in place of `output`.
        preset: The name or the file of a conversion preset. Other arguments come before it.
        layout: Whether to turn an ONNX graph's weights to torch's layout, as by default.
        dtype: A float type to cast to.
        strip_prefix: Prefixes to take off the names.
        name_map: A map's path, or a dict, from the source's names to the output's.
        max_shard_size: In bytes, or as text such as `5GB`.
        dry_run: Only plan the conversion.
        force: Replace an earlier output, though never an input.
        strict: Make any warning an error.
        dequantize: Write quantized weights as floats.
        adapter: An adapter to merge.
        adapter_scale: The strength to merge it at.
        fold: The norms to fuse into their weights: `weight-norm` and `batch-norm`.
        epsilon: That of the batch norms.
        names: Give a GGUF's tensors back their names and layout in transformers.
        config: A model's folder, whose config and tokenizer the output gets. The weights must
            fit that config.
        **options: The selection of tensors, and the session.

    Returns:
        What was written, and what was done to each tensor.

    Raises:
        AccessError: An input can't be read, or the output can't be written.
        DamageError: An input is damaged.
        UndecodableError: Some values can't be known.
        UsageError: The arguments don't fit the source, or would give a wrong result.
    """
    session = session_of(options)
    rules, preset_names = read_convert_preset(preset)
    rules = _with_flags(rules, layout, dtype, strip_prefix)
    norms = parse_norm_kinds(globs_of(fold))
    source = os.fspath(source or rules.source)
    if not source:
        raise UsageError("no source was named", "name a checkpoint to convert")
    if dry_run and not (output or output_dir):
        output = "."
    destination = Destination(output, output_dir, rules)
    request = Request(
        source=str(session.locate(source)),
        rules=rules,
        renames=read_renames(name_map, session),
        preset_names=preset_names,
        dequantize=dequantize,
        restore_names=names is not None,
        has_given_config=config is not None,
        norms=norms,
        epsilon=epsilon,
        keep_plumbing=options.get("all", False),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        dry_run=dry_run,
        force=force,
        strict=strict,
    )

    opening = loading(options, dequantize=dequantize, seek_companions=True)
    opening["include"] = globs_of(options.get("include")) or listed(rules.include)
    opening["exclude"] = [*globs_of(options.get("exclude")), *listed(rules.exclude)]
    if config is not None:
        opening["config_file"] = given_config(config, destination, session)
    with ExitStack() as stack:
        components = stack.enter_context(open_components(source, opening, listed(rules.graphs)))
        fitted = None
        if adapter:
            base = base_among(components.checkpoints)
            fitted = stack.enter_context(open_adapter(adapter, base, adapter_scale, session))
        return Converter(components, fitted, request, destination, session).run()


def _with_flags(
    rules: ConvertPreset,
    layout: Literal["torch", "stored"] | None,
    dtype: str | None,
    strip_prefix: Sequence[str],
) -> ConvertPreset:
    """Return a preset with the flags that come before its own settings."""
    dtype = dtype or rules.dtype
    return msgspec.structs.replace(
        rules,
        layout=layout or rules.layout,
        dtype=str(float_dtype(dtype)) if dtype else "",
        strip_prefix=[*globs_of(strip_prefix), *listed(rules.strip_prefix)],
    )
