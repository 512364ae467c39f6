"""Finds the keys and optional tensors of an architecture, and tries a change to each."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import starmap

from ckptscope.architectures.llama_cpp.header import SHARED_PREFIXES, Header
from ckptscope.architectures.llama_cpp.tables import LAYER, Key
from llama_cpp_tables.sampling import (
    ONE_LAYER,
    SOME_LAYERS,
    Change,
    Recipe,
    Sample,
    Sampler,
    switch_of,
)
from llama_cpp_tables.seeds import SEEDS

_TYPES_IN_ERRORS = {"u32": "uint32", "u16": "uint16", "i32": "int32", "f32": "float32"}
_TYPES_IN_ERRORS |= {"bool": "bool", "str": "string"}
# For a key that the seeds don't mention: a value, and then its zero.
_DRAWS_BY_TYPE = {
    "uint32": ("between(1, 9)", "0"),
    "float32": ("between(1, 40) / 8", "0.0"),
    "bool": ("True", "False"),
}
_TRIES_OF_A_HARMFUL_CHANGE = 2
_TRIES_IN_ONE_LAYER = 8


class NotProvedError(Exception):
    """The generator can't make a table that agrees with llama.cpp."""


def probe_key(sampler: Sampler, header: Header, name: str) -> Key | None:
    """Return how llama.cpp reads a key, from its complaints. It makes none about some arrays."""
    error = sampler.trace(header.with_key(name, 1, "int8")).error
    expected = re.search(r"has wrong type i8 but expected type (\w+)", error)
    if not expected or expected[1] not in _TYPES_IN_ERRORS:
        return None
    type_name = _TYPES_IN_ERRORS[expected[1]]

    error = sampler.trace(header.with_key(name, [1] * 99, "int32[]")).error
    length = re.search(r"wrong array length; expected (\d+)", error)
    if "has wrong type arr" in error or "expected scalar" in error:
        return Key(type_name)
    if not length:
        return Key(type_name, "ignored")
    layers = header.values[header.full_key("block_count")]
    if int(length[1]) != layers:
        return Key(type_name, int(length[1]))
    # The length may equal the number of layers by chance. Then the same array fits one layer more.
    longer = header.with_key("block_count", layers + 1, "uint32")
    error = sampler.trace(longer.with_key(name, [1] * 99, "int32[]")).error
    return Key(type_name, layers if f"expected {layers}," in error else "per layer")


class Explorer:
    """Gathers samples of one architecture.

    Attributes:
        samples: All that were tried.
        keys: Those that the architecture reads.
        starts: The usual models, all of which load.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.samples: list[Sample] = []
        self.keys: dict[str, Key] = {}
        self.starts: list[Recipe] = []
        self._harmless: dict[str, list[tuple[Change, ...]]] = {}  # by the start's traits
        self._harmful: dict[str, list[tuple[Change, ...]]] = {}

    def explore(self) -> None:
        """Try each change by itself, and then those that it opens the way to."""
        for traits in SEEDS["architectures"][self.sampler.architecture]:
            start = self._find_start(traits)
            self.starts.append(start.recipe)
            self._harmless[traits], self._harmful[traits] = [], []
            seen: set[str] = set()
            queue = deque(self._next_recipes(start, seen))
            for case in SEEDS["special_cases"].get(self.sampler.architecture, []):
                queue.append(start.recipe.changed(*starmap(Change, case.items())))
            while queue:
                recipe = queue.popleft()
                tries = (self.add(recipe) for _ in range(_TRIES_OF_A_HARMFUL_CHANGE))
                loaded = next((sample for sample in tries if sample.loads), None)
                if loaded:
                    queue.extend(self._next_recipes(loaded, seen))
                kept = self._harmless if loaded else self._harmful
                kept[traits].append(recipe.changes)
            self._explore_harmful_tensors(start.recipe)

    def _explore_harmful_tensors(self, start: Recipe) -> None:
        """Find in which layers a change to a tensor does harm, and whether another undoes that."""
        harmful = [group for group in self._harmful[start.traits] if group[-1].is_tensor]
        others = [group for group in self._harmless[start.traits] if group[-1].is_tensor]
        for *context, change in harmful:
            if LAYER in change.subject:
                in_one_layer = (*context, change._replace(value=ONE_LAYER))
                self._harmful[start.traits].append(in_one_layer)
                for _ in range(_TRIES_IN_ONE_LAYER):
                    self.add(self.varied(start.changed(*in_one_layer)))
            for other in (*others, *harmful):
                both = (*other, *context, change)
                if self.add(start.changed(*both)).loads:
                    self._harmless[start.traits].append(both)

    def varied(self, recipe: Recipe) -> Recipe:
        """Return a recipe with a few harmless changes more, so that none is taken for a cause."""
        groups = self.sampler.random.sample(self._harmless[recipe.traits], 3)
        changes = (change for group in groups for change in group)
        return recipe._replace(changes=(*changes, *recipe.changes))

    def add(self, recipe: Recipe) -> Sample:
        """Try a recipe, and keep the sample."""
        self.samples.append(self.sampler.sample(recipe))
        return self.samples[-1]

    def random_recipe(self, harm: float = 0.2) -> Recipe:
        """Return a start with several harmless changes and, by the chance `harm`, a harmful one."""
        random = self.sampler.random
        start = random.choice(self.starts)
        harmless = self._harmless[start.traits]
        chosen = random.sample(harmless, random.randint(0, len(harmless) // 4))
        if random.random() < harm:
            chosen = [*chosen[:5], random.choice(self._harmful[start.traits])]
        changes = [change for group in chosen for change in group]
        for number, change in enumerate(changes):
            if change.is_tensor and random.random() < 0.3:
                mode = random.choice((SOME_LAYERS, ONE_LAYER))
                changes[number] = change._replace(value=mode)
        return start.changed(*changes)

    def isolate(self, failed: Sample) -> Recipe:
        """Return the fewest of a failed sample's changes with which models still fail."""
        assert failed.recipe
        recipe = failed.recipe
        for change in dict.fromkeys(recipe.changes):
            fewer = recipe._replace(changes=tuple(it for it in recipe.changes if it != change))
            if any(self.add(fewer).error == failed.error for _ in range(2)):
                recipe = fewer
        return recipe

    def _find_start(self, traits: str) -> Sample:
        """Return a usual model that loads. Keys that it turns out to need become usual."""
        errors = []
        for attempt in range(24):
            sample = self.sampler.sample(Recipe(traits, has_optional=attempt % 4 > 1))
            if sample.loads:
                self.samples.append(sample)
                return sample
            errors.append(sample.error)
            if absent := re.search(r"key not found in model: [^.]+\.(\S+)", sample.error):
                key = probe_key(self.sampler, sample.header, absent[1])
                if key and key.type in _DRAWS_BY_TYPE:
                    self.sampler.usual[absent[1]] = _DRAWS_BY_TYPE[key.type][0]
        raise NotProvedError(f"no usual model loads: {errors[-1]}")

    def _next_recipes(self, sample: Sample, seen: set[str]) -> Iterator[Recipe]:
        """Yield a recipe for each change to what llama.cpp first asked of this sample."""
        assert sample.recipe
        for name in self.own_keys(sample):
            if name not in seen:
                seen.add(name)
                for formula in self._draws(sample.header, name):
                    yield sample.recipe.changed(Change(name, formula))
        requests = sample.trace.requests
        for name, request in requests.items():
            switch = switch_of(name)
            if request.is_optional and switch not in seen and min(request.shape) > 0:
                seen.add(switch)
                alike = [it for other, it in requests.items() if switch_of(other) == switch]
                for is_present in sorted({it.is_present for it in alike if it.is_optional}):
                    yield sample.recipe.changed(Change(switch, str(not is_present), is_tensor=True))

    def own_keys(self, sample: Sample) -> list[str]:
        """Return the keys that were read of a sample, but for those of every architecture."""
        prefix = f"{self.sampler.architecture}."
        names = (key.removeprefix(prefix) for key in sample.trace.keys)
        return [it for it in names if it in SEEDS["draws"] or not it.startswith(SHARED_PREFIXES)]

    def _draws(self, header: Header, name: str) -> list[str]:
        """Learn a key's type, and return the formulas that draw its unusual values."""
        seeded = SEEDS["draws"].get(name, [])[1:]
        if name not in self.keys:
            key = probe_key(self.sampler, header, name)
            if key is None and not seeded:
                raise NotProvedError(f"the type of {name} is not known")
            self.keys[name] = key or Key("string[]")
        value, zero = _DRAWS_BY_TYPE.get(self.keys[name].type, ("None", "None"))
        if name not in SEEDS["draws"] or self.keys[name].type == "float32":
            seeded = [value]
        if name in SEEDS["never_zero"]:
            zero = "None"
        formulas = dict.fromkeys([*seeded, zero, "None"])
        if name not in self.sampler.usual and header.full_key(name) not in header.values:
            del formulas["None"]  # that is no change
        return list(formulas)
