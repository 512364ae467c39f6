"""Arranges a checkpoint's tensor names as a hierarchy, for the command `tree`."""

from typing import NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Role, Tensor
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading
from ckptscope.model.hierarchy import Node, build_tree
from ckptscope.sources.session import Target


@viewable
class Tree(NamedTuple):
    """The result of `tree`.

    Attributes:
        manifest: The checkpoint's tensors.
        root: The top of the hierarchy, or the node that was asked for.
        depth: The number of levels to show below it; None for all.
        plumbing: The number of a graph's constants that were left out.
    """

    manifest: Manifest
    root: Node
    depth: int | None
    plumbing: int

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return self.manifest.ok

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(**checkpoint_json(self.manifest), tree=self.root.to_json(self.depth))


@checked_arguments
def tree(
    target: Target = ".",
    *,
    depth: int | None = None,
    node: str | None = None,
    collapse: bool = False,
    **options: Unpack[Options],
) -> Tree:
    """Arrange a checkpoint's tensor names as a hierarchy, with the totals of each node.

    Args:
        target: A file, a folder or a URL that holds one model.
        depth: The number of levels to show, counted from `node`. By default all are shown.
        node: The dotted name to start from, such as `model.layers.0`.
        collapse: Show sibling layers that have the same tensors as one.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        The hierarchy. Damage is listed in the manifest's findings.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        UsageError: There is no such node, or the folder holds several models.
    """
    with open_model(target, loading(options)) as checkpoint:
        manifest = checkpoint.manifest
    if manifest.unreadable:
        node = None  # the damage is the thing to say, and not that the node is missing
    shown = shown_tensors(manifest, options)
    root = build_tree(manifest, shown, node, collapse)
    return Tree(manifest, root, depth, plumbing=len(manifest.tensors) - len(shown))


def shown_tensors(manifest: Manifest, options: Options) -> list[Tensor]:
    """Return the tensors that belong in a tree: graph plumbing does only with `all`."""
    if options.get("all"):
        return list(manifest.tensors)
    return [tensor for tensor in manifest.tensors if tensor.role is not Role.PLUMBING]
