"""Finds the types, beyond float32, in which llama.cpp runs each matrix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from ckptscope.architectures.llama_cpp.header import Header
from ckptscope.architectures.llama_cpp.tables import Entry
from llama_cpp_tables.exploring import Explorer
from llama_cpp_tables.sampling import Sample, Sampler, template_of
from llama_cpp_tables.seeds import SEEDS

_BLOCK = 32  # elements of Q8_0, which stands for all quantized types
_TYPE_FAMILIES = {"float16": "float16", "bfloat16": "bfloat16", "Q8_0": "blocks"}


def with_types(entry: Entry, explorer: Explorer) -> Entry:
    """Add the types in which each matrix runs, by trying all at once and halving on failure."""
    untried = {
        (template, dtype)
        for template, rule in entry.tensors.items()
        for dtype in _TYPE_FAMILIES
        if len(rule.shape) > 1 or template in SEEDS["one_row_matrices"]
    }
    proved = set()
    for sample in _samples_for_types(explorer, untried):
        for dtype in _TYPE_FAMILIES:
            templates = _retypable(sample, dtype, untried)
            untried -= {(template, dtype) for template in templates}
            proved |= {
                (it, dtype) for it in _that_run(explorer.sampler, sample.header, templates, dtype)
            }

    def types(template: str) -> list[str]:
        return [name for dtype, name in _TYPE_FAMILIES.items() if (template, dtype) in proved]

    tensors = {name: rule._replace(types=types(name)) for name, rule in entry.tensors.items()}
    return entry._replace(tensors=tensors)


def _samples_for_types(explorer: Explorer, untried: set[tuple[str, str]]) -> Iterator[Sample]:
    """Yield running models whose rows are whole blocks, while they have something to try."""
    tries: Counter[str] = Counter()
    for known in explorer.samples:
        if not (known.loads and known.recipe):
            continue
        templates = set(map(template_of, known.header.tensors))
        wanted = [it for it in templates if (it, "float16") in untried and tries[it] < 4]
        if wanted:
            tries.update(wanted)
            sample = explorer.sampler.sample(known.recipe, unit=_BLOCK)
            if sample.loads:
                yield sample


def _that_run(sampler: Sampler, header: Header, templates: Sequence[str], dtype: str) -> list[str]:
    if not templates or not sampler.refusal(retyped(header, templates, dtype)):
        return list(templates)
    if len(templates) == 1:
        return []
    halves = templates[: len(templates) // 2], templates[len(templates) // 2 :]
    return [template for half in halves for template in _that_run(sampler, header, half, dtype)]


def retyped(header: Header, templates: Sequence[str], dtype: str) -> Header:
    """Return a header in which some tensors have another type."""
    tensors = {
        name: tensor._replace(dtype=dtype) if template_of(name) in templates else tensor
        for name, tensor in header.tensors.items()
    }
    return header._replace(tensors=tensors)


def _retypable(sample: Sample, dtype: str, untried: set[tuple[str, str]]) -> list[str]:
    """Return the sample's templates that are untried in a type, and whose rows suit it."""
    suits: dict[str, bool] = {}
    for name, tensor in sample.header.tensors.items():
        template = template_of(name)
        has_whole_blocks = dtype != "Q8_0" or prod(tensor.shape[-1:]) % _BLOCK == 0
        suits[template] = suits.get(template, True) and has_whole_blocks
    return [template for template in suits if suits[template] and (template, dtype) in untried]
