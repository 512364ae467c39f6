"""`inspect`: a checkpoint on one screen."""

from collections import Counter, defaultdict
from typing import NamedTuple, Unpack

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import StateDict, mention_unmatched, open_equals
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.documents import Json, checkpoint_json, document, plain
from ckptscope.model.manifest import Manifest, RecountKind
from ckptscope.model.tensors import Tensor
from ckptscope.semantics.groups import PLUMBING, Group, collapse
from ckptscope.semantics.nemo_voice import Voice, diagnose_voice
from ckptscope.semantics.quantization.floats import SchemeUse, schemes_among
from ckptscope.semantics.training import Training, describe_training
from ckptscope.sources.session import Target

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
        }


class Inspection(NamedTuple):
    checkpoints: list[Overview]  # several where a folder has no one main checkpoint

    @property
    def ok(self) -> bool:
        return all(overview.manifest.ok for overview in self.checkpoints)

    def to_json(self) -> Json:
        return document(checkpoints=[overview.to_json() for overview in self.checkpoints])


@checked_arguments
def inspect(target: Target | StateDict = ".", **options: Unpack[Options]) -> Inspection:
    """Summarises a checkpoint from its headers."""
    overviews = []
    unmatched = []
    for checkpoint in open_equals(target, loading(options)):
        overviews.append(_overview(checkpoint))
        unmatched.append(checkpoint.unmatched_globs)
    mention_unmatched(unmatched, session_of(options))
    return Inspection(overviews)


def _overview(checkpoint: Checkpoint) -> Overview:
    manifest = checkpoint.manifest
    by_dtype: Counter[str] = Counter()
    weight_bytes = 0  # scales are part of what a weight costs; buffers are not
    for tensor, count in _alike(manifest):
        size, recount = tensor.bytes * count, manifest.recounts.get(tensor.name)
        by_dtype[tensor.dtype] += size
        weight_bytes += size if recount is None or recount.kind in _PART_OF_A_WEIGHT else 0
    parameters = manifest.totals.parameters
    training = None
    if checkpoint.format.holds_trainer_state:
        training = describe_training(
            checkpoint.contents.tensors,
            checkpoint.annotations.weights_entry or manifest.state_key,
            checkpoint.annotations.trainer_state,
            manifest.metadata,
            sum(file.bytes for file in manifest.files),
            checkpoint.store,
        )
    return Overview(
        manifest,
        collapse(manifest),
        dict(by_dtype.most_common()),
        8 * weight_bytes / parameters if parameters else None,
        training,
        diagnose_voice(manifest, checkpoint.store, checkpoint.config),
        schemes_among(checkpoint.quantized),
        list(checkpoint.format.describe(manifest)),
    )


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
