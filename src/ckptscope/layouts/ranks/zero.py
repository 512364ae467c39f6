"""The layout of DeepSpeed's ZeRO, in stages 1, 2 and 3.

Each rank's `optim_states` file has a flat partition of the master weights. The `model_states` file
has their names and shapes; in stage 3 there is one for each rank.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from ckptscope.core.errors import damage
from ckptscope.core.formatting import plural
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import format_named, names_beside
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.ranks import zero_tensors
from ckptscope.layouts.ranks.files import (
    files_by_rank,
    mixed_ranks,
    read_ranks,
    record_ranks,
    refuse_mixed,
    report_lost,
    unknown_layout,
)
from ckptscope.layouts.ranks.layout import RankLayout, report_one_rank
from ckptscope.layouts.ranks.zero_partitions import partitions
from ckptscope.layouts.ranks.zero_records import MODULE, ModelStates, OptimizerStates
from ckptscope.sources.location import Location

_WHOLE_MODEL = "mp_rank_00_model_states.pt"  # of stages 1 and 2
_WHOLE_LAYER = re.compile(r"layer_\d+-model_states\.pt")  # of a pipeline
_MODEL_OF_RANK = re.compile(r"zero_pp_rank_(?P<rank>\d{1,6})_mp_rank_00_model_states\.pt")
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_(?P<rank>\d{1,6})_mp_rank_00_optim_states\.pt")
# The files that other kinds of parallelism add, the most specific first.
_OTHER_PARALLELISM = {
    "pipeline": re.compile(r"layer_\d+-(model_\d+-)?model_states\.pt"),
    "expert": re.compile(r"((layer_\d+_)?expert|expp_rank)_\d+_mp_rank_\d+_\w+_states\.pt"),
    "tensor or pipeline": re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_(?!00_)\w+_states\.pt"),
}
_ANY_FILE = (_MODEL_OF_RANK, _OPTIMIZER, *_OTHER_PARALLELISM.values())
_USE_DEEPSPEED = "DeepSpeed's ds_to_universal.py gathers such a save"


class Zero(RankLayout):
    """DeepSpeed's files in one folder, such as `global_step100`."""

    def save_of(self, file: Location) -> Location | None:
        """Return the folder, for one of DeepSpeed's files."""
        if not _is_own(file.name):
            return None
        return file.parent

    def read(self, reading: Reading) -> Contents | None:
        """Read the save. A whole model's file that is kept without the others is read by itself."""
        file = reading.file
        is_alone = file.name == _WHOLE_MODEL and sum(map(_is_own, names_beside(file))) <= 1
        if is_alone and not ModelStates(reading.contents).is_model_parallel:
            if reading.was_discovered:
                _report_no_masters(reading.contents)
            else:
                self.report_part(reading)
            return reading.contents
        return super().read(reading)

    def report_part(self, reading: Reading) -> None:
        """Report the file's save. Only in stages 1 and 2 does one file hold whole weights."""
        contents, name = reading.contents, reading.file.name
        model = ModelStates(contents)
        pieces = [tensor.name for tensor in contents.tensors]
        save = "a DeepSpeed save"
        if _MODEL_OF_RANK.fullmatch(name):
            save = "a DeepSpeed ZeRO-3 save"
        elif name == _WHOLE_MODEL and not model.is_model_parallel:
            if not model.uses_zero:
                return
            save, pieces = "a DeepSpeed ZeRO save, whose other files have the master weights", []
        elif _WHOLE_LAYER.fullmatch(name):
            pieces = []
        ranks = model.count("dp_world_size")
        if ranks and pieces:
            save += f" by {plural(ranks, 'rank')}"
        report_one_rank(contents, save, reading.file.parent, pieces)

    def gather(self, reading: Reading, merged: Contents) -> None:
        """Cut each parameter out of the ranks' partitions."""
        folder = reading.file.parent
        names = folder.files(recursive=False)
        merged.format = format_named(reading.file.name)
        _refuse_other_parallelism(names, merged)
        _refuse_leftovers(names, merged)
        model_files = files_by_rank(folder, names, _MODEL_OF_RANK)
        if _WHOLE_MODEL in names:
            model_files = {0: folder.child(_WHOLE_MODEL)}
        optimizer_files = files_by_rank(folder, names, _OPTIMIZER)

        read = read_ranks(model_files, reading, merged)
        models = {rank: ModelStates(contents) for rank, contents in read.items()}
        read = read_ranks(optimizer_files, reading, merged)
        optimizers = {rank: OptimizerStates(contents) for rank, contents in read.items()}
        _refuse_mismatched_ranks(models, optimizers, merged)

        stage, count = _stage_and_count(names, models, optimizers)
        record_ranks(merged, f"DeepSpeed ZeRO-{stage}", count)
        report_lost(optimizer_files, count, merged, "optim_states file")
        report_lost(model_files, count if stage == 3 else 1, merged, "model_states file")
        if not models:
            merged.partial = True
            return
        first_model, *_ = models.values()
        merged.metadata = dict(first_model.contents.metadata)
        merged.entries = first_model.contents.entries | {MODULE.rstrip("."), "optimizer"}
        if merged.partial or merged.has("missing-shard") or merged.has("mixed-ranks"):
            zero_tensors.add_lost_weights(first_model, merged)
        else:
            _add_tensors(list(models.values()), list(optimizers.values()), merged)


def _report_no_masters(contents: Contents) -> None:
    if ModelStates(contents).uses_zero:
        message = f"{contents.label} has weights in their training dtype, and no optim_states files"
        contents.report("no-masters", f"{message} are in its folder")


def _is_own(name: str) -> bool:
    return name == _WHOLE_MODEL or any(pattern.fullmatch(name) for pattern in _ANY_FILE)


def _refuse_other_parallelism(names: Collection[str], merged: Contents) -> None:
    for kind, pattern in _OTHER_PARALLELISM.items():
        if any(map(pattern.fullmatch, names)):
            raise _other_parallelism(kind, merged)


def _other_parallelism(kind: str, merged: Contents) -> Exception:
    return unknown_layout(merged, f"DeepSpeed saved it with {kind} parallelism", _USE_DEEPSPEED)


def _refuse_leftovers(names: Collection[str], merged: Contents) -> None:
    """Raise DamageError if a run of another stage or dtype has saved into the same folder."""
    precisions = {name[1] for name in filter(None, map(_OPTIMIZER.fullmatch, names))}
    has_two_stages = _WHOLE_MODEL in names and any(map(_MODEL_OF_RANK.fullmatch, names))
    if len(precisions) > 1 or has_two_stages:
        message = f"{merged.label} holds the files of two runs, of different stages or dtypes"
        raise damage("mixed-ranks", message, "remove what the other run left")


def _refuse_mismatched_ranks(
    models: Mapping[int, ModelStates], optimizers: Mapping[int, OptimizerStates], merged: Contents
) -> None:
    """Raise DamageError unless the files are of one step of one run, with data parallelism only."""
    for model in models.values():
        metadata = model.contents.metadata
        if model.is_model_parallel:
            raise _other_parallelism("tensor or pipeline", merged)
        if any("autoep" in key and metadata[key] for key in metadata):
            raise _other_parallelism("expert", merged)
    if any(len(own.partition_counts) > 1 for own in optimizers.values()):
        raise _other_parallelism("expert", merged)

    refuse_mixed([(own.contents, own.facts()) for own in models.values()])
    refuse_mixed([(own.contents, own.facts()) for own in optimizers.values()])
    if models and optimizers:
        model, optimizer = next(iter(models.values())), next(iter(optimizers.values()))
        step = model.count("global_steps")
        # An optimizer lags if it was reset. Older releases take one step of it as they start.
        if step is not None and optimizer.step and optimizer.step > step + 1:
            difference = f"one is of step {step:,}, and the other of step {optimizer.step:,.0f}"
            raise mixed_ranks(model.contents, optimizer.contents, difference)


def _stage_and_count(
    names: Collection[str],
    models: Mapping[int, ModelStates],
    optimizers: Mapping[int, OptimizerStates],
) -> tuple[int, int]:
    """Return the stage and the number of ranks, from whichever files are left."""
    for optimizer in optimizers.values():
        return optimizer.stage, max(optimizer.partition_counts)
    stage = 3 if any(map(_MODEL_OF_RANK.fullmatch, names)) else 2
    counts = (model.count("dp_world_size") for model in models.values())
    return stage, next(filter(None, counts), 1)


def _add_tensors(
    models: Sequence[ModelStates], optimizers: Sequence[OptimizerStates], merged: Contents
) -> None:
    model, optimizer = models[0], optimizers[0]
    found = partitions(model.groups, optimizers)
    if not (model.groups and any(flat.elements for flat in optimizer.masters)):
        reason = "its files lack the master weights or their names, as after offloading to NVMe"
        raise unknown_layout(merged, reason, "have DeepSpeed save a 16-bit model")
    if found is None:
        difference = "the partitions don't have the sizes of the parameters"
        raise mixed_ranks(model.contents, optimizer.contents, difference)

    if optimizer.stage == 3:  # before that stage, the model file has the weights to compare with
        _report_lag(model, optimizer, merged)
    zero_tensors.add_weights(models, optimizers, found, merged)
    zero_tensors.add_optimizer_state(optimizers, found, merged)
    merged.metadata["optimizer"] = {"param_groups": optimizer.parameter_groups}
    merged.details["weights"] = f"{optimizer.masters[0].dtype} master weights"


def _report_lag(model: ModelStates, optimizer: OptimizerStates, merged: Contents) -> None:
    step = (model.count("global_steps") or 0) - (model.count("skipped_steps") or 0)
    if optimizer.step is not None and optimizer.step < step:
        message = (
            f"{merged.label} is of step {step:,}, and the files with its weights have counted "
            f"{optimizer.step:,.0f}: they are an earlier save's, or the optimizer was reset"
        )
        merged.report("optimizer-lags", message)


LAYOUT = Zero()
