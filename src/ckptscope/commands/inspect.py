"""`inspect`: a checkpoint on one screen."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, plain
from ckptscope.core.manifest import Manifest, RecountKind
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.stores import real_names
from ckptscope.loading.targets import StateDict, mention_unmatched, open_equals, pipeline_of
from ckptscope.model.description import Description, ModelKind, describe
from ckptscope.model.groups import PLUMBING, Group, collapse
from ckptscope.model.nemo_voice import Voice, diagnose_voice
from ckptscope.model.quantization.floats import SchemeUse, schemes_among
from ckptscope.model.training.summary import Training
from ckptscope.sources.session import Target

if TYPE_CHECKING:
    from ckptscope.model.adapters.adapter import AdapterSummary
    from ckptscope.model.memory.estimate import MemoryEstimate

_PART_OF_A_WEIGHT = (RecountKind.PACKED, RecountKind.QUANTIZATION)


class Overview(NamedTuple):
    manifest: Manifest
    groups: list[Group]
    bytes_by_dtype: dict[str, int]  # largest first
    bits_per_weight: float | None
    training: Training | None
    voice: Voice
    quantization: list[SchemeUse]
    format_facts: list[tuple[str, str]]  # labelled lines
    model: Description
    adapter: "AdapterSummary | None"
    memory: "MemoryEstimate | None" = None
    name: str | None = None  # the model's own, in a store whose paths are hashes

    @property
    def largest_groups(self) -> list[Group]:
        """The groups but for graph plumbing, those with the most parameters first."""
        weights = (group for group in self.groups if group.pattern != PLUMBING)
        return sorted(weights, key=lambda group: (-group.parameters, -group.elements))

    def to_json(self) -> Json:
        return checkpoint_json(self.manifest) | {
            "architecture": self.manifest.details.get("architecture"),
            "bytes_by_dtype": self.bytes_by_dtype,
            "bits_per_weight": self.bits_per_weight,
            "groups": [group.to_json() for group in self.groups],
            "quantization": [use._asdict() for use in self.quantization],
            "training": self.training and plain(self.training.to_json()),
            "diagnostics": {"voice": self.voice.to_json()},
            "name": self.name,
            "model": self.model._asdict(),
            "adapter": self.adapter and plain(self.adapter._asdict(), whole=True),
            **({"memory": self.memory.to_json()} if self.memory else {}),
        }


@viewable
class Inspection(NamedTuple):
    checkpoints: list[Overview]  # several where a folder has no one main checkpoint
    total_bytes: int  # of their files; a blob that two of them link to counts once

    @property
    def ok(self) -> bool:
        return all(overview.manifest.ok for overview in self.checkpoints)

    def to_json(self) -> Json:
        return document(
            checkpoints=[overview.to_json() for overview in self.checkpoints],
            total_bytes=self.total_bytes,
        )


@checked_arguments
def inspect(
    target: Target | StateDict = ".",
    *,
    context: int | None = None,
    batch: int = 1,
    runtime: Literal["transformers", "llama.cpp"] | None = None,
    cache_dtype: str | None = None,
    memory: int | str | None = None,
    **options: Unpack[Options],
) -> Inspection:
    """Summarises a checkpoint from its headers.

    The other keywords ask for a memory estimate: of `context` tokens, by default the trained
    length, and against `memory`, which is a number of bytes or a size such as "24GiB".
    """
    estimate = None
    if is_asked := (context, batch, runtime, cache_dtype, memory) != (None, 1, None, None, None):
        from ckptscope.commands.memory import estimator

        estimate = estimator(context, batch, runtime, cache_dtype, memory)
    opening = loading(options, seek_companions=is_asked)
    opening["settings_suffice"] = is_asked
    overviews, unmatched, locations = [], [], []
    sizes: dict[str, int] = {}
    for checkpoint in open_equals(target, opening):
        overviews.append(overview_of(checkpoint)._replace(memory=estimate and estimate(checkpoint)))
        unmatched.append(checkpoint.unmatched_globs)
        locations += checkpoint.files.locations
        hashes = {str(place): place.named_hash for place in checkpoint.files.locations}
        sizes |= {hashes.get(path) or path: size for path, size in checkpoint.manifest.files}
    mention_unmatched(unmatched, session_of(options))
    names = real_names(locations)
    overviews = [item._replace(name=names.get(item.manifest.path)) for item in overviews]
    if pipeline := pipeline_of(target, session_of(options)):
        present = [name for name in pipeline.components if name not in pipeline.absent]
        overviews = [
            item._replace(
                model=item.model._replace(
                    kind=ModelKind.PIPELINE, components=present, absent_components=pipeline.absent
                )
            )
            for item in overviews
        ]
    return Inspection(overviews, sum(sizes.values()))


def overview_of(checkpoint: Checkpoint) -> Overview:
    manifest = checkpoint.manifest
    by_dtype: Counter[str] = Counter()
    weight_bytes = 0  # scales are part of what a weight costs; buffers are not
    for tensor, count in _alike(manifest):
        size, recount = tensor.bytes * count, manifest.recounts.get(tensor.name)
        by_dtype[tensor.dtype] += size
        weight_bytes += size if recount is None or recount.kind in _PART_OF_A_WEIGHT else 0
    parameters = manifest.totals.parameters
    return Overview(
        manifest,
        collapse(manifest),
        dict(by_dtype.most_common()),
        8 * weight_bytes / parameters if parameters else None,
        checkpoint.training,
        diagnose_voice(manifest, checkpoint.store, checkpoint.model.config_if_readable),
        schemes_among(checkpoint.quantized),
        list(checkpoint.format.describe(manifest)),
        _description(checkpoint),
        checkpoint.model.adapter and checkpoint.model.adapter.summary,
    )


def _description(checkpoint: Checkpoint) -> Description:
    if checkpoint.model.adapter:
        return Description(ModelKind.ADAPTER)
    if checkpoint.model.config_fault:  # a finding says so
        return Description()
    return describe(checkpoint.model.settings, checkpoint.manifest)


def _alike(manifest: Manifest) -> list[tuple[Tensor, int]]:
    """Each tensor that is no alias. One stands for all the ordinary ones of its dtype and shape."""
    special = []
    ordinary: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in manifest.tensors:
        if tensor.assembly or not tensor.dtype.block_bytes or tensor.name in manifest.recounts:
            special.append(tensor)
        else:
            ordinary[tensor.dtype, tensor.shape].append(tensor)
    groups = [[tensor] for tensor in special if tensor.alias_of is None] + list(ordinary.values())
    return [(group[0], len(group)) for group in groups]
