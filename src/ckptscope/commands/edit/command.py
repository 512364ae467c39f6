"""`edit`: sets, unsets or copies metadata and settings."""

from collections.abc import Sequence
from contextlib import closing

from ckptscope.commands.edit.draft import Draft
from ckptscope.commands.edit.folder_draft import FolderDraft
from ckptscope.commands.edit.opening import open_draft
from ckptscope.commands.edit.results import Edit
from ckptscope.commands.edit.review import refuse_moved_tensors, review
from ckptscope.commands.edit.values import Assignments, assignments_of
from ckptscope.commands.edit.writing import refuse_in_place, write_copy, write_in_place
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError, both_given
from ckptscope.loading.options import globs_of
from ckptscope.sources.inputs import recording_inputs
from ckptscope.sources.session import Session, Target


@checked_arguments
@recording_inputs()
def edit(
    target: Target,
    output: Target | None = None,
    *,
    set: Assignments = (),
    unset: Sequence[str] = (),
    from_: Sequence[tuple[Target, str]] = (),
    rename: Sequence[tuple[str, str]] = (),
    remove: Sequence[str] = (),
    in_place: bool = False,
    force: bool = False,
    session: Session | None = None,
) -> Edit:
    """Change a model's metadata or settings, and leave its tensors as they are.

    Keys are unset first, then copied, then set. Give either `output` or `in_place`. After an error,
    nothing has changed.

    Args:
        target: A GGUF, a safetensors file, a model's folder, or one JSON file in such a folder.
        output: Where to write the edited copy.
        set: The values to set, as a dict by key, or as texts such as `rope_theta=5e5`. The text
            `chat_template=@FILE` reads the value from a file.
        unset: The keys to remove.
        from_: The keys to copy from other models, each as `(model, key)`.
        rename: The folder's files to rename, each as `(old name, new name)`.
        remove: The folder's text files to remove.
        in_place: Change the target itself, instead of writing `output`.
        force: Replace an existing output. An input is never replaced.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        The changes, the files that were written, and the new findings of `check`.

    Raises:
        AccessError: An input can't be read, or the output can't be written.
        DamageError: An input is damaged.
        UsageError: A key is unknown, or a value is one that the model's loader would refuse.
    """
    session = session or Session()
    if output and in_place:
        raise both_given("-o", "--in-place")
    if not (output or in_place):
        raise UsageError("no output was named", "add -o OUT, or --in-place")
    if not (set or unset or from_ or rename or remove):
        raise UsageError("no change was named", "add --set, --unset or --from")
    assignments = assignments_of(set, session)

    with closing(open_draft(target, session)) as draft:
        if in_place:
            refuse_in_place(draft)
        for key in globs_of(unset):
            draft.unset(key)
        for source, key in from_:
            with closing(open_draft(source, session)) as other:
                draft.copy(key, other)
        for key, value in assignments:
            draft.set(key, value)
        if rename or remove:
            _change_files(draft, rename, globs_of(remove))

        new_files = draft.new_files()
        refuse_moved_tensors(draft, new_files)
        findings = review(draft, new_files) if new_files else []
        if output:
            written = write_copy(draft, new_files, output, force)
            findings = [item._replace(fix=None) for item in findings]  # it would edit the input
        else:
            written = write_in_place(draft, new_files)
    files = list(map(str, written.files))
    return Edit(str(draft.target), draft.changes, files, written.verified_bytes, findings)


def _change_files(draft: Draft, rename: Sequence[tuple[str, str]], remove: Sequence[str]) -> None:
    if not isinstance(draft, FolderDraft):
        message = f"--rename and --remove are for a model's folder, and {draft.target} is not one"
        raise UsageError(message, "name the folder")
    for path in remove:
        draft.remove(path)
    for old, new in rename:
        draft.rename(old, new)
