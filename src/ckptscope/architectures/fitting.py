"""Compares a file's tensors with a model's, as the loader does."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.architectures.architecture import Architecture, Arrival, Shapes
from ckptscope.architectures.errors import NotKnownError
from ckptscope.core.shapes import Shape


class Misshapen(NamedTuple):
    """A stored tensor, and the shape that the model needs of it. None stands for no such tensor."""

    name: str
    found: Shape
    needed: Shape | None


class Fit(NamedTuple):
    """How a file's tensors fit a model. Each is named as the file would have it.

    Attributes:
        missing: Those that the loader leaves random, or can't do without.
        misshapen: Those that it refuses.
        unused: Those that it has no use for, and doesn't expect.
        unknown: Those whose shape isn't known, in the file or in the model.
        faulty: The model's own names for those that are missing or misshapen.
    """

    missing: list[str]
    misshapen: list[Misshapen]
    unused: list[str]
    unknown: list[str]
    faulty: set[str]

    @property
    def is_faulty(self) -> bool:
        """Whether the model would be refused, or be left partly random."""
        return bool(self.missing or self.misshapen)


def fit(architecture: Architecture, stored: Shapes) -> Fit:
    """Return how the tensors of a file fit a model.

    Raises:
        NotKnownError: The loader converts them in a way that the tables lack.
    """
    arrived, unplaced = architecture.arrivals(stored)
    unused = [name for name, target in unplaced.items() if not architecture.ignores(target)]
    absent = list(_absent(architecture, arrived))
    namer = _Namer(architecture, arrived)
    result = Fit(list(namer.shapes_of(absent)), [], unused, [], set(absent))

    wrong: dict[tuple[str, ...], list[str]] = {}
    for name, arrival in arrived.items():
        needed = architecture.tensors[name].shape if name in architecture.tensors else None
        are_known = None not in (needed, arrival.shape)
        if arrival.has_failed or (are_known and needed != arrival.shape):
            wrong.setdefault(arrival.stored, []).append(name)
            result.faulty.add(name)
        elif not are_known:
            result.unknown.extend(arrival.stored)
    for sources, names in wrong.items():
        _add_faults(result, namer.needs(names, sources), {name: stored[name] for name in sources})
    return result


def _absent(architecture: Architecture, arrived: dict[str, Arrival]) -> Iterator[str]:
    """Yield the tensors that nothing fills. Of several that are tied, one fills all."""
    ties = architecture.ties
    filled = {ties.get(name, name) for name in arrived}
    for name in architecture.tensors:
        if name in filled or name in arrived or ties.get(name, name) != name:
            continue
        sharing = [target for target, source in ties.items() if source == name]
        if not all(map(architecture.may_lack, [name, *sharing])):
            yield name


def _add_faults(result: Fit, needed: Shapes, found: Shapes) -> None:
    """Record what is wrong with the stored tensors that together make one of the model's."""
    known = {name: shape for name, shape in found.items() if shape is not None}
    missing = [name for name in needed if name not in found]
    wrong = [name for name, shape in known.items() if shape != needed.get(name)]
    if not (missing or wrong):  # each is as a new file's, and yet they don't make that tensor
        raise NotKnownError(f"the tables don't say how {next(iter(found))} is loaded")
    result.missing.extend(missing)
    result.misshapen.extend(Misshapen(name, known[name], needed.get(name)) for name in wrong)


class _Namer:
    """Names a model's tensors as one particular file names them."""

    def __init__(self, architecture: Architecture, arrived: dict[str, Arrival]) -> None:
        self._architecture = architecture
        self._arrived = arrived
        prefix = f"{architecture.base_prefix}."
        pairs = [(name, arrival.stored[0]) for name, arrival in arrived.items()]
        self._uses_modules_names = bool(pairs) and all(
            name.removeprefix(prefix) == stored.removeprefix(prefix) for name, stored in pairs
        )
        lacks = (name == prefix + stored for name, stored in pairs)
        self._lacked_prefix = prefix if any(lacks) else ""
        adds = (prefix + name == stored for name, stored in pairs)
        self._added_prefix = prefix if any(adds) else ""

    def _in_file(self, name: str) -> str:
        """Return a name with or without the base model's prefix, as the file has it."""
        return self._added_prefix + name.removeprefix(self._lacked_prefix)

    def shapes_of(self, names: list[str]) -> dict[str, Shape | None]:
        """Return the shapes of the stored tensors that would fill some of the model's."""
        shapes = {name: self._architecture.tensors[name].shape for name in names}
        if names and not self._uses_modules_names:
            shapes = self._as_saved(names) or shapes
        return {self._in_file(name): shape for name, shape in shapes.items()}

    def needs(self, names: list[str], sources: tuple[str, ...]) -> Shapes:
        """Return what some stored tensors should be, which together fill these of the model's."""
        if len(sources) == len(names) == 1 and not self._arrived[names[0]].is_converted:
            return {sources[0]: self._architecture.tensors[names[0]].shape}
        siblings = [name for name, own in self._arrived.items() if own.stored == sources]
        needed = self._as_saved(siblings)
        if len(needed) == len(sources) == 1:
            return dict(zip(sources, needed.values(), strict=True))
        return {self._in_file(name): shape for name, shape in needed.items()}

    def _as_saved(self, names: list[str]) -> dict[str, Shape | None]:
        try:
            saved = self._architecture.as_saved(names)
        except NotKnownError:
            return {}
        return {name: tensor.shape for name, (tensor, _) in saved.items()}
