"""`tree`: a checkpoint's names as a hierarchy."""

from typing import NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Role
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading
from ckptscope.model.hierarchy import Node, build_tree
from ckptscope.sources.session import Target


@viewable
class Tree(NamedTuple):
    manifest: Manifest
    root: Node
    depth: int | None
    plumbing: int  # tensors left out of the tree

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    def to_json(self) -> Json:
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
    """`depth` counts from `node`. `collapse` folds identical sibling layers."""
    with open_model(target, loading(options)) as checkpoint:
        manifest = checkpoint.manifest
    shown = [t for t in manifest.tensors if t.role is not Role.PLUMBING or options.get("all")]
    root = build_tree(manifest, shown, None if manifest.unreadable else node, collapse)
    return Tree(manifest, root, depth, len(manifest.tensors) - len(shown))
