"""Finds the conditions that tell the models that llama.cpp ran from those that it didn't.

A condition becomes a refusal if no model that breached it ran, and if it alone explains several
failures. One that was never seen breached in a model that ran, or that explains failures only some
of the time, becomes a limit: beyond it, the tables say that they don't know.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, permutations, product
from typing import NamedTuple

from ckptscope.architectures.llama_cpp.tables import LAYER, Key
from llama_cpp_tables.fitting import grouped, negated
from llama_cpp_tables.sampling import SCALES, Sample, evaluator_for, layer_of, template_of
from llama_cpp_tables.seeds import SEEDS
from llama_cpp_tables.tensor_rules import presence

Place = tuple[Sample, int]  # one layer of a sample
Places = dict[str, set[Place]]  # by a tensor's template

ENOUGH_FAILURES = 5
_LEAST_SHARE_OF_FAILURES = 0.3  # among a limit's breaches


class Condition(NamedTuple):
    """A formula that must hold, with the words for its breach.

    Attributes:
        required_key: The key, if all that it says is that this must be stated.
        tensor: The optional tensor that it says is needed, or else is unwanted.
        where: In which layers it says that.
        only_limits: Whether it is never a refusal, as for an unwanted tensor.
    """

    formula: str
    words: str
    required_key: str = ""
    tensor: str = ""
    where: str = "True"
    only_limits: bool = False


class Findings(NamedTuple):
    """The chosen conditions.

    Attributes:
        to_repeat: Failures of which more would turn a limit into a refusal.
        unclear: Failures that no condition explains by itself.
        unexplained: Those of them that no limit covers either.
    """

    refusals: list[Condition]
    limits: list[Condition]
    to_repeat: list[Sample]
    unclear: list[Sample]
    unexplained: list[Sample]


class ConditionFinder:
    """Keeps the breaches of each sample, so that adding samples is cheap."""

    def __init__(self, architecture: str, keys: Mapping[str, Key]) -> None:
        self._keys = keys
        self._on_keys = list(_conditions_on_keys(architecture, keys))
        self._breaches: dict[Sample, set[Condition]] = {}
        self._kinds: dict[str, set[Place]] = {}
        self._count_with_kinds = 0

    def find(self, samples: Sequence[Sample]) -> Findings:
        """Return conditions that every failed sample breaches one of."""
        if not self._breaches:
            self._drop_irrelevant(samples)
        breaches: dict[Condition, set[Sample]] = {condition: set() for condition in self._on_keys}
        for sample in samples:
            for condition in self._breached_by(sample):
                breaches[condition].add(sample)
        breaches |= _breaches_in_tensors(samples, self._places_by_kind(samples))

        ran = {sample for sample in samples if sample.loads}
        unexplained = set(samples) - ran
        never_ran = [condition for condition in breaches if not breaches[condition] & ran]
        chosen = _cover(never_ran, breaches, unexplained)
        findings = Findings([], [], [], [], [])
        for condition in chosen:
            rivals = _rivals(condition, chosen)
            its_own = breaches[condition].difference(*(breaches[rival] for rival in rivals))
            is_certain = len(its_own) >= ENOUGH_FAILURES and not condition.only_limits
            if is_certain or _is_demanded(condition.required_key, breaches[condition]):
                findings.refusals.append(condition)
            elif its_own:
                findings.limits.append(condition)
                if not condition.only_limits:
                    repeatable = [it for it in samples if it in its_own and it.recipe]
                    findings.to_repeat.extend(repeatable[:1])
            else:
                breaches[condition] = set()  # the others explain all of its failures

        findings.unclear.extend(sample for sample in samples if sample in unexplained)
        findings.limits.extend(_partial_causes(breaches, ran, unexplained))
        findings.limits.extend(_joint_causes(breaches, ran, unexplained))
        findings.unexplained.extend(sample for sample in samples if sample in unexplained)
        taken = {*findings.refusals, *findings.limits}
        findings.limits.extend(self._never_seen_to_run(never_ran, taken, breaches))

        order = {condition: place for place, condition in enumerate(breaches)}
        findings.refusals.sort(key=order.__getitem__)
        findings.limits.sort(key=lambda condition: order.get(condition, len(order)))
        return findings

    def _never_seen_to_run(
        self,
        never_ran: Sequence[Condition],
        taken: set[Condition],
        breaches: Mapping[Condition, set[Sample]],
    ) -> Iterator[Condition]:
        """Yield the conditions that explain nothing, but without which no model is known to run."""
        for condition in never_ran:
            if condition in taken:
                continue
            in_all_layers = (_unwanted if condition.only_limits else _needed)(condition.tensor)
            is_on_a_kind = condition.where in self._kinds and in_all_layers not in never_ran
            if condition.where == "True" or (is_on_a_kind and breaches[condition]):
                yield condition

    def _drop_irrelevant(self, samples: Sequence[Sample]) -> None:
        """Drop the conditions that speak of keys that this architecture doesn't read."""
        evaluator = evaluator_for(next(it for it in samples if it.loads).header, self._keys)

        def is_relevant(formula: str) -> bool:
            fresh = evaluator.on(evaluator.header)
            fresh.is_met(formula)
            if "nextn_predict_layers" not in formula:  # else it only tells the main layers
                fresh.consulted.pop("nextn_predict_layers", None)
            return fresh.consulted.keys() <= self._keys.keys()

        self._on_keys = [it for it in self._on_keys if is_relevant(it.formula)]
        for kind in filter(is_relevant, SEEDS["candidates"]["layer_kinds"]):
            self._kinds |= {kind: set(), negated(kind): set()}

    def _places_by_kind(self, samples: Sequence[Sample]) -> dict[str, set[Place]]:
        """Return the layers of each kind in the samples, and those that are not of it."""
        for sample in samples[self._count_with_kinds :]:
            evaluator = evaluator_for(sample.header, self._keys)
            for kind, layer in product(self._kinds, range(evaluator.value("layer_span"))):
                if evaluator.value(kind, layer):
                    self._kinds[kind].add((sample, layer))
        self._count_with_kinds = len(samples)
        return self._kinds

    def _breached_by(self, sample: Sample) -> set[Condition]:
        if sample not in self._breaches:
            evaluator = evaluator_for(sample.header, self._keys)
            breached = (it for it in self._on_keys if not evaluator.is_met(it.formula))
            self._breaches[sample] = set(breached)
        return self._breaches[sample]


def _rivals(condition: Condition, chosen: Sequence[Condition]) -> list[Condition]:
    """Return the other conditions that may be the true cause of a condition's failures."""
    others = [other for other in chosen if other != condition]
    if condition.required_key:  # an absent key counts as 0, and so breaches others in turn
        return [other for other in others if other.required_key]
    return others


def _is_demanded(key: str, failures: Iterable[Sample]) -> bool:
    """Return whether llama.cpp itself said that it misses a key."""
    return any(f"not found in model: {it.header.full_key(key)}\n" in it.error for it in failures)


def _cover(
    candidates: Sequence[Condition],
    breaches: Mapping[Condition, set[Sample]],
    unexplained: set[Sample],
) -> list[Condition]:
    """Choose conditions until none explains more, and take what they explain out of the set."""
    chosen = []
    # Those on keys go first, since a model with a refused setting fails whatever its tensors.
    stages = (
        [it for it in candidates if it.required_key],
        [it for it in candidates if not it.tensor],
        candidates,
    )
    for stage in stages:
        while stage:
            best = max(stage, key=lambda condition: len(breaches[condition] & unexplained))
            if not breaches[best] & unexplained:
                break
            chosen.append(best)
            unexplained -= breaches[best]
    return chosen


def _joint_causes(
    breaches: Mapping[Condition, set[Sample]], ran: set[Sample], unexplained: set[Sample]
) -> list[Condition]:
    """Return limits for pairs of conditions that no running model breached both of."""
    candidates = [
        condition
        for condition in breaches
        if condition.where == "True"
        and not any(scale in condition.formula for scale in SCALES)
        and len(breaches[condition] & unexplained) >= ENOUGH_FAILURES
    ]
    candidates.sort(key=lambda condition: len(breaches[condition]))  # the most unusual first
    pairs = {}
    for first, second in combinations(candidates, 2):
        both = breaches[first] & breaches[second]
        if not both & ran and len(both & unexplained) >= ENOUGH_FAILURES:
            formula = f"{grouped(first.formula)} or {grouped(second.formula)}"
            pairs[Condition(formula, f"{first.words}, and {second.words}")] = both
    return _cover(list(pairs), pairs, unexplained)


def _partial_causes(
    breaches: Mapping[Condition, set[Sample]], ran: set[Sample], unexplained: set[Sample]
) -> Iterator[Condition]:
    """Yield conditions whose breach often fails, and take what they explain out of the set."""

    def share(condition: Condition) -> float:
        failures = len(breaches[condition] & unexplained)
        return failures / (failures + len(breaches[condition] & ran) + 1)

    candidates = [condition for condition in breaches if condition.where == "True"]
    while unexplained:
        best = max(candidates, key=share)
        if share(best) < _LEAST_SHARE_OF_FAILURES:
            return
        yield best
        unexplained -= breaches[best]


def _conditions_on_keys(architecture: str, keys: Mapping[str, Key]) -> Iterator[Condition]:
    for name in keys:
        yield Condition(f"states('{name}')", f"it lacks the key {name}", required_key=name)
    for name, key in keys.items():
        if key.type in ("uint32", "float32"):
            yield Condition(f"key('{name}', 1) != 0", "a needed setting is 0")
    seeded = SEEDS["conditions"] | SEEDS["own_conditions"].get(architecture, {})
    for formula, words in seeded.items():
        yield Condition(formula, words)


def _breaches_in_tensors(
    samples: Sequence[Sample], kinds: Mapping[str, set[Place]]
) -> dict[Condition, set[Sample]]:
    """Return, for each condition on optional tensors, the samples that breach it."""
    present, absent = _places_of_optional_tensors(samples)
    places = {}
    for template in present:
        places[_needed(template)] = absent[template]
        places[_unwanted(template)] = present[template]
    plain = [template for template in present if not template.endswith(SCALES)]
    for template, kind in product(plain, kinds):
        if LAYER in template:
            places[_needed(template, kind)] = absent[template] & kinds[kind]
            places[_unwanted(template, kind)] = present[template] & kinds[kind]
    for template, other in permutations(plain, 2):
        if (LAYER in template) == (LAYER in other):
            places[_needed(template, presence(other))] = absent[template] & present[other]
            places[_needed(template, f"misses('{other}', i)")] = absent[template] & absent[other]
    return {condition: {sample for sample, _ in places[condition]} for condition in places}


def _places_of_optional_tensors(samples: Sequence[Sample]) -> tuple[Places, Places]:
    """Return where each tensor that is ever optional was present, and where it was absent."""
    requests = [
        (template_of(name), (sample, layer_of(name)), request)
        for sample in samples
        if not sample.trace.error
        for name, request in sample.trace.requests.items()
    ]
    optional = dict.fromkeys(template for template, _, request in requests if request.is_optional)
    present: Places = {template: set() for template in optional}
    absent: Places = {template: set() for template in optional}
    for template, place, request in requests:
        if template in optional:
            places = present if request.is_present else absent
            places[template].add(place)
    return present, absent


def _needed(template: str, where: str = "True") -> Condition:
    formula = _in_no_layer(f"misses('{template}', i)", where)
    return Condition(formula, f"it lacks {template}", tensor=template, where=where)


def _unwanted(template: str, where: str = "True") -> Condition:
    formula = _in_no_layer(f"has('{template}', i)", where)
    words = f"it has {template}" if where == "True" else f"it has {template} in an unusual layer"
    return Condition(formula, words, tensor=template, where=where, only_limits=True)


def _in_no_layer(fact: str, where: str) -> str:
    if where != "True":
        fact = f"{fact} and {where}"
    return f"not any([{fact} for i in range(layer_span)])"
