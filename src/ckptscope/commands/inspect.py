"""Summarises a checkpoint from its headers, for the command `inspect`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, plain
from ckptscope.core.errors import EmptyFolderError
from ckptscope.core.manifest import Manifest, RecountKind
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.layout import Composite
from ckptscope.layouts.registry import find_composite
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_candidate, open_state_dict
from ckptscope.loading.options import Loading, Options, loading, session_of
from ckptscope.loading.stores import real_names
from ckptscope.loading.targets import (
    Candidate,
    Scope,
    StateDict,
    locate,
    mention_unmatched,
    resolve,
)
from ckptscope.model.description import Description, ModelKind, describe, may_be_for_diffusion
from ckptscope.model.groups import PLUMBING, Group, collapse
from ckptscope.model.nemo_voice import Voice, diagnose_voice
from ckptscope.model.quantization.records import SchemeUse, schemes_among
from ckptscope.model.training.summary import Training
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target

if TYPE_CHECKING:
    from ckptscope.model.adapters.adapter import AdapterSummary
    from ckptscope.model.memory.estimate import MemoryEstimate

_PART_OF_A_WEIGHT = (RecountKind.PACKED, RecountKind.QUANTIZATION)


class Overview(NamedTuple):
    """The summary of one checkpoint.

    Attributes:
        manifest: Its tensors.
        groups: The same, with those of repeated layers collapsed.
        bytes_by_dtype: The size of each dtype's tensors, the largest first.
        bits_per_weight: What a parameter costs, with its scales; None if there are no parameters.
        training: What it holds of a training run, if anything.
        voice: Whether it is a speech model with a voice built in.
        quantization: The schemes that its weights are quantized in.
        format_facts: Its format's own facts, as labelled lines.
        model: What kind of model it is, in a few figures.
        adapter: What kind of adapter it is, if it is one.
        memory: What it takes to run, if that was asked.
        name: The model's own name, in a store whose paths are hashes.
        component: The component of a pipeline whose weights it holds, if any.
    """

    manifest: Manifest
    groups: list[Group]
    bytes_by_dtype: dict[str, int]
    bits_per_weight: float | None
    training: Training | None
    voice: Voice
    quantization: list[SchemeUse]
    format_facts: list[tuple[str, str]]
    model: Description
    adapter: "AdapterSummary | None"
    memory: "MemoryEstimate | None" = None
    name: str | None = None
    component: str = ""

    @property
    def largest_groups(self) -> list[Group]:
        """The groups but for graph plumbing, those with the most parameters first."""
        weights = (group for group in self.groups if group.pattern != PLUMBING)
        return sorted(weights, key=lambda group: (-group.parameters, -group.elements))

    def to_json(self) -> Json:
        """Return it as plain data."""
        fields = checkpoint_json(self.manifest) | {
            "architecture": self.manifest.details.get("architecture"),
            "bytes_by_dtype": self.bytes_by_dtype,
            "bits_per_weight": self.bits_per_weight,
            "groups": [group.to_json() for group in self.groups],
            "quantization": [use._asdict() for use in self.quantization],
            "training": None,
            "diagnostics": {"voice": self.voice.to_json()},
            "name": self.name,
            "model": self.model._asdict(),
            "adapter": None,
        }
        if self.training:
            fields["training"] = plain(self.training.to_json())
        if self.adapter:
            fields["adapter"] = plain(self.adapter._asdict(), whole=True)
        if self.memory:
            fields["memory"] = self.memory.to_json()
        return fields


@viewable
class Inspection(NamedTuple):
    """The result of `inspect`.

    Attributes:
        checkpoints: One summary; or several, where a folder has no one main checkpoint.
        total_bytes: The size of their files. A blob that two of them link to counts once.
    """

    checkpoints: list[Overview]
    total_bytes: int

    @property
    def ok(self) -> bool:
        """Whether no checkpoint has a finding that is an error."""
        return all(overview.manifest.ok for overview in self.checkpoints)

    @property
    def pipeline_parameters(self) -> int | None:
        """The parameters of all components, where the checkpoints are those of a pipeline."""
        components = [own for own in self.checkpoints if own.component]
        if not components:
            return None
        return sum(own.manifest.totals.parameters for own in components)

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(
            checkpoints=[overview.to_json() for overview in self.checkpoints],
            pipeline_parameters=self.pipeline_parameters,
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
    """Summarise a checkpoint from its headers.

    If `context`, `batch`, `runtime`, `cache_dtype` or `memory` is given, the summary also estimates
    the memory that it takes to run the model.

    Args:
        target: A file, a folder, a URL or a state dict.
        context: The number of tokens to estimate for. By default it is the length that the model
            was trained on.
        batch: The number of sequences that run at once.
        runtime: The runtime to estimate for. By default it is llama.cpp for a GGUF, and otherwise
            transformers.
        cache_dtype: The type of the key-value cache, such as `fp8` or `q8_0`.
        memory: The memory that the model must fit in, as a number of bytes or as text such as
            `24GiB`.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        A summary of the main checkpoint; or one for each checkpoint, if a folder has no single main
        one. Damage is listed in the findings of each summary's manifest.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        UsageError: An argument of the estimate is not valid.
    """
    session = session_of(options)
    estimate = None
    wants_estimate = (context, batch, runtime, cache_dtype, memory) != (None, 1, None, None, None)
    if wants_estimate:
        from ckptscope.commands.memory import estimator

        estimate = estimator(context, batch, runtime, cache_dtype, memory)
    opening = loading(options, seek_companions=wants_estimate)
    opening["settings_suffice"] = wants_estimate

    overviews = []
    opened: list[Location | None] = []
    unmatched = []
    locations: list[Location] = []
    sizes: dict[str, int] = {}
    for checkpoint in _open_in_turn(target, opening):
        overview = overview_of(checkpoint)
        if estimate:
            overview = overview._replace(memory=estimate(checkpoint))
        overviews.append(overview)
        opened.append(checkpoint.location)
        unmatched.append(checkpoint.unmatched_globs)
        locations += checkpoint.files.locations
        sizes |= _sizes_by_blob(checkpoint)
    mention_unmatched(unmatched, session)

    names = real_names(locations)
    overviews = [item._replace(name=names.get(item.manifest.path)) for item in overviews]
    if not isinstance(target, Mapping) and not options.get("state_key"):
        overviews = _with_pipeline(overviews, opened, target, session)
    return Inspection(overviews, sum(sizes.values()))


def overview_of(checkpoint: Checkpoint) -> Overview:
    """Summarise an open checkpoint."""
    manifest = checkpoint.manifest
    model = checkpoint.model
    bytes_by_dtype: Counter[str] = Counter()
    weight_bytes = 0  # scales are part of what a weight costs; buffers are not
    for tensor, count in _counted_by_shape(manifest):
        size = tensor.bytes * count
        bytes_by_dtype[tensor.dtype] += size
        recount = manifest.recounts.get(tensor.name)
        if recount is None or recount.kind in _PART_OF_A_WEIGHT:
            weight_bytes += size

    bits_per_weight = None
    if manifest.totals.parameters:
        bits_per_weight = 8 * weight_bytes / manifest.totals.parameters
    format_facts = []
    if not checkpoint.composite:  # those are facts of one file
        format_facts = list(checkpoint.format.describe(manifest))
    return Overview(
        manifest=manifest,
        groups=collapse(manifest),
        bytes_by_dtype=dict(bytes_by_dtype.most_common()),
        bits_per_weight=bits_per_weight,
        training=checkpoint.training,
        voice=diagnose_voice(manifest, checkpoint.store, model.config_if_readable),
        quantization=schemes_among(checkpoint.quantized),
        format_facts=format_facts,
        model=_describe(checkpoint)._replace(family=_family_of(checkpoint)),
        adapter=model.adapter.summary if model.adapter else None,
    )


def _open_in_turn(target: Target | StateDict, options: Loading) -> Iterator[Checkpoint]:
    """Yield the main checkpoint, or each of several. Each is closed before the next is opened."""
    if isinstance(target, Mapping):
        yield open_state_dict(target, options)
        return
    session = session_of(options)
    try:
        candidates = resolve(target, options, Scope.MAIN)
    except EmptyFolderError:
        config = session.locate(target).child("config.json")
        if not (options.get("settings_suffice") and config.exists()):
            raise
        candidates = [Candidate(config)]
    for candidate in candidates:
        with open_candidate(candidate, options) as checkpoint:
            yield checkpoint


def _sizes_by_blob(checkpoint: Checkpoint) -> dict[str, int]:
    """Return each file's size by its path; or by its hash, where several paths may link to it."""
    hashes = {str(file): file.named_hash for file in checkpoint.files.locations}
    return {hashes.get(path) or path: size for path, size in checkpoint.manifest.files}


def _with_pipeline(
    overviews: list[Overview], files: list[Location | None], target: Target, session: Session
) -> list[Overview]:
    """Add the list of components to each summary, where the target is a pipeline's folder."""
    folder, kind = locate(target, session)
    if kind is not PathKind.FOLDER:
        return overviews
    from ckptscope.layouts.pipelines import pipeline_at

    pipeline = pipeline_at(folder)
    if pipeline is None:
        return overviews
    taken: dict[Location | None, str] = {}
    if composite := find_composite(folder, list(filter(None, files))):
        taken = {file: name for name, file in composite.components.items()}
    marked = []
    for overview, file in zip(overviews, files, strict=True):
        description = overview.model._replace(
            kind=ModelKind.PIPELINE,
            components=pipeline.present,
            absent_components=pipeline.absent,
            pipeline_class=pipeline.class_name or None,
        )
        marked.append(overview._replace(model=description, component=taken.get(file, "")))
    return marked


def _describe(checkpoint: Checkpoint) -> Description:
    composite = checkpoint.composite
    if composite:
        return _describe_composite(composite)
    if checkpoint.model.adapter:
        return Description(ModelKind.ADAPTER)
    if checkpoint.model.config_fault:  # a finding says so
        return Description()
    model = checkpoint.model
    by_class = describe(model.settings, checkpoint.manifest)
    if model.stated_settings is model.settings:
        return by_class
    as_stated = describe(model.stated_settings, checkpoint.manifest)
    if by_class != as_stated and model.contradicts_class:  # then the defaults are not its sizes
        return as_stated
    return by_class


def _describe_composite(composite: Composite) -> Description:
    from ckptscope.layouts.pipelines import pipeline_at

    description = Description(
        ModelKind.MODEL,
        components=list(composite.components),
        absent_components=list(composite.absent),
    )
    if not composite.is_pipeline:
        return description
    pipeline = pipeline_at(composite.folder)
    class_name = pipeline and pipeline.class_name
    return description._replace(kind=ModelKind.PIPELINE, pipeline_class=class_name or None)


def _family_of(checkpoint: Checkpoint) -> str | None:
    if not may_be_for_diffusion(checkpoint.model.contents.tensors):
        return None
    from ckptscope.model.families import family_of  # which other models need not wait for

    return family_of(checkpoint.model)


def _counted_by_shape(manifest: Manifest) -> list[tuple[Tensor, int]]:
    """Return the tensors that are not aliases, each with how many tensors it stands for.

    One stands for all the ordinary ones of its dtype and shape, since sizes are slow to work out.
    """
    special = []
    ordinary: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in manifest.tensors:
        if tensor.assembly or not tensor.dtype.block_bytes or tensor.name in manifest.recounts:
            special.append(tensor)
        else:
            ordinary[tensor.dtype, tensor.shape].append(tensor)
    counted = [(tensor, 1) for tensor in special if tensor.alias_of is None]
    return counted + [(alike[0], len(alike)) for alike in ordinary.values()]
