"""Chooses the config for weights that were cut, padded, averaged or grafted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptscope.commands.convert.agreement import (
    CHOOSE_ONE,
    differing_settings,
    refuse_other_tokenizers,
)
from ckptscope.commands.convert.companion_files import (
    ConfigChanges,
    add_model_files,
    as_json,
    files_for,
    read_model_files,
    with_tokenizer,
)
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.resizing import (
    Fitted,
    MisfitError,
    fitted_config,
    without_lost_tokens,
)
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.core.steps import StepKind
from ckptscope.layouts.model_files import TOKENIZER_FILES
from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.names import is_output_head, is_surely_token_embedding
from ckptscope.model.settings.config import with_changes
from ckptscope.model.weights import Weight
from ckptscope.transforms.messages import Messages, WarningCode

_HEADS_BY_LAYER = "alignment_heads"  # Whisper's, for the times of words


@dataclass(frozen=True)
class Description:
    """A config that fits the output.

    Attributes:
        source: The one whose config it was made from.
        fitted: The config, and what changed in it.
        tokenizer_source: The one that gives the embedding, and so the tokens their ids.
    """

    source: Checkpoint
    fitted: Fitted
    tokenizer_source: Checkpoint

    def carry(self, destination: Destination, changes: ConfigChanges, messages: Messages) -> None:
        """Add it and its source's other files to the output. Raises as `carry_companions` does."""
        files = files_for(self.source, self.fitted.config, changes, messages)
        if self.tokenizer_source is not self.source:
            files = with_tokenizer(files, read_model_files(self.tokenizer_source, messages))
        generation = self.source.companions.json(GENERATION_CONFIG)
        if stale := self._stale_settings(generation):
            files[GENERATION_CONFIG] = as_json(generation | stale)
        if stale := stale | self._stale_settings(self.source.model.config):
            names = some_of(list(stale))
            messages.note(f"tokens or layers that are gone were taken out of {names}")
        if self.fitted.fewer_tokens:
            files = self._within_vocabulary(files, self.fitted.fewer_tokens, messages)
        add_model_files(files, destination)

    def _stale_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return a new value for each setting that names a token or a layer that is gone."""
        changes = {}
        if self.fitted.fewer_tokens:
            changes = without_lost_tokens(settings, self.fitted.fewer_tokens)
        if self.fitted.has_new_layers and settings.get(_HEADS_BY_LAYER):
            changes[_HEADS_BY_LAYER] = None
        return changes

    def _within_vocabulary(
        self, files: dict[str, bytes], tokens: int, messages: Messages
    ) -> dict[str, bytes]:
        """Return the files without a tokenizer that gives ids which the embedding has lost."""
        last_id = max(self.tokenizer_source.model.tokenizer.tokens, default=0)
        if last_id < tokens:
            return files
        messages.warn(
            WarningCode.FILE_NOT_WRITTEN,
            f"the tokenizer was not written, since its ids go up to {last_id:,} and the embedding "
            f"has {tokens:,} rows; --config FOLDER takes another",
        )
        return {name: data for name, data in files.items() if name not in TOKENIZER_FILES}


def describe(
    sources: Sequence[Checkpoint], weights: Sequence[Weight], changes: Mapping[str, Any]
) -> Description:
    """Return the config of the first source that can be made to fit some weights.

    Args:
        sources: At least one of them has a config.
        weights: The output's.
        changes: Settings that the weights are known to need, as after a merge.

    Raises:
        MisfitError: None can.
        UsageError: Several can, and they describe different models; or an average has
            several tokenizers.
    """
    embedding = _owner(sources, [item for item in weights if is_surely_token_embedding(item.name)])
    head = _owner(sources, [item for item in weights if is_output_head(item.name)])
    is_head_grafted = head is not None and embedding is not None and head is not embedding

    found = []
    causes = []
    for source in sources:
        if not source.model.config:
            continue
        stated = with_changes(source.companions.json("config.json"), changes)
        if is_head_grafted and source.model.is_head_tied:
            stated = with_changes(stated, {TIE_SETTING: False})
        try:
            fitted = fitted_config(stated, source.model, weights)
        except MisfitError as error:
            causes.append(f"with {source.companions.path('config.json')}, {error}")
        else:
            found.append(Description(source, fitted, embedding or source))
    if not found:
        raise MisfitError("; ".join(causes[:2]))
    for other in found[1:]:
        _refuse_disagreement(found[0], other)
    if any(weight.has_step(StepKind.AVERAGE) for weight in weights):
        refuse_other_tokenizers([description.source for description in found])
    return found[0]


def _owner(sources: Sequence[Checkpoint], weights: Sequence[Weight]) -> Checkpoint | None:
    """Return the source that the first of these weights comes from."""
    for weight in weights:
        for source in sources:
            if weight.stored in source.manifest.tensors:
                return source
    return None


def _refuse_disagreement(first: Description, other: Description) -> None:
    if differing := differing_settings(first.fitted.config, other.fitted.config):
        paths = [item.source.companions.path("config.json") for item in (first, other)]
        message = (
            f"the output fits both {' and '.join(paths)}, which differ in {some_of(differing)}"
        )
        raise UsageError(message, CHOOSE_ONE)
