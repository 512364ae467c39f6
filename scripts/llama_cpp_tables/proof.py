"""Holds an entry's verdicts to llama.cpp's, on models that the entry was not made from."""

from collections import Counter

from ckptscope.architectures.llama_cpp.header import Header, Verdict
from ckptscope.architectures.llama_cpp.judging import Judge
from ckptscope.architectures.llama_cpp.tables import Common, Entry
from llama_cpp_tables.exploring import Explorer
from llama_cpp_tables.planting import plant_fault, without_each_key, without_each_kind
from llama_cpp_tables.sampling import Change, Recipe, Sample

_RANDOM_MODELS = 80  # each of which, if it runs, is tried again with a fault
_USUAL_MODELS = 4  # of each start
_MANY_LAYERS = Change("block_count", "between(10, 70)")


class Proof:
    """One attempt to prove an entry. All that it tries joins the explorer's samples.

    Attributes:
        errors: The cases in which the entry was wrong.
        tally: How many verdicts had each value of `loads`.
    """

    def __init__(self, explorer: Explorer, entry: Entry, common: Common) -> None:
        self._explorer = explorer
        self._entry = entry
        self._judge = Judge(entry, common)
        self.errors: list[str] = []
        self.tally: Counter[bool | None] = Counter()

    def attempt(self) -> None:
        """Try usual models, deep ones and random ones, sound and with faults."""
        explorer = self._explorer
        for start in explorer.starts:
            usual = [self._try(start) for _ in range(_USUAL_MODELS)]
            running = [sample.header for sample in usual if sample.loads]
            for header in running:
                if doubts := self._verdict(header).doubts:
                    self.errors.append(f"a usual model is not known to load: {doubts[0]}")
            for header in running[:1]:
                for change, changed in without_each_kind(header):
                    self._try_changed(change, changed)
                for change, changed in without_each_key(header, self._entry):
                    self._try_changed(change, changed)
            self._try(start.changed(_MANY_LAYERS))

        for _ in range(_RANDOM_MODELS):
            sample = self._try(explorer.random_recipe())
            if sample.loads:
                self._try_changed(*plant_fault(sample.header, self._entry, explorer.sampler.random))

    def _verdict(self, header: Header) -> Verdict:
        return self._judge.verdict(header, header.values.__getitem__)

    def _agrees(self, header: Header, error: str, case: object) -> bool:
        loads = self._verdict(header).loads
        self.tally[loads] += 1
        if loads in (not error, None):
            return True
        self.errors.append(f"{error or 'it runs'}: {case}")
        return False

    def _try(self, recipe: Recipe) -> Sample:
        sample = self._explorer.add(recipe)
        self._agrees(sample.header, sample.error, recipe)
        return sample

    def _try_changed(self, change: str, header: Header) -> None:
        sampler = self._explorer.sampler
        if not self._agrees(header, sampler.refusal(header), change):
            has_optional = set(header.tensors).__contains__
            self._explorer.samples.append(sampler.complete(header, has_optional))
