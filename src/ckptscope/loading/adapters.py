"""Opens an adapter and fits it to a base, for the commands that apply one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError, damage
from ckptscope.core.formatting import some_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.whole import open_undamaged
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.adapters.merging import Merged, merge
from ckptscope.sources.session import Session, Target


class Applied(NamedTuple):
    checkpoint: Checkpoint  # the adapter's
    adapter: Adapter
    tensors: Mapping[str, Merged]  # by the base's names
    config_changes: Mapping[str, Any]
    left_out: list[str]  # why some of it could not be applied
    new_heads: list[str]


@contextmanager
def open_applied(
    target: Target, base: Checkpoint, strength: float | None, session: Session
) -> Iterator[Applied]:
    """Raises DamageError for an adapter that doesn't fit, and UsageError for any other obstacle."""
    with open_undamaged(target, {"session": session, "seek_companions": True}) as checkpoint:
        path, adapter = checkpoint.manifest.path, checkpoint.model.adapter
        checkpoint.model.adapter_config()  # raises if it is there, and can't be read
        if adapter is None:
            cause = "it has no LoRA's tensors" if checkpoint.manifest.tensors else "it is empty"
            raise UsageError(f"{path} is no adapter: {cause}", "name the adapter's file or folder")
        adapter = adapter if strength is None else adapter.at_strength(strength)
        tensors, config_changes, faults, not_checked, new_heads = merge(adapter, base.model)
        for message, names in (*adapter.faults, *faults):
            raise damage(
                "adapter-mismatch",
                f"{path} doesn't fit {base.manifest.path}: {message}",
                tensors=names,
            )
        if not tensors:
            raise UsageError(
                f"{path} can't be applied: {some_of(not_checked) or 'it is empty'}",
                "merge it with the library that made it",
            )
        yield Applied(checkpoint, adapter, tensors, config_changes, not_checked, new_heads)
