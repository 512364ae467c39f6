"""Ties a file of raw data to the graph that keeps its weights there.

Such a file has no header and may start with anything, so only the graph can say what it is.
"""

import posixpath
from collections.abc import Collection

from ckptscope.core.errors import AccessError
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.registry import claimed_by_name
from ckptscope.layouts.files import OpenFiles, names_beside
from ckptscope.sources.location import Location


def graph_that_uses(data: Location) -> Location | None:
    """Return the first graph beside a file that keeps tensors in that file."""
    for name in sorted(filter(_is_named_as_graph, names_beside(data))):
        graph = data.parent.child(name)
        if name != data.name and str(data.parent.child(data.name)) in _files_of(graph):
            return graph
    return None


def data_named_as_weights(folder: Location, names: Collection[str]) -> set[str]:
    """Return those of a folder's `.bin` files that hold a graph's data, and are no checkpoints."""
    suspects = [name for name in names if name.endswith(".bin")]
    found: set[str] = set()
    for graph in filter(_is_named_as_graph, names):
        within = posixpath.join(posixpath.dirname(graph), "")
        reachable = [name for name in suspects if name.startswith(within) and name not in found]
        if reachable:  # reading a graph takes time, so most are not read
            used = _files_of(folder.child(graph))
            found.update(name for name in reachable if str(folder.child(name)) in used)
    return found


def _is_named_as_graph(name: str) -> bool:
    claimed = claimed_by_name(name)
    return claimed is not None and claimed.convention is ConventionName.ONNX


def _files_of(graph: Location) -> set[str]:
    """Return the paths of a graph and its data. One that can't be read is reported when opened."""
    files = OpenFiles()
    try:
        return {file.path for file in files.read(graph).files}
    except AccessError:
        return set()
    finally:
        files.close()
