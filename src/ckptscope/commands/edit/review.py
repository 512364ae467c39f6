"""Checks a target as it would be after an edit, and refuses an edit that would break it."""

from ckptscope.commands.check.command import check
from ckptscope.commands.check.results import Check
from ckptscope.commands.edit.draft import Draft
from ckptscope.core.errors import UsageError, malformed
from ckptscope.core.findings import NOT_CHECKED, Finding, Severity, finding
from ckptscope.layouts.files import read_headers
from ckptscope.sources.location import Location
from ckptscope.sources.overlay import NewFiles, Overlay, Spliced

# Mending one fault may bring another to light, but these lie in the values themselves.
_OF_A_VALUE = ("invalid-config", "template-error", "tokenizer-mismatch")


def review(draft: Draft, new_files: NewFiles) -> list[Finding]:
    """Return the errors and warnings that `check --quick` would have anew.

    Raises:
        UsageError: The edit brings an error, as by a value that the loader refuses.
    """
    after = check(Overlay(draft.target, draft.folder, new_files), quick=True)
    doubts = {own.answer.why_not_known for own in after.checkpoints if own.loads is None}
    if not (_faults(after) or doubts):
        return []
    before = check(draft.target, quick=True)
    earlier = {(item.rule, item.brief) for item in _faults(before)}
    new = [item for item in _faults(after) if (item.rule, item.brief) not in earlier]

    had_errors = {item.code for item in _faults(before) if item.severity is Severity.ERROR}
    for item in new:
        is_of_edit = not had_errors or (item.code in _OF_A_VALUE and item.code not in had_errors)
        if item.severity is Severity.ERROR and is_of_edit:
            message = f"{draft.target} was not edited, since then {item.brief}"
            raise UsageError(message, "give a value that its loader takes")
    return new + _lost_answers(before, after)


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


def _faults(result: Check) -> list[Finding]:
    return [item for checked in result.checkpoints for item in checked.faults]


def _lost_answers(before: Check, after: Check) -> list[Finding]:
    """Return a note for each model that was known to load, and no longer is."""
    loaded = {own.manifest.path for own in before.checkpoints if own.loads}
    return [
        finding(
            NOT_CHECKED,
            f"whether it still loads is not known: {own.answer.why_not_known}",
            path=own.manifest.path,
        )
        for own in after.checkpoints
        if own.loads is None and own.manifest.path in loaded
    ]
