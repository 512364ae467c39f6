"""One model class with one config: its tensors, and what its loader makes of a file's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ckptscope.architectures import conversions, tables
from ckptscope.architectures.configs import Config
from ckptscope.architectures.conversions import Conversion, ConversionError, Conversions
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.overrides import OLD_ATTENTION
from ckptscope.architectures.skeleton import TOO_LARGE, Expected, Skeleton
from ckptscope.architectures.ties import patterns_of, ties_of
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.shapes import Shape

Shapes = Mapping[str, Shape | None]  # None for a shape that isn't known
# Where a stored tensor goes, the fusion that it takes, and as which of that fusion's sources.
_Destination = tuple[str, Conversion | None, int]

_EXPERT = re.compile(r"experts\.\d+\.")
_ANY_EXPERT = "experts.*."  # as a fusion's pattern has it


class Arrival(NamedTuple):
    """What the loader puts in one of the model's tensors.

    Attributes:
        shape: None if it isn't known, or the stored tensors can't be fused.
        stored: The names of the stored tensors that it is made of.
        is_converted: Whether those are fused, split or transposed.
        has_failed: Whether they can't be.
    """

    shape: Shape | None
    stored: tuple[str, ...]
    is_converted: bool = False
    has_failed: bool = False


class Architecture:
    """The model that a class builds of a config.

    Attributes:
        config: With the class's defaults.
        class_name: Such as `LlamaForCausalLM`.
        skeleton: Its tensors, with the whole models that it is made of.
        tensors: Under the names of the modules, which a file's need not be.
        ties: The tensor that each tied one is the same as.

    Raises:
        NotKnownError: The tables don't cover this config.
        RefusedError: The class would refuse it.
    """

    def __init__(self, config: Config, class_name: str) -> None:
        self.config = config
        self.class_name = class_name
        self.skeleton = Skeleton(config, class_name)
        self.tensors = self.skeleton.tensors
        self.ties = ties_of(self.skeleton)

    @property
    def release(self) -> str:
        """The library and its version, such as `transformers 5.27`."""
        return tables.release(self.config.library)

    @cached_property
    def base_prefix(self) -> str:
        """The module that holds the model without its head. A file's names may have it or not."""
        if not self.skeleton.submodels:
            return ""
        classes = self.skeleton.submodels[0].config.entry.get("classes", {})
        model = classes.get(self.class_name) or self.config.entry["classes"][self.class_name]
        return str(model.get("prefix") or "")

    def may_lack(self, name: str) -> bool:
        """Return whether the loader makes a tensor itself, if a file lacks it."""
        return any(re.search(pattern, name) for pattern in self._patterns["may_lack"])

    def ignores(self, name: str) -> bool:
        """Return whether the loader expects to find a tensor that it has no use for."""
        return any(re.search(pattern, name) for pattern in self._patterns["ignores"])

    @cached_property
    def tied(self) -> list[str]:
        """The tensors on either side of a tie."""
        return list(dict.fromkeys([*self.ties, *self.ties.values()]))

    @cached_property
    def _patterns(self) -> dict[str, list[str]]:
        return {fact: patterns_of(self.skeleton, fact) for fact in ("may_lack", "ignores")}

    def arrivals(self, stored: Shapes) -> tuple[dict[str, Arrival], dict[str, str]]:
        """Return what each of the model's tensors is given, and the tensors that go nowhere.

        Those are returned with the names that the loader looked for a place under.
        """
        loading = self.on_load()
        arrived: dict[str, Arrival] = {}
        unused = {}
        groups: dict[tuple[Conversion, str], dict[int, list[str]]] = {}
        for name, (target, fusion, source) in self._destinations(stored, loading):
            if target not in self.tensors:
                unused[name] = target
            elif fusion:
                groups.setdefault((fusion, target), defaultdict(list))[source].append(name)
            else:
                arrived.setdefault(target, Arrival(stored[name], (name,)))
        for (fusion, target), by_source in groups.items():
            sources = [by_source[source] for source in sorted(by_source)]
            arrived |= self._fused(fusion, target, sources, stored)
        return arrived, unused

    def on_load(self) -> Conversions:
        """Return how the loader renames and fuses a file's tensors."""
        if self.config.library == "transformers":
            return conversions.on_load(self.skeleton.submodels, self.base_prefix)
        renames = [
            Conversion("rename", [f"^{old}", new], [path])
            for path in self.skeleton.old_attention
            for old, new in OLD_ATTENTION.items()
        ]
        return Conversions(renames, [])

    def _destinations(
        self, names: Iterable[str], loading: Conversions
    ) -> Iterator[tuple[str, _Destination]]:
        """Yield each name with where it goes, which is the same for all the experts of a stack."""
        stacked: dict[str, _Destination] = {}
        for name in loading.in_order(names):
            any_expert = _EXPERT.sub(_ANY_EXPERT, name)
            destination = stacked.get(any_expert)
            if destination is None:
                destination = self._destination(name, loading)
                target, fusion, source = destination
                if fusion and _ANY_EXPERT in fusion.sources[source] and target in self.tensors:
                    stacked[any_expert] = destination
            yield name, destination

    def _destination(self, name: str, loading: Conversions) -> _Destination:
        target, fusion, source = loading.renamed(name), None, 0
        if found := loading.fusion_of(target):
            fusion, (target, source) = found
        target = self._with_right_prefix(target)
        if target not in self.tensors and name in self.tensors:  # it had the new name already
            return self._with_right_prefix(name), None, 0
        return target, fusion, source

    def _with_right_prefix(self, name: str) -> str:
        prefix = self.base_prefix
        if not prefix:
            return name
        if name.startswith(prefix) and name[len(prefix) + 1 :] in self.tensors:
            return name[len(prefix) + 1 :]
        return f"{prefix}.{name}" if f"{prefix}.{name}" in self.tensors else name

    def _fused(
        self, fusion: Conversion, target: str, sources: list[list[str]], stored: Shapes
    ) -> dict[str, Arrival]:
        names = tuple(name for own in sources for name in own)
        parts = [[shape for name in own if (shape := stored[name]) is not None] for own in sources]
        targets = fusion.target_names(target)
        if sum(map(len, parts)) < len(names):
            return dict.fromkeys(targets, Arrival(None, names, is_converted=True))
        try:
            made = dict(fusion.convert(target, parts, self._shape_of, self.config))
        except ConversionError:
            return dict.fromkeys(targets, Arrival(None, names, is_converted=True, has_failed=True))
        return {name: Arrival(shape, names, is_converted=True) for name, shape in made.items()}

    def _shape_of(self, name: str) -> Shape | None:
        return self.tensors[name].shape if name in self.tensors else None

    def as_saved(self, names: Iterable[str] | None = None) -> dict[str, tuple[Expected, str]]:
        """Return the tensors of a new file, each with the model's tensor that it is made of.

        Args:
            names: Some of the model's tensors; by default, all.

        Raises:
            NotKnownError: The tables don't say how they are saved.
        """
        saving = Conversions([], [])
        if self.config.library == "transformers":
            saving = conversions.on_save(self.skeleton.submodels, self.base_prefix)
        saved: dict[str, tuple[Expected, str]] = {}
        groups: dict[tuple[Conversion, str], dict[int, list[str]]] = {}
        for name in saving.in_order(self.tensors if names is None else names):
            if found := saving.fusion_of(name):
                fusion, (target, source) = found
                groups.setdefault((fusion, target), defaultdict(list))[source].append(name)
            else:
                saved[saving.renamed(name)] = (self.tensors[name], name)
        for (fusion, target), by_source in groups.items():
            sources = [by_source[source] for source in sorted(by_source)]
            origin = sources[0][0]
            for name, shape in self._split(fusion, target, sources):
                saved[saving.renamed(name)] = (self.tensors[origin]._replace(shape=shape), origin)
            if len(saved) > MAX_TENSORS:
                raise NotKnownError(TOO_LARGE)
        return saved

    def _split(
        self, fusion: Conversion, target: str, sources: list[list[str]]
    ) -> list[tuple[str, Shape]]:
        parts = [[shape for name in own if (shape := self._shape_of(name))] for own in sources]
        try:
            return list(fusion.convert(target, parts, self._shape_of, self.config))
        except ConversionError:
            raise NotKnownError(f"the tables don't say how {sources[0][0]} is saved") from None
