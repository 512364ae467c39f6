"""Rules that need only the headers, and so are run for every command: how a model was saved."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptscope.core.findings import Finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.manifest import RecountKind
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule, rules_in, run_rules
from ckptscope.core.tensors import Storage, Tensor, elements_in
from ckptscope.formats.contents import Contents
from ckptscope.model.model import Model
from ckptscope.model.names import WRAPPERS, has_row_for_each_token, leading_wrappers
from ckptscope.model.training.summary import describe_zero_3

_LEAST_WASTE = 4096  # bytes


class Headers(NamedTuple):
    """What the readers found, with the model's own tensors among all that the file holds."""

    model: Model
    weights: Sequence[Tensor]

    @property
    def contents(self) -> Contents:
        """All that the files hold."""
        return self.model.contents


def header_findings(model: Model, weights: Sequence[Tensor]) -> list[Finding]:
    """Return the signs of a faulty save. `weights` are the model's own tensors, as stored."""
    return run_rules(rules_in(globals()), Headers(model, weights), model.contents.label).findings


@rule("plain-names", code="wrapper-prefix", when=lambda headers: headers.weights)
def plain_names(headers: Headers) -> Iterator[Result]:
    """Names should be the model's own, without what DDP, FSDP or `torch.compile` add."""
    names = [tensor.name for tensor in headers.weights]
    leading = leading_wrappers(names[0])
    if leading and all(name.startswith(leading) for name in names):
        makers = [maker for prefix, maker in WRAPPERS.items() if f".{prefix}" in f".{leading}"]
        message = f"every name starts with `{leading}`, which {' and '.join(makers)} adds"
        yield Failed(message, remedy=f"`ckptscope convert --strip-prefix {leading}` removes it")
        return

    all_names = "\n".join(names)  # one search is quicker than one for each name
    for prefix, maker in WRAPPERS.items():
        if prefix.startswith("_") and prefix in all_names:
            wrapped = [name for name in names if prefix in name]
            message = f"`{prefix}`, which {maker} adds, is in {plural(len(wrapped), 'name')}"
            yield Failed(message, wrapped, remedy="`ckptscope convert --map` can rename them")
    yield Passed()


@rule(
    "gathered-weights",
    code="empty-tensors",
    when=lambda headers: not headers.model.convention.may_lack_weights,
)
def gathered_weights(headers: Headers) -> Iterator[Result]:
    """Weights must not be the empty stand-ins that a sharded trainer keeps on each rank."""
    weights = headers.weights
    empty = [tensor.name for tensor in weights if tensor.shape == (0,)]
    has_empty_weight = any(name.endswith("weight") for name in empty)
    is_mostly_empty = len(empty) > 1 and 2 * len(empty) > len(weights)
    if not (has_empty_weight or is_mostly_empty):
        yield Passed()
        return

    fault = f"{len(empty):,} of {plural(len(weights), 'tensor')} are empty ({some_of(empty)})"
    if zero_3 := describe_zero_3(headers.contents.metadata):
        remedy = "name the folder that has all of the save's files"
        yield Failed(f"{fault}; {zero_3}", empty, remedy=remedy)
    else:
        cause = "probably a sharded save, such as ZeRO-3, that was not gathered"
        yield Failed(f"{fault}; {cause}", empty)


@rule("named-parameters", code="flat-parameters")
def named_parameters(headers: Headers) -> Iterator[Result]:
    """Weights must not be FSDP's flat parameters, each of which holds many without their names."""
    if headers.contents.pieces or "ranks" in headers.contents.details:
        flat = [tensor.name for tensor in headers.weights if tensor.name.endswith("flat_param")]
        if flat:
            yield Failed(
                f"{some_of(flat)}: FSDP recorded no names or shapes of what it holds", flat
            )
    yield Passed()


@rule(
    "last-rank-present",
    code="missing-shard",
    remedy="copy every rank's files into one folder, with the config that they were trained with",
    when=lambda headers: headers.contents.may_lack_last_rank and not headers.contents.partial,
)
def last_rank_present(headers: Headers) -> Iterator[Result]:
    """A save that doesn't record its number of ranks must have the shapes that its config gives."""
    model = headers.model
    ranks = plural(headers.contents.details["ranks"], "rank")
    if model.contradicts_class:
        yield Failed(f"its {ranks} don't give the shapes of its config, so a rank may be lost")
    elif model.architecture is None:
        reason = f"whether it had more than {ranks}, since it doesn't record their number"
        yield Skipped(reason, remedy="put the model's config beside it")
    else:
        yield Passed()


@rule("storage-size", code="oversized-storage")
def storage_size(headers: Headers) -> Iterator[Result]:
    """The tensors in a storage should use at least half of it."""
    names = []
    used_bytes = stored_bytes = 0
    for storage, views in _views_of_sliced_storages(headers.contents.tensors).items():
        ranges = {(view.offset, view.bytes) for view in views}
        used = sum(size for _, size in ranges)
        if 2 * used < storage.size:
            names += [view.name for view in views]
            used_bytes += used
            stored_bytes += storage.size
    if names:
        share = f"{size_text(used_bytes)} of the {size_text(stored_bytes)}"
        yield Failed(f"slices ({some_of(names)}) use {share} stored for them", names)
    yield Passed()


def _views_of_sliced_storages(tensors: Sequence[Tensor]) -> dict[Storage, list[Tensor]]:
    """Return the tensors in each storage of which some tensor uses less than half."""
    sliced = {
        tensor.storage
        for tensor in tensors
        if tensor.storage
        and tensor.storage.size > _LEAST_WASTE
        and 2 * tensor.bytes < tensor.storage.size
    }
    if not sliced:
        return {}
    views = defaultdict(list)
    for tensor in tensors:
        if tensor.storage and tensor.storage in sliced:
            views[tensor.storage].append(tensor)
    return views


def _has_comparable_total(headers: Headers) -> bool:
    """Return whether an index states a total, for a model without scales or packed weights."""
    contents = headers.contents
    stated = contents.metadata.get("total_parameters")
    if type(stated) is not int or stated == 0:
        return False
    if "shards" not in contents.details or contents.findings:
        return False
    # Writers count scales and packed weights differently.
    return all(item.kind is RecountKind.BUFFER for item in headers.model.recounts.values())


@rule("total-parameters", code="index-mismatch", when=_has_comparable_total)
def total_parameters(headers: Headers) -> Iterator[Result]:
    """An index's `total_parameters` must be what its shards hold."""
    stated = headers.contents.metadata["total_parameters"]
    tensors = headers.contents.tensors
    elements = elements_in(tensors)

    # Buffers with unusual names, and a tied head's copy, can't be distinguished from parameters.
    doubtful = elements_in(tensor for tensor in tensors if _may_be_buffer(tensor, headers))
    heads = [tensor.elements for tensor in tensors if has_row_for_each_token(tensor.name)]
    if any(0 <= elements - head - stated <= doubtful for head in (0, *heads)):
        yield Passed()
    else:
        yield Failed(f"it gives {stated:,} as total_parameters, and the shards hold {elements:,}")


def _may_be_buffer(tensor: Tensor, headers: Headers) -> bool:
    name = tensor.name
    is_named_as_parameter = name.endswith(("weight", "bias")) and "correction" not in name
    return name in headers.model.recounts or not is_named_as_parameter
