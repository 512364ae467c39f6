"""Lists the tensors of every checkpoint in files and folders, for the command `manifest`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, ops_json, tensor_json
from ckptscope.core.errors import AccessError, CkptscopeError, EmptyFolderError
from ckptscope.core.findings import finding
from ckptscope.core.formatting import natural_order
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.loading.manifests import manifest_of_absent
from ckptscope.loading.opening import open_each
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import Targets, as_list
from ckptscope.model.groups import Group
from ckptscope.model.groups import collapse as collapse_layers
from ckptscope.model.selection import glob_matcher
from ckptscope.sources.location import PathKind
from ckptscope.sources.session import Session

Order = Literal["file", "name", "size"]


class Listed(NamedTuple):
    """One checkpoint of a listing.

    Attributes:
        manifest: Its tensors, in the order that was asked for.
        groups: With `collapse`, the same with those of repeated layers as one.
        with_ops: Whether to show the nodes of a graph that use each tensor.
    """

    manifest: Manifest
    groups: list[Group] | None
    with_ops: bool = False

    def summary_json(self) -> Json:
        """Return it as plain data, without the tensors."""
        fields = checkpoint_json(self.manifest)
        if self.groups is not None:
            fields["groups"] = [group.to_json() for group in self.groups]
        return fields

    def to_json(self) -> Json:
        """Return it as plain data."""
        tensors = [self._tensor_json(tensor) for tensor in self.manifest.tensors]
        return self.summary_json() | {"tensors": tensors}

    def _tensor_json(self, tensor: Tensor) -> Json:
        fields = tensor_json(tensor, self.manifest)
        if self.with_ops:
            fields["ops"] = ops_json(tensor)
        return fields


@viewable
class Listing(NamedTuple):
    """The result of `manifest`.

    Attributes:
        checkpoints: Each one that was found, and then each expected one that was not.
        failures: Why each of the other targets could not be opened at all.
    """

    checkpoints: list[Listed]
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        """Whether every target was opened, and no finding is an error."""
        return not self.failures and all(listed.manifest.ok for listed in self.checkpoints)

    @property
    def totals(self) -> Json:
        """The sums over all checkpoints, and whether anything is missing from them."""
        each = [listed.manifest.totals for listed in self.checkpoints]
        return {
            "tensors": sum(totals.tensors for totals in each),
            "elements": sum(totals.elements for totals in each),
            "bytes": sum(totals.bytes for totals in each),
            "parameters": sum(totals.parameters for totals in each),
            "partial": bool(self.failures) or any(totals.partial for totals in each),
        }

    def summary_json(self) -> Json:
        """Return what `--json` prints, without the checkpoints."""
        return document(totals=self.totals, failures=[error.to_json() for error in self.failures])

    def to_json(self) -> Json:
        """Return what `--json` prints."""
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
    """List the tensors of every checkpoint in some files or folders, from their headers.

    Args:
        targets: One or more files, folders or URLs. A folder is searched for checkpoints.
        collapse: Also group the tensors that repeat in each layer.
        expect: The files that must be present. Each is a path within a folder, a file name, or a
            glob for either.
        sort: The order of the tensors, which is as stored (`file`), by `name`, or by `size` with
            the largest first.
        ops: Also give the nodes of an ONNX graph that use each tensor.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        A manifest of each checkpoint, with any damage in its findings. A target that can't be
        opened is listed in `failures`, and doesn't stop the others.
    """
    failures: list[CkptscopeError] = []
    listed = []
    for checkpoint in open_each(targets, loading(options), failures):
        listed.append(_arrange(checkpoint.manifest, collapse, sort, ops))
    if expect:
        # The files that an empty folder lacks say more than that it is empty.
        failures = [error for error in failures if not isinstance(error, EmptyFolderError)]
        for name in _absent_files(globs_of(expect), targets, session_of(options)):
            cause = finding("missing-file", f"{name} was expected, and is not present")
            listed.append(_arrange(manifest_of_absent(name, cause), collapse, sort, ops=False))
    return Listing(listed, failures)


def _arrange(found: Manifest, collapse: bool, sort: Order, ops: bool) -> Listed:
    groups = None
    if collapse:
        groups = _sort_groups(collapse_layers(found), sort)
    tensors = _sort_tensors(found.tensors, sort)
    return Listed(found._replace(tensors=tuple(tensors)), groups, ops)


def _sort_tensors(tensors: Sequence[Tensor], sort: Order) -> Sequence[Tensor]:
    if sort == "name":
        return sorted(tensors, key=lambda tensor: natural_order(tensor.label))
    if sort == "size":
        return sorted(tensors, key=lambda tensor: tensor.bytes, reverse=True)
    return tensors


def _sort_groups(groups: list[Group], sort: Order) -> list[Group]:
    if sort == "name":
        return sorted(groups, key=lambda group: natural_order(group.pattern))
    if sort == "size":
        return sorted(groups, key=_bytes_in, reverse=True)
    return groups


def _bytes_in(group: Group) -> int:
    return sum(tensor.bytes for tensor in group.members)


def _absent_files(expected: Sequence[str], targets: Targets, session: Session) -> list[str]:
    """Return the expected names that match no file among the targets, or under them."""
    present = [path.replace("\\", "/") for path in _paths_among(targets, session)]
    absent = []
    for name in dict.fromkeys(expected):
        matches = glob_matcher([name, f"*/{name}"])
        if not any(map(matches, present)):
            absent.append(name)
    return absent


def _paths_among(targets: Targets, session: Session) -> list[str]:
    """Return the path of each target that is a file, and those within each that is a folder."""
    paths = []
    for location in map(session.locate, as_list(targets)):
        try:
            if location.kind() is PathKind.FOLDER:
                names, _ = location.walk()
                paths += names
            else:
                paths.append(str(location))
        except AccessError:
            continue  # it is among the failures already
    return paths
