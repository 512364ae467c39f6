"""The results of `check`: a verdict on each checkpoint, and on each pipeline as a whole."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ckptscope.checks.loading.answer import Answer
from ckptscope.checks.loading.loaders import Loader
from ckptscope.core.documents import Json, checkpoint_json, document
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import NOT_CHECKED, Finding, Severity, Verdict, collapsed
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable

_TRAINERS_PACKAGES = {
    "__builtin__", "_codecs", "accelerate", "builtins", "collections", "datetime", "deepspeed",
    "numpy", "torch", "transformers", "trl",
}  # fmt: skip


class _Answered:
    """A result that says whether its subject loads."""

    answer: Answer

    @property
    def loader(self) -> Loader | None:
        """The loader that was asked for or that the files name, if any."""
        return self.answer.loader

    @property
    def loads(self) -> bool | None:
        """True if it loads there with nothing missing, False if not, None if that isn't known."""
        return self.answer.loads


@dataclass(frozen=True)
class Checked(_Answered):
    """One checkpoint's verdict.

    Attributes:
        manifest: What it holds, with all the findings.
        verdict: `pass`, `warn`, `unverified` or `fail`.
        checked: What was examined and found sound, in words.
        answer: Whether it loads, in what and as what.
    """

    manifest: Manifest
    verdict: Verdict
    checked: list[str]
    answer: Answer

    @property
    def not_checked(self) -> list[str]:
        """What was not examined, and why."""
        return [item.message for item in self.manifest.findings if item.code == NOT_CHECKED]

    @property
    def faults(self) -> list[Finding]:
        """Its errors and warnings."""
        return [item for item in self.manifest.findings if item.severity is not Severity.NOTE]

    def to_json(self) -> Json:
        """Return it as JSON."""
        evidence = {
            "verdict": self.verdict,
            "checked": self.checked,
            "not_checked": self.not_checked,
        }
        return checkpoint_json(self.manifest) | self.answer.to_json() | evidence


@dataclass(frozen=True)
class CheckedSave:
    """The verdicts on a model and on the files that its trainer wrote with it, as one.

    Attributes:
        path: Their folder; or the checkpoint's own path, where it stands alone.
        main: The verdict on the model.
        others: The verdict on each other file, by its name.
    """

    path: str
    main: Checked
    others: Mapping[str, Checked]

    @classmethod
    def of_one(cls, checked: Checked) -> "CheckedSave":
        """Return a checkpoint that stands alone."""
        return cls(checked.manifest.path, checked, {})

    @property
    def parts(self) -> list[Checked]:
        """The verdict on each of its files."""
        return [self.main, *self.others.values()]

    @property
    def verdict(self) -> Verdict:
        """The worst on any of its files."""
        return max((part.verdict for part in self.parts), key=Verdict.gravity)

    @property
    def findings(self) -> list[Finding]:
        """The model's findings, and those of the other files that add to them, by file name."""
        findings = list(self.main.manifest.findings)
        said = {item.brief for item in findings if item.code == NOT_CHECKED}
        for name, part in self.others.items():
            skips = [item for item in part.manifest.findings if item.code == NOT_CHECKED]
            added = [*part.faults, *_unusual_imports(part.manifest)]
            added += [item for item in skips if item.brief not in said]
            findings += [_with_file_name(name, item) for item in collapsed(added)]
        return findings


def _unusual_imports(manifest: Manifest) -> list[Finding]:
    """Return the note on a pickle's imports, unless they are those that every trainer's has."""
    packages = {name.partition(".")[0] for name in manifest.details.get("imports", ())}
    if packages <= _TRAINERS_PACKAGES:
        return []
    return [item for item in manifest.findings if item.code == "foreign-class"]


def _with_file_name(name: str, finding: Finding) -> Finding:
    """Return a finding whose brief form starts with its file's name."""
    if not finding.without_path:  # then it has the whole path
        return finding
    return finding._replace(without_path=f"{name}: {finding.without_path}", summary="")


@dataclass(frozen=True)
class CheckedPipeline(_Answered):
    """The verdict on a diffusers pipeline as a whole.

    Attributes:
        path: Its folder.
        verdict: The worst on any of its parts; or `unverified`, if `--for` got no answer.
        answer: Whether it loads, in what and as what.
        parts: The paths of the checkpoints that have the findings on its parts.
        checked: What was examined of the whole and found sound, in words.
        not_checked: What was not, and why.
    """

    path: str
    verdict: Verdict
    answer: Answer
    parts: list[str]
    checked: list[str]
    not_checked: list[str]

    def to_json(self) -> Json:
        """Return it as JSON."""
        fields = {"path": self.path, "verdict": self.verdict, "parts": self.parts}
        evidence = {"checked": self.checked, "not_checked": self.not_checked}
        return fields | self.answer.to_json() | evidence


@viewable
@dataclass(frozen=True)
class Check:
    """The result of `check`.

    Attributes:
        checkpoints: The verdict on each.
        failures: Why each other target could not be opened, or read to its end.
        pipelines: The verdict on each diffusers pipeline, whose components are checkpoints.
    """

    checkpoints: list[Checked]
    failures: list[CkptscopeError]
    pipelines: list[CheckedPipeline]
    _folder_saves: list[CheckedSave]

    @property
    def saves(self) -> list[CheckedSave]:
        """The checkpoints, with the files that a trainer wrote at one step as one."""
        save_of = {part.manifest.path: save for save in self._folder_saves for part in save.parts}
        saves = {}
        for checked in self.checkpoints:
            save = save_of.get(checked.manifest.path) or CheckedSave.of_one(checked)
            saves[save.path] = save
        return list(saves.values())

    @property
    def ok(self) -> bool:
        """Whether every target was examined, none failed, and no question was left open."""
        verdicts = {checked.verdict for checked in self.checkpoints}
        verdicts |= {pipeline.verdict for pipeline in self.pipelines}
        return not self.failures and verdicts <= {Verdict.PASS, Verdict.WARN}

    @property
    def worst_first(self) -> list[Checked]:
        """The checkpoints, from those that failed to those that passed."""
        return sorted(self.checkpoints, key=lambda checked: -checked.verdict.gravity())

    @property
    def tally(self) -> Counter[Verdict]:
        """How many checkpoints got each verdict."""
        return Counter(checked.verdict for checked in self.checkpoints)

    def findings_by_tensor(
        self, manifest: Manifest, float_names: Mapping[str, str] | None = None
    ) -> dict[str, list[Finding]]:
        """Return the errors and warnings on each tensor of a manifest, by its label there.

        `float_names` maps the name of a quantized weight's codes to the name in its findings.
        """
        components = {path: name for name, path in manifest.details.get("components", {}).items()}
        faults = []
        for checked in self.checkpoints:
            path = checked.manifest.path
            if path == manifest.path:
                faults += checked.faults
            elif path in components:
                faults += [fault.in_component(components[path]) for fault in checked.faults]

        labels = {tensor.name: tensor.label for tensor in manifest.tensors}
        for codes, name in (float_names or {}).items():
            if codes in labels:
                labels[name] = labels[codes]
        by_label = defaultdict(list)
        for fault in faults:
            for path in fault.tensors:
                name = path.removeprefix(f"{manifest.state_key}.")
                if name in labels:
                    by_label[labels[name]].append(fault)
        return dict(by_label)

    def to_json(self) -> Json:
        """Return it as `--json` prints it."""
        return document(
            ok=self.ok,
            checkpoints=[checked.to_json() for checked in self.checkpoints],
            pipelines=[pipeline.to_json() for pipeline in self.pipelines],
            failures=[error.to_json() for error in self.failures],
        )
