"""Makes one architecture's entry, and proves it on models that it was not made from."""

from collections import Counter
from random import Random

from ckptscope.architectures.llama_cpp.tables import Common, Entry, TensorRule
from llama_cpp_tables.conditions import ENOUGH_FAILURES, ConditionFinder, Findings
from llama_cpp_tables.exploring import Explorer, NotProvedError
from llama_cpp_tables.fitting import grouped, negated
from llama_cpp_tables.program import Program
from llama_cpp_tables.proof import Proof
from llama_cpp_tables.sampling import Recipe, Sampler
from llama_cpp_tables.seeds import SEEDS
from llama_cpp_tables.tensor_rules import TensorFitter
from llama_cpp_tables.tensor_types import with_types

_RANDOM_SAMPLES = 120
_MOST_ROUNDS = 8
_MOST_REPEATS = 4


class EntryMaker:
    """Makes the entry of one architecture.

    Attributes:
        tally: The verdicts in the proof that held: how many of each `loads`.
    """

    def __init__(self, program: Program, architecture: str, common: Common) -> None:
        self.explorer = Explorer(Sampler(program, architecture, Random(architecture)))
        self._common = common
        self._isolated: dict[str, Recipe] = {}  # by the error that it leads to
        self.tally: Counter[bool | None] = Counter()

    def make(self) -> Entry:
        """Fit an entry, and fit it again with whatever disproves it, until a proof holds."""
        explorer = self.explorer
        explorer.explore()
        finder = ConditionFinder(explorer.sampler.architecture, explorer.keys)
        for _ in range(_RANDOM_SAMPLES):
            explorer.add(explorer.random_recipe())

        for _ in range(_MOST_ROUNDS):
            entry = self._fit(finder)
            proof = Proof(explorer, entry, self._common)
            proof.attempt()
            if not proof.errors:
                self.tally = proof.tally
                return with_types(entry, explorer)
        raise NotProvedError(f"its proof keeps failing: {proof.errors[0]}")

    def _find_conditions(self, finder: ConditionFinder) -> Findings:
        """Return the conditions, after more trials of the failures that are poorly understood."""
        explorer = self.explorer
        findings = finder.find(explorer.samples)
        for _ in range(_MOST_REPEATS):
            recipes = [failed.recipe for failed in findings.to_repeat if failed.recipe]
            unclear = [*findings.unexplained, *findings.unclear]
            fresh = [it for it in unclear if it.recipe and it.error not in self._isolated]
            for failed in list({it.error: it for it in fresh}.values())[:3]:
                self._isolated[failed.error] = explorer.isolate(failed)
                recipes.append(self._isolated[failed.error])
            recipes += [it.recipe for it in findings.unexplained[:3] if it.recipe]
            if not recipes:
                break
            for recipe in recipes * (ENOUGH_FAILURES + 1):
                explorer.add(explorer.varied(recipe))
            findings = finder.find(explorer.samples)

        if findings.unexplained:
            failed = findings.unexplained[0]
            cause = self._isolated.get(failed.error) or failed.header.values
            raise NotProvedError(f"no condition explains this: {failed.error}, with {cause}")
        return findings

    def _fit(self, finder: ConditionFinder) -> Entry:
        explorer = self.explorer
        findings = self._find_conditions(finder)
        ran = [sample for sample in explorer.samples if sample.loads]
        read = [set(explorer.own_keys(sample)) for sample in ran]
        if unprobed := set().union(*read) - explorer.keys.keys():
            raise NotProvedError(f"only a rare model has these keys read: {sorted(unprobed)}")
        always_read = set.intersection(*read)
        required = {condition.required_key for condition in findings.refusals}
        keys = {
            name: key._replace(required=name in required, always_read=name in always_read)
            for name, key in explorer.keys.items()
        }
        tensors = _with_needs(TensorFitter(ran, keys).rules(), findings)
        on_values = [it for it in findings.refusals if not (it.required_key or it.tensor)]
        refusals = [it for it in on_values if it.words not in SEEDS["never_refusals"]]
        # The lack of a tensor that no running model was asked for says nothing.
        limits = [it for it in findings.limits if it.only_limits or it.tensor in ("", *tensors)]
        limits += [it for it in on_values if it not in refusals]
        return Entry(
            keys,
            tensors,
            {condition.formula: condition.words for condition in refusals},
            {condition.formula: condition.words for condition in limits},
        )


def _with_needs(rules: dict[str, TensorRule], findings: Findings) -> dict[str, TensorRule]:
    """Make tensors required that the loader takes for optional, but the model can't run without."""
    for condition in findings.refusals:
        rule = rules.get(condition.tensor)
        if rule is None:
            continue
        optional = negated(condition.where)
        if "False" in (optional, rule.optional):
            optional = "False"
        elif rule.optional != "True":
            optional = f"{grouped(rule.optional)} and {optional}"
        rules[condition.tensor] = rule._replace(optional=optional)
    return rules
