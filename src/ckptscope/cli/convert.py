"""Declares the flags of `ckptscope convert`, and runs it."""

import sys
from typing import Annotated, Literal

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session
from ckptscope.core.errors import both_given
from ckptscope.views.text.screen import Screen


@shared.with_selection
def command(
    *,
    source: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...",
            help="Any checkpoint. Several are combined or averaged. SOURCE::GLOB takes a part.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A .safetensors, .pt, .npz or .npy file; or a folder, with the config too.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = None,
    config: Annotated[
        str | None,
        Option(
            metavar="FOLDER",
            help="Take the config and tokenizer from here. The weights must fit them.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="Rules in TOML. Built in: supertonic.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    layout: Annotated[
        Literal["torch", "stored"] | None,
        Option(
            help="How recovered ONNX weights are laid out. By default, as in torch.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="T", help="Cast floats to this dtype, such as bfloat16.")
    ] = None,
    keep_dtype: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Don't cast these tensors. Repeatable.")
    ] = None,
    average: Annotated[
        bool, Option("--average", help="Write the mean of the sources, computed in float32.")
    ] = False,
    weights: Annotated[
        str | None, Option(metavar="X,Y", help="Each source's weight in the mean, as in 0.3,0.7.")
    ] = None,
    strip_prefix: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="Remove this from the start of names. Repeatable.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    name_map: str | None = shared.NAME_MAP,
    reverse_map: Annotated[
        bool,
        Option(
            "--reverse-map",
            help="Go from the map's new names to its old ones.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = False,
    max_shard_size: Annotated[
        str | None,
        Option(
            metavar="N",
            help="Write shards and an index, as in 2GB or 500MiB.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="List each change, with its evidence, and write nothing.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = False,
    force: bool = shared.FORCE,
    strict: Annotated[
        bool,
        Option(
            "--strict",
            help="Write nothing if there is any warning.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = False,
    onnx_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="The same as SOURCE.", rich_help_panel=Heading.PORTING),
    ] = None,
    output_dir: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="The folder for the preset's file, or for the model.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = None,
    dequantize: bool = shared.DEQUANTIZE,
    adapter: str | None = shared.ADAPTER,
    adapter_scale: float | None = shared.ADAPTER_SCALE,
    fold: Annotated[
        list[str] | None,
        Option(
            metavar="KINDS",
            help="Fold weight-norm, batch-norm, or both (with a comma).",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    fold_pair: Annotated[
        list[str] | None,
        Option(
            metavar="LAYER=NORM",
            help="Fold this batch norm into this layer; both take * and {i}. Repeatable.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    epsilon: Annotated[
        float | None,
        Option(
            min=0,
            metavar="X",
            help="The batch norms' epsilon, if the model doesn't record it.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    names: Annotated[
        Literal["transformers"] | None,
        Option(
            metavar="transformers",
            help="Restore a GGUF's transformers names and layout, config and tokenizer.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    selection: shared.Selection,
    jobs: int | None = shared.JOBS,
    as_json: bool = shared.JSON,
) -> None:
    """Convert any checkpoint to safetensors, PyTorch or NumPy files.

    \b
    Examples:
      ckptscope convert last.ckpt -o model.safetensors --strip-prefix module.
      ckptscope convert model.onnx -o model.safetensors --dry-run
      ckptscope convert base/ --adapter lora/ -o merged/
      ckptscope convert run/checkpoint-* --average -o soup/
      ckptscope convert 'a::bert.*' 'b::classifier.*' -o grafted/
      ckptscope convert run/global_step500 --config base/ -o out/
      ckptscope convert model.gguf --names transformers -o restored/
      ckptscope convert --preset supertonic --onnx-dir onnx --output-dir ggml
    """
    from ckptscope.views.text.convert import print_conversion

    if source and onnx_dir:
        raise both_given("a source", "--onnx-dir")
    session = new_session(jobs)
    options = selection.keywords(session)
    conversion = ckptscope.convert(
        source or onnx_dir,
        output,
        output_dir=output_dir,
        preset=preset,
        layout=layout,
        dtype=dtype,
        strip_prefix=strip_prefix or (),
        name_map=name_map,
        max_shard_size=max_shard_size,
        dry_run=dry_run,
        force=force,
        strict=strict,
        dequantize=dequantize,
        adapter=adapter,
        adapter_scale=adapter_scale,
        fold=fold or (),
        epsilon=epsilon,
        names=names,
        config=config,
        average=average,
        weights=weights,
        keep_dtype=keep_dtype or (),
        reverse_map=reverse_map,
        fold_pair=fold_pair or (),
        **options,
    )
    finish(
        conversion,
        session,
        as_json,
        lambda screen: print_conversion(screen, conversion, Screen(sys.stderr)),
    )
