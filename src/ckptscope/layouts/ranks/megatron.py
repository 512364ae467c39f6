"""The layout of Megatron's tensor-parallel ranks: `iter_N/mp_rank_NN/model_optim_rng.pt`."""

import re
from collections.abc import Mapping
from typing import Any

from ckptscope.core.formatting import plural
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.ranks.files import (
    files_by_rank,
    read_ranks,
    record_ranks,
    refuse_mixed,
    report_lost,
    unknown_layout,
)
from ckptscope.layouts.ranks.layout import RankLayout, report_one_rank
from ckptscope.layouts.ranks.splits import join_ranks, ranks_needed, report_too_narrow
from ckptscope.sources.location import Location

# Further numbers in a folder's name are of a pipeline stage, or of a group of experts.
_PATH = re.compile(r"mp_rank_(?P<rank>\d{2,4})(?P<stage>(_\d{3})*)/model_(optim_)?rng\.pt")
_OTHER_PARALLELISM = {
    "pipeline_model_parallel_size": "pipeline",
    "expert_model_parallel_size": "expert",
}
_ARGUMENTS_OF_A_RUN = ("seed", "save", "lr", "consumed_train_samples", "tensor_model_parallel_size")
_USE_TORCH_DIST = "have Megatron save it with `--ckpt-format torch_dist`, which is read"


class Megatron(RankLayout):
    """The ranks' folders of one iteration."""

    def save_of(self, file: Location) -> Location | None:
        """Return the iteration's folder."""
        if _parsed(file) is None:
            return None
        return file.parent.parent

    def report_part(self, reading: Reading) -> None:
        """Say that the file holds pieces, unless it is the only rank."""
        contents, folder = reading.contents, reading.file.parent.parent
        count = _stated_count(contents)
        if count is None:
            count = ranks_needed(contents.tensors, 1, {})
            if folder.listable:
                count = max([count, *(rank + 1 for rank in _files_in(folder))])
        name = _parsed(reading.file)
        assert name
        if count > 1 or name["stage"] or int(name["rank"]):
            save = "a Megatron save by several ranks"
            if count > 1 and not name["stage"]:
                save = f"a Megatron save by {plural(count, 'rank')}"
            report_one_rank(contents, save, folder, [tensor.name for tensor in contents.tensors])

    def gather(self, reading: Reading, merged: Contents) -> None:
        """Join the ranks' weights. Their other tensors are listed under their folders' names."""
        files = _files_in(reading.file.parent.parent)
        _refuse_other_parallelism(reading, merged)
        ranks = read_ranks(files, reading, merged)
        stated = next(filter(None, map(_stated_count, ranks.values())), None)
        count = stated or max(files) + 1
        record_ranks(merged, "Megatron tensor parallel", count)
        report_lost(files, count, merged)
        if list(ranks) != list(range(count)):
            merged.partial = True
            return

        refuse_mixed([(contents, _facts_of(contents)) for contents in ranks.values()])
        merged.metadata = ranks[0].metadata
        merged.entries.add("model")
        join_ranks([_weights_of(contents) for contents in ranks.values()], merged)
        merged.may_lack_last_rank = stated is None
        needed = ranks_needed(merged.tensors, count, {})
        if stated is None and needed > count:
            report_too_narrow(merged, needed, "its files have no `args` that say otherwise")
        for rank, contents in ranks.items():
            _add_own_state(contents, files[rank].parent.name, merged)


def _parsed(file: Location) -> re.Match[str] | None:
    return _PATH.fullmatch(f"{file.parent.name}/{file.name}")


def _files_in(folder: Location) -> dict[int, Location]:
    paths, _ = folder.walk()
    return files_by_rank(folder, paths, _PATH)


def _arguments(contents: Contents) -> Mapping[str, Any]:
    """Return the training script's arguments, which Megatron-LM saves with each rank."""
    arguments = contents.metadata.get("args")
    return arguments if isinstance(arguments, dict) else {}


def _stated_count(contents: Contents) -> int | None:
    count = _arguments(contents).get("tensor_model_parallel_size")
    return count if type(count) is int and count > 0 else None


def _refuse_other_parallelism(reading: Reading, merged: Contents) -> None:
    """Raise DamageError for pipeline stages or groups of experts, whose names are all alike."""
    arguments = _arguments(reading.contents)
    kinds = [kind for key, kind in _OTHER_PARALLELISM.items() if arguments.get(key, 1) != 1]
    paths, _ = reading.file.parent.parent.walk()
    has_stages = any(name["stage"] for name in filter(None, map(_PATH.fullmatch, paths)))
    if kinds or has_stages:
        merged.format = reading.contents.format
        parallelism = " and ".join(kinds) or "pipeline or expert"
        reason = f"Megatron saved it with {parallelism} parallelism"
        raise unknown_layout(merged, reason, _USE_TORCH_DIST)


def _facts_of(contents: Contents) -> dict[str, object]:
    arguments = _arguments(contents)
    facts: dict[str, object] = {"iteration": contents.metadata.get("iteration")}
    facts |= {f"argument {key}": arguments.get(key) for key in _ARGUMENTS_OF_A_RUN}
    facts["tensors' names"] = sorted(_weights_of(contents))
    return facts


def _is_weight(tensor: Tensor) -> bool:
    return tensor.name.startswith("model.") and "._extra_state" not in tensor.name


def _weights_of(contents: Contents) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in contents.tensors if _is_weight(tensor)}


def _add_own_state(contents: Contents, folder: str, merged: Contents) -> None:
    """Add a rank's optimizer state and the like, in which nothing names a parameter."""
    merged.entries |= {f"{folder}.{entry}" for entry in contents.entries}
    for tensor in contents.tensors:
        if not _is_weight(tensor):
            merged.add(tensor._replace(name=f"{folder}.{tensor.name}"))


LAYOUT = Megatron()
