"""Says whether llama.cpp loads a GGUF, from its header."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.llama_cpp.evaluation import Evaluator, Slot
from ckptscope.architectures.llama_cpp.header import Fault, Header, Kind, Verdict
from ckptscope.architectures.llama_cpp.keys import judge_keys, keys_text
from ckptscope.architectures.llama_cpp.tables import Common, Entry
from ckptscope.architectures.llama_cpp.tensors import Comparison, compare_tensors, find_repair
from ckptscope.architectures.llama_cpp.vocabulary import (
    MODEL,
    ReadArray,
    judge_token_texts,
    judge_vocabulary,
    token_count,
)
from ckptscope.core.formatting import plural, shape_text, some_of
from ckptscope.core.shapes import Shape

Collapse = Callable[[Sequence[str]], Sequence[str]]
_MOST_SHAPE_FAULTS = 4
_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_UNUSED_REMEDY = "if a newer llama.cpp wrote it, use that; otherwise convert the model without them"
_NOT_COVERED = "the tables don't cover this case"


class Judge:
    """Judges headers of one architecture.

    Args:
        entry: The architecture's own table.
        common: The table that all share.
        collapse: Shortens a list of tensors' names, for messages.
    """

    def __init__(self, entry: Entry, common: Common, collapse: Collapse = list) -> None:
        self._entry = entry
        self._common = common
        self._collapse = collapse

    def verdict(self, header: Header, read_array: ReadArray) -> Verdict:
        """Judge a header. The tokens are read last, and only if nothing else stands in the way."""
        vocabulary = judge_vocabulary(header, self._common)
        model = judge_keys(header, self._entry.keys)
        if model.loads:
            try:
                model = self._judge_model(header)
            except (NotKnownError, RefusedError):
                model = Verdict([], ["its settings are beyond what the tables' formulas cover"])

        verdict = Verdict(model.faults + vocabulary.faults, model.doubts + vocabulary.doubts)
        if verdict.loads and self._common.tokenizers[header.values[MODEL]].needs_tokens:
            return judge_token_texts(header, read_array, self._common)
        return verdict

    def _judge_model(self, header: Header) -> Verdict:
        count = token_count(header) or _embedding_rows(header)  # its absence is reported once
        evaluator = Evaluator(header, self._entry, self._common.definitions, count)
        if breach := next(_breaches(evaluator, self._common.bounds), None):
            return Verdict([], [f"{_NOT_COVERED}: {breach}"])
        if empty := [name for name, tensor in header.tensors.items() if 0 in tensor.shape]:
            return Verdict([], [f"there are no elements in {self._names(empty)}"])
        if refusal := next(_breaches(evaluator, self._entry.refusals), None):
            return Verdict([Fault(Kind.KEY, f"{refusal}, which llama.cpp refuses")], [])
        if breach := next(_breaches(evaluator, self._entry.limits), None):
            return Verdict([], [f"{_NOT_COVERED}: {breach}"])

        comparison = compare_tensors(evaluator)
        if comparison.fits:
            return Verdict([], list(self._type_doubts(header, comparison.used)))
        return Verdict(list(self._tensor_faults(evaluator, comparison)), [])

    def _tensor_faults(self, evaluator: Evaluator, comparison: Comparison) -> Iterator[Fault]:
        if fault := self._one_cause(evaluator, comparison):
            yield fault
            return
        if missing := tuple(slot.name for slot in comparison.missing):
            yield Fault(Kind.MISSING, f"it lacks {self._names(missing)}", missing)
        yield from self._shape_faults(evaluator, comparison.misshapen)
        if unused := tuple(comparison.unused):
            message = f"llama.cpp has no use for {self._names(unused)}, and so refuses the file"
            yield Fault(Kind.UNUSED, message, unused, _UNUSED_REMEDY)

    def _one_cause(self, evaluator: Evaluator, comparison: Comparison) -> Fault | None:
        """Return the fault in one key that explains every difference, if there is one."""
        header = evaluator.header
        misshapen = tuple(slot.name for slot, _ in comparison.misshapen)
        rows = _embedding_rows(header)
        if rows != evaluator.token_count:
            with_rows = Evaluator(header, self._entry, self._common.definitions, rows)
            if compare_tensors(with_rows).fits:
                tokens = plural(evaluator.token_count, "token")
                message = f"its vocabulary has {tokens}, but {self._names(misshapen)} has {rows:,}"
                remedy = "convert it again, with the tokenizer that belongs to these weights"
                return Fault(Kind.VOCABULARY_SIZE, f"{message} rows", misshapen, remedy)

        repair = find_repair(evaluator, comparison)
        if repair is None:
            return None
        key = header.full_key(repair.key)
        stated = keys_text(header, [repair.key]) or f"{key} is absent"
        missing = tuple(slot.name for slot in comparison.missing)
        if missing and not (misshapen or comparison.unused):
            # Either the key is wrong or the last layers were lost, and only the user knows which.
            message = f"it lacks {self._names(missing)}: {stated}, but its tensors fit "
            return Fault(Kind.MISSING, f"{message}{repair.value}", missing)
        names = (*misshapen, *comparison.unused)
        message = f"{stated}, but its tensors fit {repair.value} ({self._names(names)})"
        return Fault(Kind.SHAPE, message, names, f"set {key} to {repair.value}")

    def _shape_faults(
        self, evaluator: Evaluator, misshapen: Sequence[tuple[Slot, Shape]]
    ) -> Iterator[Fault]:
        """Yield a fault for each pair of shapes, up to a few, and then one for the rest."""
        header = evaluator.header
        groups: dict[tuple[Shape, Shape], list[Slot]] = {}
        for slot, expected in misshapen:
            groups.setdefault((header.tensors[slot.name].shape, expected), []).append(slot)

        listed = list(groups.items())
        for (stored, expected), slots in listed[:_MOST_SHAPE_FAULTS]:
            names = tuple(slot.name for slot in slots)
            shapes = f"{shape_text(stored)}, not {shape_text(expected)}"
            message = f"the shape of {self._names(names)} is {shapes}"
            keys = evaluator.keys_behind(*slots[0].rule.shape, layer=slots[0].layer)
            if settings := keys_text(header, keys):
                message += f" ({settings})"
            yield Fault(Kind.SHAPE, message, names)
        if rest := tuple(slot.name for _, slots in listed[_MOST_SHAPE_FAULTS:] for slot in slots):
            yield Fault(Kind.SHAPE, f"the shape is also wrong in {self._names(rest)}", rest)

    def _type_doubts(self, header: Header, used: Sequence[Slot]) -> Iterator[str]:
        """Yield a doubt for each type in which llama.cpp was not seen to run some tensors."""
        proved = {slot.name: ("float32", *slot.rule.types) for slot in used}
        readable = (*_FLOAT_TYPES, "blocks")  # which is all that a skipped tensor has to be
        untried: dict[str, list[str]] = {}
        for name, tensor in header.tensors.items():
            family = "blocks" if tensor.dtype in self._common.block_types else tensor.dtype
            if family not in proved.get(name, readable):
                untried.setdefault(tensor.dtype, []).append(name)
        for dtype, names in untried.items():
            yield f"llama.cpp was not seen to run {self._names(names)} as {dtype}"

    def _names(self, names: Sequence[str]) -> str:
        return some_of(self._collapse(names))


def _breaches(evaluator: Evaluator, conditions: Mapping[str, str]) -> Iterator[str]:
    """Yield the words for each condition that doesn't hold, with the values behind it."""
    for condition, words in conditions.items():
        if not evaluator.is_met(condition):
            settings = keys_text(evaluator.header, evaluator.keys_behind(condition))
            yield f"{words} ({settings})" if settings else words


def _embedding_rows(header: Header) -> int:
    embedding = header.tensors.get("token_embd.weight")
    return embedding.shape[0] if embedding and embedding.shape else 0
