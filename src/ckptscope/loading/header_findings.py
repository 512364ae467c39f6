"""Signs, in the headers alone, of how a checkpoint was saved."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.manifest import Recount, RecountKind
from ckptscope.core.tensors import Storage, Tensor, elements_in
from ckptscope.formats.contents import Contents
from ckptscope.model.names import WRAPPERS, leading_wrappers
from ckptscope.model.training.summary import describe_zero_3

_LEAST_WASTE = 4096
_UNGATHERED = "probably a sharded save, such as ZeRO-3, that was not gathered"


def header_findings(contents: Contents, weights: Sequence[Tensor]) -> Iterator[Finding]:
    """`weights` are the model's tensors, among all that the file holds."""
    label, whole = contents.label, contents.tensors
    yield from _wrapper_prefix(label, weights)
    yield from _empty_tensors(label, weights, describe_zero_3(contents.metadata))
    yield from _oversized_storages(label, whole)


def _wrapper_prefix(label: str, tensors: Sequence[Tensor]) -> Iterator[Finding]:
    leading = leading_wrappers(tensors[0].name) if tensors else ""
    if leading and all(tensor.name.startswith(leading) for tensor in tensors):
        makers = " and ".join(
            maker for prefix, maker in WRAPPERS.items() if f".{prefix}" in f".{leading}"
        )
        message = f"{label}: every name starts with `{leading}`, which {makers} adds"
        yield finding(
            "wrapper-prefix", message, f"`ckptscope convert --strip-prefix {leading}` removes it"
        )
        return
    names = "\n".join([tensor.name for tensor in tensors])
    for prefix, maker in WRAPPERS.items():
        if prefix.startswith("_") and prefix in names:
            wrapped = [tensor.name for tensor in tensors if prefix in tensor.name]
            message = (
                f"{label}: `{prefix}`, which {maker} adds, is in {plural(len(wrapped), 'name')}"
            )
            yield finding(
                "wrapper-prefix", message, "`ckptscope convert --map` can rename them", wrapped
            )


def _empty_tensors(
    label: str, tensors: Sequence[Tensor], deepspeed: str | None
) -> Iterator[Finding]:
    empty = [tensor.name for tensor in tensors if tensor.shape == (0,) and tensor.graph is None]
    if any(name.endswith("weight") for name in empty) or 2 * len(empty) > max(2, len(tensors)):
        message = (
            f"{label}: {len(empty):,} of {plural(len(tensors), 'tensor')} are empty "
            f"({some_of(empty)}); {deepspeed or _UNGATHERED}"
        )
        hint = "run `python zero_to_fp32.py . OUT` in the checkpoint's folder" if deepspeed else ""
        yield finding("empty-tensors", message, hint, empty)


def _oversized_storages(label: str, tensors: Sequence[Tensor]) -> Iterator[Finding]:
    suspects = {
        tensor.storage
        for tensor in tensors
        if tensor.storage
        and tensor.storage.size > _LEAST_WASTE
        and 2 * tensor.bytes < tensor.storage.size
    }
    views: dict[Storage, list[Tensor]] = defaultdict(list)
    for tensor in tensors if suspects else ():
        if tensor.storage and tensor.storage in suspects:
            views[tensor.storage].append(tensor)
    used = {
        storage: sum({(view.offset, view.bytes): view.bytes for view in group}.values())
        for storage, group in views.items()
    }
    if wasteful := [storage for storage in views if 2 * used[storage] < storage.size]:
        names = [tensor.name for storage in wasteful for tensor in views[storage]]
        message = (
            f"{label}: slices ({some_of(names)}) use {size_text(sum(used[s] for s in wasteful))} "
            f"of the {size_text(sum(storage.size for storage in wasteful))} stored for them"
        )
        yield finding("oversized-storage", message, tensors=names)


def misstated_parameters(contents: Contents, recounts: Mapping[str, Recount]) -> Iterator[Finding]:
    """An index's `total_parameters`. Writers differ over buffers, scales and packed weights."""
    stated = contents.metadata.get("total_parameters")
    if type(stated) is not int or "shards" not in contents.details or contents.findings:
        return
    if any(item.kind is not RecountKind.BUFFER for item in recounts.values()):
        return
    from ckptscope.model.names import has_row_for_each_token

    tensors = contents.tensors
    # Buffers with unusual names, and a tied head's copy, are more than we can tell apart.
    doubtful = [
        t
        for t in tensors
        if t.name in recounts or not t.name.endswith(("weight", "bias")) or "correction" in t.name
    ]
    elements = elements_in(tensors)
    heads = [0, *(t.elements for t in tensors if has_row_for_each_token(t.name))]
    if stated and not any(0 <= elements - head - stated <= elements_in(doubtful) for head in heads):
        message = (
            f"{contents.label} gives {stated:,} as total_parameters, and the shards hold "
            f"{elements:,}"
        )
        yield finding("index-mismatch", message)
