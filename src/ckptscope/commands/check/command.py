"""`check`: gives a verdict on each checkpoint, with the evidence."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Literal, Unpack

from ckptscope.checks.loading.answer import Answer, answer_of, as_errors
from ckptscope.checks.loading.loaders import Loader
from ckptscope.checks.registry import Examination, answer_on_base, examine
from ckptscope.checks.subject import Subject
from ckptscope.commands.check.allowance import Allowance
from ckptscope.commands.check.bystanders import bystanders_in, is_bystander
from ckptscope.commands.check.components import component_findings
from ckptscope.commands.check.folders import compare_rival_weights
from ckptscope.commands.check.gate import Gate
from ckptscope.commands.check.lost_weights import lost_weights
from ckptscope.commands.check.pipelines import examine_whole, judge_pipeline
from ckptscope.commands.check.results import Check, Checked, CheckedPipeline
from ckptscope.commands.check.saves import folder_saves
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.findings import NOT_CHECKED, Finding, Verdict, verdict_of, worst_first
from ckptscope.core.manifest import Manifest
from ckptscope.core.rules import Report
from ckptscope.layouts.names import TRAINER_STATE
from ckptscope.layouts.pipelines import Pipeline, pipelines_in
from ckptscope.loading.manifests import manifest_of_absent
from ckptscope.loading.opening import open_each, open_undamaged
from ckptscope.loading.options import Options, globs_of, loading, session_of
from ckptscope.loading.targets import Targets, folders_among, no_checkpoint_in
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session, Target


@checked_arguments
def check(
    targets: Targets = ".",
    *,
    quick: bool = False,
    strict: bool = False,
    base: Target | None = None,
    loader: Literal["transformers", "diffusers", "peft", "llama.cpp"] | None = None,
    like: Target | None = None,
    allow: Sequence[str] = (),
    **options: Unpack[Options],
) -> Check:
    """Check whether each checkpoint is sound, and whether it loads.

    Args:
        targets: One or more files, folders or URLs. A folder is searched for checkpoints.
        quick: Read only the headers and the small files, such as the config, and not the weights.
        strict: Count a warning as a failure.
        base: The model that each adapter must fit. Only its headers are read.
        loader: The loader in which each model must load. By default it is inferred from the files.
        like: The model that each target was made from. A target may differ from it only in its
            weights.
        allow: Finding codes, rule ids and setting names to accept. Their findings become notes.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`. Every tensor is checked, whichever are selected: a selection changes only the
            totals.

    Returns:
        A verdict on each checkpoint, with its findings. `ok` says whether all passed. A target that
        can't be read is listed in `failures`, and doesn't stop the others.

    Raises:
        DamageError: `base` or `like` is damaged.
        UsageError: `base` is given and no target is an adapter, or `like` is given and no target is
            a model.
    """
    options["all"] = not options.get("state_key")
    session = session_of(options)
    opening = loading(options, seek_companions=True)
    asked = Loader(loader) if loader else None
    folders = list(folders_among(targets, session))
    bystanders: set[str] = set()
    if asked:
        bystanders = bystanders.union(*(bystanders_in(folder, asked) for folder in folders))

    pipelines = [pipeline for folder in folders for pipeline in pipelines_in(folder)]
    if options.get("state_key"):  # it may name one component, and leave the others unopened
        pipelines = []

    evidence = _Evidence(strict, Allowance(globs_of(allow)))
    with ExitStack() as open_files:
        base_checkpoint = base_answer = gate = None
        if base is not None:
            base_checkpoint = open_undamaged(base, {"session": session, "seek_companions": True})
            open_files.enter_context(base_checkpoint)
            base_answer = answer_on_base(base_checkpoint, session)
        if like is not None:
            gate = open_files.enter_context(closing(Gate(like, folders, pipelines, session)))
        for checkpoint in open_each(targets, opening, evidence.failures):
            question = None if is_bystander(checkpoint, bystanders) else asked
            subject = Subject(checkpoint, session, quick, base_checkpoint, question, base_answer)
            evidence.examine(gate.with_base(subject) if gate else subject)
        comparisons = {own.file: gate.examine_pipeline(own) for own in pipelines} if gate else {}

    if not evidence.failures:  # what could not be read may be what a flag is for
        _refuse_unused_flags(base, gate, evidence)

    for path, report in compare_rival_weights(evidence.sound_files, quick, session):
        evidence.add_report(path, report)
    for folder in folders:
        evidence.examine_folder(folder)
    wholes = [
        evidence.examine_pipeline(own, asked, session, comparisons.get(own.file))
        for own in pipelines
    ]
    verdicts = {path: evidence.verdict(path) for path in evidence.manifests}
    by_file = {file: verdicts[path] for file, path in evidence.found_by.items()}
    saves = list(folder_saves(folders, by_file))
    evidence.allowance.mention_unused(session)
    return Check(list(verdicts.values()), evidence.failures, wholes, saves)


def _refuse_unused_flags(base: Target | None, gate: Gate | None, evidence: "_Evidence") -> None:
    if base is not None and not evidence.may_have_adapter:
        message = "--base is for an adapter, and the targets hold none"
        raise UsageError(message, "--like compares a whole model with the one that it came from")
    if gate and not gate.was_used:
        message = "--like is for a model, and the targets hold only what accompanies one"
        raise UsageError(message, "name the model's folder or its weights")


@dataclass
class _Evidence:
    """What has been found so far, by each checkpoint's path."""

    strict: bool
    allowance: Allowance
    manifests: dict[str, Manifest] = field(default_factory=dict)
    examinations: dict[str, Examination] = field(default_factory=dict)
    paths: dict[Location, str] = field(default_factory=dict)  # by each checkpoint's own file
    found_by: dict[Location, str] = field(default_factory=dict)  # by the file that was opened
    failures: list[CkptscopeError] = field(default_factory=list)
    sound_files: list[Location] = field(default_factory=list)
    may_have_adapter: bool = False

    def examine(self, subject: Subject) -> None:
        try:
            examination = examine(subject)
        except CkptscopeError as error:
            self.failures.append(error)
            return
        manifest = subject.checkpoint.manifest
        self.manifests[subject.path] = manifest
        self.examinations[subject.path] = examination
        if subject.model.adapter or not manifest.tensors:
            self.may_have_adapter = True
        if subject.checkpoint.location:
            self.found_by[subject.checkpoint.location] = subject.path
        file = subject.checkpoint.companions.checkpoint
        if file:
            self.paths[file] = subject.path
        if file and manifest.tensors and manifest.ok:
            self.sound_files.append(file)

    def add_report(self, path: str, report: Report) -> None:
        """Add what a rule on the folder found of a checkpoint."""
        self.examinations[path].checked.extend(report.checked)
        self.examinations[path].findings.extend(report.findings)

    def add_absent(self, path: str, cause: Finding, loader: Loader) -> None:
        """Add a finding on something that a loader needs, and that is not a checkpoint."""
        earlier = self.examinations[path].findings if path in self.examinations else []
        findings = as_errors([*earlier, cause])
        answer = answer_of(loader, Report([], findings))
        self.manifests[path] = manifest_of_absent(path, cause)
        self.examinations[path] = Examination([], findings, answer)

    def examine_folder(self, folder: Location) -> None:
        """Add each model in a folder that has lost all of its weights."""
        models = [str(file) for file in self.paths if not TRAINER_STATE.fullmatch(file.name)]
        for path, cause, loader in lost_weights(folder, models):
            self.add_absent(path, cause, loader)
            if path == str(folder):  # which says more than that it holds no checkpoint
                empty = no_checkpoint_in(folder)
                self.failures = [item for item in self.failures if item.args != empty.args]

    def examine_pipeline(
        self, pipeline: Pipeline, asked: Loader | None, session: Session, comparison: Report | None
    ) -> CheckedPipeline:
        """Add the parts that a pipeline lacks, and return the verdict on the whole.

        `comparison` is what `--like` found. Its findings are listed under the pipeline's index.
        """
        found = {file: self.verdict(path) for file, path in self.paths.items()}
        whole, report = examine_whole(pipeline, found, session)
        findings = list(component_findings(pipeline))
        faults = [item for item in report.findings if item.code != NOT_CHECKED]
        findings += [(str(pipeline.file), item) for item in faults]
        for path, cause in findings:
            self.add_absent(path, cause, Loader.DIFFUSERS)
        paths = list(dict(findings))
        if comparison:
            paths.append(self._add_comparison(str(pipeline.file), comparison))
        faulty = [self.verdict(path) for path in dict.fromkeys(paths)]
        return judge_pipeline(whole, report, faulty, is_asked=asked is Loader.DIFFUSERS)

    def _add_comparison(self, path: str, comparison: Report) -> str:
        if path not in self.examinations:
            self.manifests[path] = manifest_of_absent(path)
            answer = Answer(None, None, why_not_known="it is the pipeline's index")
            self.examinations[path] = Examination([], [], answer)
        self.examinations[path] = self.examinations[path]._replace(unanswered=comparison.unanswered)
        self.add_report(path, comparison)
        return path

    def verdict(self, path: str) -> Checked:
        """Return the verdict on one checkpoint, from the evidence so far."""
        examination = self.examinations[path]
        findings = worst_first(map(self.allowance.applied_to, examination.findings))
        verdict = verdict_of(findings, self.strict)
        has_open_question = examination.must_load and examination.answer.loads is None
        has_open_question |= not all(map(self.allowance.covers, examination.unanswered))
        if has_open_question and verdict is not Verdict.FAIL:
            verdict = Verdict.UNVERIFIED
        manifest = self.manifests[path]._replace(findings=findings)
        return Checked(manifest, verdict, examination.checked, examination.answer)
