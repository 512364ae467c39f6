"""Decides which files go with the weights in an output folder, so that it loads."""

from collections.abc import Collection, Sequence
from math import prod

from ckptscope.commands.convert.companion_files import (
    ConfigChanges,
    add_model_files,
    carry_companions,
    name_for_loader,
    weights_left_out,
    withhold_companions,
)
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.plan import Planned
from ckptscope.commands.convert.request import Request
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.tensors import Role
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.messages import Messages, WarningCode


class Folder:
    """The folder of one model, or of one component of a pipeline.

    Args:
        sources: That model, as each source has it.
        planned: Its tensors in the output.
        destination: The folder.
        request: What was asked for.
        messages: Takes the warnings about files that are not written.
    """

    def __init__(
        self,
        sources: Sequence[Checkpoint],
        planned: Sequence[Planned],
        destination: Destination,
        request: Request,
        messages: Messages,
    ) -> None:
        self._sources = sources
        self._first = sources[0]
        self._planned = planned
        self._weights = [tensor.weight for tensor in planned]
        self._destination = destination
        self._request = request
        self._messages = messages

    def add_files(self, adapter: FittedAdapter | None, lost_prefixes: Collection[str]) -> None:
        """Name the weights for their loader, and add the other files that still describe them.

        Raises:
            AccessError, DamageError: One of those files can't be read.
            UsageError: The folder has another model's files, or the sources' configs disagree.
        """
        request, first = self._request, self._first
        is_given = request.has_given_config  # and then known to fit, whatever was changed
        if request.is_mapped and not is_given and not self._keeps_names():
            if request.restore_names:
                self._messages.note("no config is made after a map; for one, convert in two steps")
            return  # the names are another program's now
        name_for_loader(first, self._destination)
        if request.folding and not is_given:
            return
        if request.restore_names and not is_given and self._add_files_of_gguf():
            return

        changes = ConfigChanges(self._new_dtype(), request.dequantize, adapter, lost_prefixes)
        if is_given or not self._may_need_another_config():
            carry_companions(first, self._destination, changes, self._messages, is_given)
        else:
            self._carry_fitted(changes)

    def _keeps_names(self) -> bool:
        """Return whether a map has left the weights with the names that a config describes."""
        if not self._first.model.config_if_readable:
            return False
        from ckptscope.commands.convert.resizing import keeps_names

        return any(keeps_names(source.model, self._weights) for source in self._sources)

    def _may_need_another_config(self) -> bool:
        if not any(source.model.config for source in self._sources):
            return False
        is_combined = len(self._sources) > 1
        return is_combined or self._request.is_mapped or bool(weights_left_out(self._first))

    def _carry_fitted(self, changes: ConfigChanges) -> None:
        from ckptscope.commands.convert.describing import describe
        from ckptscope.commands.convert.resizing import MisfitError

        destination, messages = self._destination, self._messages
        settings = changes.adapter.config_changes if changes.adapter else {}
        try:
            description = describe(self._sources, self._weights, settings)
        except MisfitError as error:
            if len(self._sources) == 1 and not self._request.is_mapped:
                # This says what the selection leaves out, which is the plainer cause.
                carry_companions(self._first, destination, changes, messages, False)
            else:
                withhold_companions(destination, f"other weights: {error}", messages)
            return
        name_for_loader(description.source, destination)
        description.carry(destination, changes, messages)

    def _add_files_of_gguf(self) -> bool:
        """Add the config and the tokenizer that a GGUF holds. Return whether it has a config."""
        from ckptscope.commands.convert.gguf_files import files_of_gguf

        dtype = _main_dtype(self._planned)
        files = files_of_gguf(self._first, self._weights, dtype, self._messages)
        add_model_files(files, self._destination)
        return bool(files)

    def _new_dtype(self) -> str | None:
        """Return the dtype for the config to state; None if the source's own still holds."""
        request = self._request
        are_master_weights = "weights" in self._first.manifest.details
        is_combined = request.shares or len(self._sources) > 1
        is_cast = request.rules.dtype or request.dequantize or is_combined
        if is_cast or request.has_given_config or are_master_weights:
            return _main_dtype(self._planned)
        return None


def warn_of_one_file(reason: str, messages: Messages) -> None:
    """Say why the components of a pipeline don't each get a folder."""
    messages.warn(
        WarningCode.FILE_NOT_WRITTEN,
        f"the components are written as one file, without their configs, since {reason}; so "
        "diffusers won't load the folder",
    )


def _main_dtype(planned: Sequence[Planned]) -> str | None:
    """Return the float type that most of the written parameters have."""
    entries = [tensor.entry for tensor in planned if tensor.weight.role is not Role.QUANTIZATION]
    return main_float_dtype((entry.dtype, prod(entry.shape)) for entry in entries)
