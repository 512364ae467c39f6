"""Fits the rule for each tensor to what llama.cpp asked of the models that it ran."""

from collections.abc import Mapping, Sequence

import numpy as np

from ckptscope.architectures.llama_cpp.tables import LAYER, Key, TensorRule
from llama_cpp_tables.exploring import NotProvedError
from llama_cpp_tables.fitting import Rows, SizeFitter, fit_truth
from llama_cpp_tables.program import Request
from llama_cpp_tables.sampling import SCALES, Sample, evaluator_for, layer_of, template_of
from llama_cpp_tables.seeds import SEEDS


def presence(template: str) -> str:
    """Return the formula that says whether a tensor exists."""
    return f"has('{template}', i)" if LAYER in template else f"has('{template}')"


class TensorFitter:
    """Holds a row for each layer of each sample, with the candidates' values and the requests."""

    def __init__(self, samples: Sequence[Sample], keys: Mapping[str, Key]) -> None:
        counts = [name for name, key in keys.items() if key[:2] == ("uint32", "refused")]
        sizes = [*SEEDS["candidates"]["sizes"], *(f"key('{name}')" for name in counts)]
        facts = SEEDS["candidates"]["facts"]
        columns: dict[str, list[int]] = {formula: [] for formula in (*sizes, *facts)}
        self._requests: dict[str, dict[int, Request]] = {}  # by template, and then by row
        self._first_rows: list[int] = []
        self._earlier: dict[str, set[str]] = {}  # the optional tensors that precede each
        count = 0
        for sample in samples:
            evaluator = evaluator_for(sample.header, keys)
            layers = evaluator.value("layer_span")
            for formula, column in columns.items():
                column += [evaluator.value(formula, layer) for layer in range(layers)]
            for name, request in sample.trace.requests.items():
                self._requests.setdefault(template_of(name), {})[count + layer_of(name)] = request
            self._note_order(sample)
            self._first_rows.append(count)
            count += layers

        self._count = count
        self._facts = {fact: np.array(columns[fact], bool) for fact in facts}
        self._sizes = SizeFitter({size: np.array(columns[size]) for size in sizes}, self._facts)

    def rules(self) -> dict[str, TensorRule]:
        """Return each tensor's rule, in the order in which they were first asked for."""
        return {template: self._rule(template) for template in self._requests}

    def _note_order(self, sample: Sample) -> None:
        """Note what the loader may know of when it asks for a tensor: only what came before."""
        optional: dict[tuple[bool, int], list[str]] = {}
        for name, request in sample.trace.requests.items():
            template = template_of(name)
            before = optional.setdefault((LAYER in template, layer_of(name)), [])
            self._earlier.setdefault(template, set()).update(before)
            if request.is_optional and not template.endswith(SCALES):
                before.append(template)

    def _rule(self, template: str) -> TensorRule:
        requests = self._requests[template]
        is_layered = LAYER in template
        everywhere = np.ones(self._count, bool) if is_layered else self._mask(self._first_rows)
        asked = self._mask(list(requests))
        optional = self._mask([row for row, it in requests.items() if it.is_optional])
        skipped = self._mask([row for row, it in requests.items() if it.is_skipped])
        facts = self._facts_for(template)

        formulas = [
            fit_truth(asked, everywhere, facts),
            fit_truth(optional, asked, facts),
            fit_truth(skipped, asked, facts),
        ]
        rank = max(len(request.shape) for request in requests.values())
        shapes = np.zeros((self._count, rank), np.int64)
        for row, request in requests.items():
            shapes[row] = (1,) * (rank - len(request.shape)) + request.shape
        formulas += [self._sizes.fit(shapes[:, axis], asked) for axis in range(rank)]

        fitted = [formula for formula in formulas if formula]
        if len(fitted) < len(formulas):
            raise NotProvedError(f"no formula fits a part of {template}: {formulas}")
        return TensorRule(fitted[3:], *fitted[:3])

    def _facts_for(self, template: str) -> dict[str, Rows]:
        """Return the seeds' facts, and whether each tensor that it may depend on exists."""
        if template.endswith(SCALES):
            weight = template.rpartition(".")[0] + ".weight"
            own = {presence(weight): self._presence(weight)} if weight in self._requests else {}
        else:
            own = {}
        others = {
            presence(other): self._presence(other)
            for other in self._requests
            if other in self._earlier[template]
        }
        return own | self._facts | others

    def _presence(self, template: str) -> Rows:
        return self._mask([row for row, it in self._requests[template].items() if it.is_present])

    def _mask(self, rows: list[int]) -> Rows:
        mask = np.zeros(self._count, bool)
        mask[rows] = True
        return mask
