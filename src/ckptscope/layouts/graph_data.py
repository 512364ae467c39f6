"""The layout of an ONNX graph that keeps its weights in files of raw data.

Such a file has no header and may start with anything, so only the graph can say what it is.
"""

import posixpath
from collections.abc import Sequence

from ckptscope.core.errors import AccessError
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import names_beside, read_headers
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.layouts.names import is_named_as_graph
from ckptscope.sources.location import Location


class GraphData(Layout):
    """A data file stands for its graph. The graph's own reader opens the data that it names."""

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return the `.bin` files that hold a graph's data. No other kind looks like weights."""
        suspects = {name for name in names if name.endswith(".bin")}
        found: set[str] = set()
        if not suspects:
            return found
        for graph in filter(is_named_as_graph, names):
            within = posixpath.join(posixpath.dirname(graph), "")
            reachable = [name for name in suspects - found if name.startswith(within)]
            if reachable:  # reading a graph takes time, so most are not read
                used = _files_of(folder.child(graph))
                found.update(name for name in reachable if str(folder.child(name)) in used)
        return found

    def read(self, reading: Reading) -> Contents | None:
        """Read the graph whose data a file of no known format holds; None if there is none."""
        if not reading.contents.has("unknown-format"):
            return None
        graph = _graph_that_uses(reading.file)
        if graph is None:
            return None
        return reading.files.read(graph)


def _graph_that_uses(data: Location) -> Location | None:
    """Return the first graph beside a file that keeps tensors in that file."""
    path = str(data.parent.child(data.name))  # as a graph beside it would spell it
    for name in sorted(filter(is_named_as_graph, names_beside(data))):
        graph = data.parent.child(name)
        if name != data.name and path in _files_of(graph):
            return graph
    return None


def _files_of(graph: Location) -> set[str]:
    """Return the paths of a graph and its data. One that can't be read is reported when opened."""
    try:
        return {file.path for file in read_headers(graph).files}
    except AccessError:
        return set()


LAYOUT = GraphData()
