"""Opens the base of `--like`, and tells which of the checkpoints found are releases of it."""

from collections.abc import Sequence
from dataclasses import replace

from ckptscope.checks.loading.gguf_kinds import ONLY_A_VOCABULARY, why_not_a_model
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.registry import answer_on_base, like_rules
from ckptscope.checks.subject import Subject
from ckptscope.commands.check.bystanders import bystanders_in, is_bystander
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.findings import NOT_CHECKED, finding
from ckptscope.core.rules import Report, run_rules
from ckptscope.layouts.names import TRAINER_STATE
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_model, open_undamaged
from ckptscope.loading.options import Loading
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session, Target


class Gate:
    """A base, which stays open while releases are compared with it.

    Args:
        like: The base.
        folders: The targets that are folders.
        pipelines: The pipelines in those folders. Each counts as one release.
        session: The threads, messages and connections to use.

    Attributes:
        base: The base, open.
        was_used: Whether any release has been compared with it.

    Raises:
        DamageError: The base is damaged.
        UsageError: It is an adapter.
    """

    def __init__(
        self,
        like: Target,
        folders: Sequence[Location],
        pipelines: Sequence[Pipeline],
        session: Session,
    ) -> None:
        self.was_used = False
        self._session = session
        self._opening: Loading = {"session": session, "seek_companions": True}
        self._bystanders = {path for folder in folders for path in bystanders_in(folder, *Loader)}
        self._pipeline_folders = {pipeline.file.parent for pipeline in pipelines}
        self.base = open_undamaged(like, self._opening)
        if self.base.model.adapter:
            self.base.close()
            message = f"{self.base.manifest.path} is an adapter, and --like needs a whole model"
            raise UsageError(message, "name the model that the adapter was trained on")

    def close(self) -> None:
        """Close the base."""
        self.base.close()

    def with_base(self, subject: Subject) -> Subject:
        """Return a subject with the base to compare it with, if it is a release."""
        if not self._is_release(subject.checkpoint):
            return subject
        self.was_used = True
        if subject.model.adapter and subject.base is None:
            answer = answer_on_base(self.base, self._session)
            return replace(subject, like=self.base, base=self.base, base_answer=answer)
        return replace(subject, like=self.base)

    def _is_release(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint is a model, and not a part or a companion of one."""
        file = checkpoint.location
        if file is None or file.parent.parent in self._pipeline_folders:
            return False
        if is_bystander(checkpoint, self._bystanders):
            return False
        model = checkpoint.model
        if model.convention.is_converted and not model.adapter:
            return why_not_a_model(checkpoint.contents) in (None, ONLY_A_VOCABULARY)
        return not TRAINER_STATE.fullmatch(checkpoint.companions.file_name)

    def examine_pipeline(self, pipeline: Pipeline) -> Report:
        """Compare a whole pipeline with the base."""
        self.was_used = True
        index = str(pipeline.file)
        try:
            with open_model(pipeline.file.parent, self._opening) as release:
                subject = Subject(release, self._session, quick=True, like=self.base)
                return run_rules(like_rules(), subject, index)
        except CkptscopeError as error:
            reason = f"any of it against its base, since {error.message}"
            skip = finding(NOT_CHECKED, reason, path=index)
            return Report([], [skip], unanswered=(skip,))
