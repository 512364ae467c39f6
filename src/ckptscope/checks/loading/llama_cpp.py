"""The rule on what llama.cpp needs of a GGUF's keys, tokenizer and tensors."""

from collections.abc import Iterator

from ckptscope.checks.loading.configs import ready_to_load
from ckptscope.checks.loading.gguf_kinds import CONVERT_AGAIN, describes_tokenizer, why_not_a_model
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.rules import Failed, Result, Undecided, rule

_WITHOUT_TOKENIZER = (
    "it describes no tokenizer, so it may be for another program; "
    "--for llama.cpp checks it against that loader"
)


@rule(
    "llama-cpp-model",
    code="invalid-config",
    other_codes=("missing-weights", "config-mismatch", "unused-weights", "loader-refuses"),
    remedy=CONVERT_AGAIN,
    needs=ready_to_load,
    when=lambda subject: subject.loader is Loader.LLAMA_CPP,
    loading=True,
)
def llama_cpp_model(subject: Subject) -> Iterator[Result]:
    """A GGUF must have the keys and tokenizer that llama.cpp needs, and exactly its tensors."""
    yield from _results(subject)


def has_refused_tensors(subject: Subject) -> bool:
    """Return whether that rule names tensors of a checkpoint, so that no other need do so."""
    contents = subject.contents
    if subject.loader is not Loader.LLAMA_CPP or contents.format != "gguf" or contents.partial:
        return False
    return any(isinstance(result, Failed) and result.tensors for result in _results(subject))


@shared
def _results(subject: Subject) -> list[Result]:
    contents = subject.contents
    if reason := why_not_a_model(contents):
        return [Undecided(reason)]
    if not (subject.asked_loader or describes_tokenizer(contents)):
        return [Undecided(_WITHOUT_TOKENIZER)]

    # Only a GGUF pays for importing the tables.
    from ckptscope.checks.loading.llama_cpp_results import results_for

    return list(results_for(contents))
