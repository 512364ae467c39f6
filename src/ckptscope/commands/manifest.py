"""`manifest`: the tensors of files and folders."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, ops_json, tensor_json
from ckptscope.core.errors import AccessError, CkptscopeError, EmptyFolderError
from ckptscope.core.findings import finding
from ckptscope.core.formatting import natural_order
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.loading.manifests import manifest_of_absent
from ckptscope.loading.opening import open_each
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import Targets, as_list
from ckptscope.model.groups import Group
from ckptscope.model.groups import collapse as collapsed
from ckptscope.model.selection import glob_matcher
from ckptscope.sources.location import Entity
from ckptscope.sources.session import Session

Order = Literal["file", "name", "size"]


class Listed(NamedTuple):
    manifest: Manifest
    groups: list[Group] | None
    with_ops: bool = False

    def summary_json(self) -> Json:
        """All but the tensors."""
        fields = checkpoint_json(self.manifest)
        if self.groups is not None:
            fields["groups"] = [group.to_json() for group in self.groups]
        return fields

    def to_json(self) -> Json:
        tensors = [
            tensor_json(tensor, self.manifest)
            | ({"ops": ops_json(tensor)} if self.with_ops else {})
            for tensor in self.manifest.tensors
        ]
        return self.summary_json() | {"tensors": tensors}


@viewable
class Listing(NamedTuple):
    checkpoints: list[Listed]
    failures: list[CkptscopeError]  # targets that could not be opened at all

    @property
    def ok(self) -> bool:
        return not self.failures and all(listed.manifest.ok for listed in self.checkpoints)

    @property
    def totals(self) -> Json:
        each = [listed.manifest.totals for listed in self.checkpoints]
        sums = {
            key: sum(getattr(totals, key) for totals in each)
            for key in ("tensors", "elements", "bytes", "parameters")
        }
        return sums | {"partial": bool(self.failures) or any(totals.partial for totals in each)}

    def summary_json(self) -> Json:
        """All but the checkpoints."""
        return document(totals=self.totals, failures=[error.to_json() for error in self.failures])

    def to_json(self) -> Json:
        checkpoints = [listed.to_json() for listed in self.checkpoints]
        return self.summary_json() | {"checkpoints": checkpoints}


@checked_arguments
def manifest(
    targets: Targets = ".",
    *,
    collapse: bool = False,
    expect: Sequence[str] = (),
    sort: Order = "file",
    ops: bool = False,
    **options: Unpack[Options],
) -> Listing:
    """Lists every checkpoint under the targets. `expect` names files that must be there.

    With `ops`, each tensor of a graph comes with the nodes that use it.
    """
    failures: list[CkptscopeError] = []
    listed = [
        _listed(found.manifest, collapse, sort)._replace(with_ops=ops)
        for found in open_each(targets, loading(options), failures)
    ]
    if expect:
        failures = [error for error in failures if not isinstance(error, EmptyFolderError)]
        names = _not_present(globs_of(expect), targets, session_of(options))
        listed += [_listed(_missing(name), collapse, sort) for name in names]
    return Listing(listed, failures)


def _listed(found: Manifest, collapse: bool, sort: Order) -> Listed:
    groups = collapsed(found) if collapse else None
    if sort == "name":
        found = found._replace(
            tensors=tuple(sorted(found.tensors, key=lambda t: natural_order(t.label)))
        )
        groups = groups and sorted(groups, key=lambda group: natural_order(group.pattern))
    elif sort == "size":
        found = found._replace(
            tensors=tuple(sorted(found.tensors, key=lambda tensor: -tensor.bytes))
        )
        groups = groups and sorted(groups, key=lambda group: -sum(t.bytes for t in group.members))
    return Listed(found, groups)


def _not_present(expected: list[str], targets: Targets, session: Session) -> list[str]:
    """A name may be a path within a folder, a file's own name, or a glob for either."""
    present = []
    for location in map(session.locate, as_list(targets)):
        try:
            present += location.walk()[0] if location.entity() is Entity.FOLDER else [str(location)]
        except AccessError:
            continue  # it is among the failures already
    present = [name.replace("\\", "/") for name in present]
    wanted = {name: glob_matcher([name, f"*/{name}"]) for name in expected}
    return [name for name, matches in wanted.items() if not any(map(matches, present))]


def _missing(name: str) -> Manifest:
    return manifest_of_absent(
        name, finding("missing-file", f"{name} was expected, and is not present")
    )
