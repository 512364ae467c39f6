"""`convert`: writes any checkpoint as clean safetensors, torch or NumPy files."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal, Unpack

import msgspec

from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.converter import Converter, Merge
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.given_config import given_config, refuse_other_decoding
from ckptscope.commands.convert.merging import base_among
from ckptscope.commands.convert.pipelines import as_one_model, source_at
from ckptscope.commands.convert.request import Request
from ckptscope.commands.convert.sources import listed_sources, open_sources
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError
from ckptscope.layouts.names import PIPELINE_INDEX
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.session import Session, Target
from ckptscope.transforms.adapters import open_adapter
from ckptscope.transforms.batch_norms.pairs import parse_pairs
from ckptscope.transforms.combining import parse_shares
from ckptscope.transforms.norms import Folding, parse_norm_kinds
from ckptscope.userfiles.name_maps import NameMap, read_renames
from ckptscope.userfiles.option_values import float_dtype, parse_size
from ckptscope.userfiles.presets import ConvertPreset, listed, read_convert_preset
from ckptscope.userfiles.renames import Renames
from ckptscope.userfiles.reversing import ReversedRenames


@checked_arguments
@recording_inputs()
def convert(
    source: Target | Sequence[Target] | None = None,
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
    average: bool = False,
    weights: Sequence[float] | str | None = None,
    keep_dtype: Sequence[str] = (),
    reverse_map: bool = False,
    fold_pair: Sequence[str] = (),
    **options: Unpack[Options],
) -> Conversion:
    """Convert a checkpoint to safetensors, PyTorch or NumPy files.

    The sources are combined or the `adapter` is merged first. Then `names`, `fold` and `name_map`
    are applied, in that order. After an error, nothing has been written.

    Args:
        source: A file, a folder or a URL, unless the preset names one. Several sources are joined
            into one model, or with `average` averaged. `SOURCE::GLOB` takes only the tensors that
            the glob matches.
        output: A `.safetensors`, `.pt`, `.npz` or `.npy` file; or a folder, which also gets the
            config and the tokenizer.
        output_dir: A folder to write to, instead of `output`.
        preset: The name of a built-in preset, or a TOML file. Other arguments override it.
        layout: How to write an ONNX graph's weights: in PyTorch's layout (`torch`, the default), or
            as the graph has them (`stored`).
        dtype: The type to cast floating-point tensors to, such as `bfloat16`.
        strip_prefix: Prefixes to remove from the tensors' names.
        name_map: A file or a dict that maps the source's names to the output's.
        max_shard_size: Split the output into shards of this size: a number of bytes, or text such
            as `5GB`.
        dry_run: Plan the conversion, and write nothing.
        force: Replace an existing output. An input is never replaced.
        strict: Treat any warning as an error.
        dequantize: Write quantized weights as floats.
        adapter: An adapter, such as a LoRA, to merge into the source.
        adapter_scale: The strength at which to merge the adapter.
        fold: The kinds of norm to fuse into their weights: `weight-norm`, `batch-norm` or both.
        epsilon: The epsilon of the batch norms to fuse, where the model records none.
        names: With `transformers`, give a GGUF's tensors their names and layout in transformers. An
            output folder also gets a config and a tokenizer, made from the GGUF.
        config: A model's folder, whose config and tokenizer the output gets. The weights must fit
            that config. Where the sources are pipelines, it names the one whose other files to
            take.
        average: Write the mean of the sources, computed in float32.
        weights: Each source's weight in the mean, as numbers or as text such as `0.3,0.7`. They are
            divided by their sum.
        keep_dtype: Globs for the tensors that `dtype` must not cast.
        reverse_map: Apply `name_map` backwards, from its new names to its old ones.
        fold_pair: Batch norms to fuse, each written as `LAYER=NORM`.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        The files that were written, what was done to each tensor, and any warnings.

    Raises:
        AccessError: An input can't be read, or the output can't be written.
        DamageError: An input is damaged.
        UndecodableError: A tensor's values can't be decoded.
        UsageError: The arguments don't fit the source, or would give a wrong result.
    """
    session = session_of(options)
    rules, preset_names = read_convert_preset(preset)
    rules = _with_flags(rules, layout, dtype, strip_prefix, keep_dtype)
    folding = Folding(parse_norm_kinds(globs_of(fold)), parse_pairs(globs_of(fold_pair)), epsilon)
    targets = listed_sources(source or rules.source)
    if not targets:
        raise UsageError("no source was named", "name a checkpoint to convert")
    if len(targets) > 1 and (adapter or names):
        message = "--adapter and --names take one source, and there are several"
        raise UsageError(message, "convert in two steps")
    if weights is not None and not average:
        raise UsageError("--weights is for an average", "add --average")
    shares = parse_shares(weights, len(targets)) if average else None
    if dry_run and not (output or output_dir):
        output = "."
    destination = Destination(output, output_dir, rules)
    renames = _name_map(name_map, reverse_map, session)
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)

    opening = loading(options, dequantize=dequantize, seek_companions=True)
    opening["include"] = globs_of(options.get("include")) or listed(rules.include)
    opening["exclude"] = [*globs_of(options.get("exclude")), *listed(rules.exclude)]
    given = None if config is None else given_config(config, destination, len(targets), session)
    if given and given.name != PIPELINE_INDEX:
        opening["config_file"] = given
    with ExitStack() as stack:
        sources = stack.enter_context(open_sources(targets, opening, listed(rules.graphs)))
        chosen_pipeline = None
        if given and given.name == PIPELINE_INDEX:
            chosen_pipeline = source_at(given, sources)
        elif given and dequantize:
            for checkpoint in (own for item in sources for own in item.checkpoints.values()):
                refuse_other_decoding(checkpoint, given)
        merge = None
        if adapter:
            base = as_one_model(sources[0], opening) or base_among(sources[0].checkpoints)
            fitted = stack.enter_context(open_adapter(adapter, base, adapter_scale, session))
            merge = Merge(fitted, base)
        request = Request(
            source=sources[0].label,
            shares=shares,
            rules=rules,
            renames=renames,
            preset_names=preset_names,
            dequantize=dequantize,
            restore_names=names is not None,
            has_given_config="config_file" in opening,
            chosen_pipeline=chosen_pipeline,
            folding=folding,
            keep_plumbing=options.get("all", False),
            max_shard_size=shard_bytes,
            dry_run=dry_run,
            force=force,
            strict=strict,
        )
        return Converter(sources, merge, request, destination, session).run()


def _name_map(name_map: NameMap | None, is_reversed: bool, session: Session) -> Renames:
    renames = read_renames(name_map, session)
    if not is_reversed:
        return renames
    if not renames:
        raise UsageError("--reverse-map has no map to reverse", "add --map FILE")
    return ReversedRenames(renames)


def _with_flags(
    rules: ConvertPreset,
    layout: Literal["torch", "stored"] | None,
    dtype: str | None,
    strip_prefix: Sequence[str],
    keep_dtype: Sequence[str],
) -> ConvertPreset:
    """Return a preset with the flags applied, which override its own settings."""
    dtype = dtype or rules.dtype
    return msgspec.structs.replace(
        rules,
        layout=layout or rules.layout,
        dtype=str(float_dtype(dtype)) if dtype else "",
        strip_prefix=[*globs_of(strip_prefix), *listed(rules.strip_prefix)],
        keep_dtype=[*globs_of(keep_dtype), *listed(rules.keep_dtype)],
    )
