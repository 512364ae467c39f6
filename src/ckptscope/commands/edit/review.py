"""Checks a target as it would be after an edit, and refuses an edit that would break it."""

from ckptscope.commands.check.command import check
from ckptscope.commands.check.results import Check, Checked
from ckptscope.commands.edit import bad_values
from ckptscope.commands.edit.draft import Draft
from ckptscope.core.errors import UsageError, malformed
from ckptscope.core.findings import NOT_CHECKED, Finding, Severity, finding
from ckptscope.layouts.files import read_headers
from ckptscope.sources.location import Location
from ckptscope.sources.overlay import NewFiles, Overlay, Spliced

# Fixing one error may reveal another, which is not the edit's fault. These codes always are.
_CODES_OF_BAD_VALUES = ("invalid-config", "template-error", "tokenizer-mismatch")


def review(draft: Draft, new_files: NewFiles) -> list[Finding]:
    """Return the findings that `check --quick` would have after the edit, and not before.

    Raises:
        UsageError: The edit causes an error, as by a value that the loader refuses.
    """
    after = check(Overlay(draft.target, draft.folder, new_files), quick=True)
    bad_values.refuse_raising_templates(draft)
    bad_values.refuse_zero_heads(draft, after)
    has_doubts = any(own.loads is None for own in after.checkpoints)
    if not (_reported(after) or has_doubts):
        return []
    before = check(draft.target, quick=True)
    earlier = {(item.rule, item.brief) for item in _reported(before)}
    new = [item for item in _reported(after) if (item.rule, item.brief) not in earlier]

    earlier_errors = {item.code for item in _reported(before) if item.severity is Severity.ERROR}
    for item in new:
        is_bad_value = item.code in _CODES_OF_BAD_VALUES and item.code not in earlier_errors
        if item.severity is Severity.ERROR and (is_bad_value or not earlier_errors):
            message = f"{draft.target} was not edited, since then {item.brief}"
            raise UsageError(message, "give a value that its loader takes")

    for checked in _no_longer_known_to_load(before, after):
        bad_values.refuse_unknown_model_type(draft, new_files, checked.answer.release)
        message = f"whether it still loads is not known: {checked.answer.why_not_known}"
        new.append(finding(NOT_CHECKED, message, path=checked.manifest.path))
    return new


def refuse_moved_tensors(draft: Draft, new_files: NewFiles) -> None:
    """Raise DamageError unless each new header puts each tensor on the bytes that it had."""
    for path, new in new_files.items():
        if not isinstance(new, Spliced):
            continue
        file = draft.folder.child(path)
        old_places = _places(file, data_bytes=new.rest.size)
        if _places(Overlay(file, draft.folder, new_files), new.rest.size) != old_places:
            raise malformed(file, "its tensors would move with a new header, so it was not edited")


def _places(file: Location, data_bytes: int) -> list[object]:
    """Return a file's tensors, each with its place in the data that ends the file."""
    contents = read_headers(file)
    data_start = contents.files[0].bytes - data_bytes
    return [
        (tensor.name, tensor.dtype, tensor.shape, storage.offset - data_start, storage.size)
        for tensor in contents.tensors
        for storage in tensor.storages
    ]


def _reported(result: Check) -> list[Finding]:
    """Return the errors and warnings, and each note that a chat template gave no prompt."""
    return [
        item
        for checked in result.checkpoints
        for item in checked.manifest.findings
        if item.severity is not Severity.NOTE or item.rule == "template-renders"
    ]


def _no_longer_known_to_load(before: Check, after: Check) -> list[Checked]:
    loaded = {own.manifest.path for own in before.checkpoints if own.loads}
    return [own for own in after.checkpoints if own.loads is None and own.manifest.path in loaded]
