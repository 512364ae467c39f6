"""Whether the files that a loader reads beside the weights can be read at all."""

from collections.abc import Callable
from functools import partial

from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Outcome
from ckptscope.layouts.names import loader_name
from ckptscope.loading.checkpoint import Checkpoint

_JSON_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "adapter_config.json",
)
_OTHER_FILES = ("merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def check_companions(checkpoint: Checkpoint) -> Outcome:
    """Report each damaged file that the checkpoint depends on.

    Raises:
        AccessError: Such a file can't be fetched, so no verdict can be given.
    """
    companions = checkpoint.companions
    is_loaded_from_folder = loader_name(companions.file_name) is not None
    reads: list[Callable[[], object]] = []
    if is_loaded_from_folder or checkpoint.quantized:
        reads.append(checkpoint.model.refuse_unreadable_config)
    if checkpoint.model.adapter:
        reads.append(checkpoint.model.adapter_config)
    if is_loaded_from_folder:
        reads += [partial(companions.json, name) for name in _JSON_FILES]
        reads += [partial(companions.data, name) for name in _OTHER_FILES]
    findings = []
    for read in reads:
        try:
            read()
        except DamageError as error:
            findings.append(error.finding)
    return Outcome([], findings)
