"""The layout of a model that was exported as several ONNX graphs, side by side in a folder."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from ckptscope.core.errors import NotFoundError
from ckptscope.core.formatting import some_of
from ckptscope.layouts.layout import Composite, Layout
from ckptscope.layouts.names import is_named_as_graph
from ckptscope.sources.location import Location, PathKind


class GraphFolder(Layout):
    """A folder whose main checkpoints are several, and are all graphs."""

    def composite(self, folder: Location, main: Sequence[Location]) -> Composite | None:
        """Return a folder's main files as components, if they are several graphs."""
        if len(main) < 2 or not all(is_named_as_graph(graph.name) for graph in main):
            return None
        return Composite(folder, dict(zip(_component_names(main), main, strict=True)))


def named_graphs(folder: Location, names: Sequence[str]) -> Composite:
    """Return the graphs that a preset names, in its order, as the components of their folder.

    Raises:
        NotFoundError: The folder lacks one of them.
    """
    present = []
    if folder.kind() is PathKind.FOLDER:
        present = folder.files(recursive=False)
    files = {name: f"{name}.onnx" for name in names}
    missing = [file for file in files.values() if file not in present]
    if missing:
        hint = "the preset needs a folder with all of its graphs"
        raise NotFoundError(f"{folder} lacks {some_of(missing, 10)}", hint)
    return Composite(folder, {name: folder.child(file) for name, file in files.items()})


def _component_names(graphs: Sequence[Location]) -> list[str]:
    """Name each graph by its path below the folder that they share: `text/a.onnx` is `text.a`."""
    paths = [PurePath(str(graph)) for graph in graphs]
    depth = _shared_depth(paths)
    relative_paths = ["/".join(path.parts[depth:]) for path in paths]
    names = [_dotted(path) for path in relative_paths]

    # Two paths may differ only in what a dotted name leaves out. Those stay as they are.
    uses = Counter(names)
    for position, name in enumerate(names):
        if uses[name] > 1:
            names[position] = relative_paths[position]
    return names


def _shared_depth(paths: Sequence[PurePath]) -> int:
    """Return the number of folders, from the top, that all the paths have in common."""
    depth = 0
    for folders in zip(*(path.parent.parts for path in paths), strict=False):
        if len(set(folders)) > 1:
            break
        depth += 1
    return depth


def _dotted(path: str) -> str:
    stem, _, _ = path.rpartition(".")
    return re.sub(r"[^0-9A-Za-z_-]+", ".", stem).strip(".") or "tensor"


LAYOUT = GraphFolder()
