"""Findings: what is wrong with a checkpoint or worth knowing about it, and their codes."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

NOT_CHECKED = "not-checked"
UNKNOWN_LAYOUT = "unknown-layout"


class Severity(StrEnum):
    """How much a finding matters, from the most to the least."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Verdict(StrEnum):
    """What a checkpoint's findings come to, from the best to the worst."""

    PASS = "pass"
    WARN = "warn"
    UNVERIFIED = "unverified"  # a flag's question has no answer, or the layout is not known
    FAIL = "fail"

    def gravity(self) -> int:
        """Return a key by which to sort verdicts, which is greatest for the worst."""
        return list(Verdict).index(self)


class Code(NamedTuple):
    """A kind of finding, which several rules and readers may report.

    Attributes:
        severity: That of such a finding, unless it stops the loader, which makes it an error.
        remedy: The hint, where a finding names no better one.
        meaning: For docs/findings.md, in Markdown.
        is_damage: Whether tensors are lost or unreadable. With any other error every tensor can
            still be read, and people convert or compare to mend it.
    """

    severity: Severity
    remedy: str
    meaning: str
    is_damage: bool = False


def _damage(meaning: str, remedy: str) -> Code:
    return Code(Severity.ERROR, remedy, meaning, is_damage=True)


def _error(meaning: str, remedy: str) -> Code:
    return Code(Severity.ERROR, remedy, meaning)


def _warning(meaning: str, remedy: str) -> Code:
    return Code(Severity.WARNING, remedy, meaning)


def _note(meaning: str, remedy: str = "") -> Code:
    return Code(Severity.NOTE, remedy, meaning)


_AGAIN = "download or save the file again"
_ONE_MODEL = "take the weights and the files beside them from one model"

CODES = {
    "lfs-pointer": _damage(
        "A Git LFS, Xet or git-annex stand-in", "run `git lfs pull` in that repository"
    ),
    "html-page": _damage(
        "A web page was saved in place of the file",
        "the download failed; fetch the file's raw URL, signed in",
    ),
    "unknown-format": _damage(
        "No format that is read; the message says what it is",
        "ckptscope reads PyTorch, safetensors, ONNX, GGUF, Flax, Orbax, Keras, TensorFlow, "
        "TFLite, NumPy and Paddle",
    ),
    "malformed": _damage("The headers contradict themselves or the data", _AGAIN),
    "truncated": _damage(
        "The file ends early; what survives is listed",
        f"the download or save stopped early; {_AGAIN}",
    ),
    "missing-shard": _damage(
        "A shard, a chunk or a rank's file is absent, or lacks a tensor that its index lists",
        "put every shard in the same folder",
    ),
    "mixed-ranks": _damage(
        "The ranks' files of one save are from different steps or runs",
        "take every rank's file from one save",
    ),
    UNKNOWN_LAYOUT: _damage(
        "A save by several ranks that [can't be put together](sharded.md#what-is-refused). By "
        "itself, it gives the verdict `unverified`",
        "gather the weights with the library that saved them",
    ),
    "missing-external-data": _damage(
        "An ONNX model's data file is absent; the hint names a similar file, if there is one",
        "put that file beside the model",
    ),
    "missing-file": _damage(
        "An index, a component, an `--expect`ed file, a link's target or a `.metadata` is absent",
        "download it, or check its name",
    ),
    "unsafe-path": _damage(
        "The file refers to a path outside its folder",
        "it was not opened; keep a model's files inside its folder",
    ),
    "limit-exceeded": _damage(
        "A [limit](formats.md#limits) was passed",
        "no real checkpoint needs this; distrust the file",
    ),
    "checksum-mismatch": _damage(
        "A recorded CRC is wrong, or a blob lacks the hash in its name", _AGAIN
    ),
    "unsafe-pickle": _error(
        "Loading it can run commands or code, or open files or sockets; a Keras `Lambda` can too",
        "don't load it; `ckptscope convert` gets the weights out",
    ),
    "non-finite": _error(
        "NaN, or Inf that is not there by design",
        "go back to a checkpoint from before the values diverged",
    ),
    "config-mismatch": _error(
        "The config, or a GGUF's metadata, contradicts the tensors", _ONE_MODEL
    ),
    "missing-weights": _error(
        "The loader would refuse the model, or leave tensors random",
        f"save the model again, or {_ONE_MODEL}",
    ),
    "invalid-config": _error(
        "The loader can't parse the config, or refuses a value, or needs an absent key",
        "correct it, or take the one that was saved with the weights",
    ),
    "quantization-mismatch": _error(
        "The config and the weights disagree on what is quantized, or how",
        "take the config that the quantizer wrote with these weights",
    ),
    "tokenizer-mismatch": _error(
        "A token id has no row, a GGUF's token list has another length, or merges are lost",
        f"resize the embedding, or {_ONE_MODEL}",
    ),
    "missing-scale": _error(
        "A quantized weight lacks what decoding needs, or scales lack their weight",
        "get the whole quantized model, or quantize it again",
    ),
    "no-tensors": _error(
        "A file that should hold weights holds none that can be read",
        "save it again; a sharded model must be gathered first",
    ),
    "adapter-mismatch": _error(
        "An adapter doesn't fit its config, or the `--base`",
        "use the base and the config that it was trained with",
    ),
    "template-error": _error(
        "The chat template doesn't parse",
        "mend it, or take the one that the model was trained with",
    ),
    "differs-from-base": _error(
        "Under `--like`: a setting, a file, a tensor or the tokenization was lost or changed",
        "restore it from the base; `--allow` accepts a change that is meant",
    ),
    "trailing-bytes": _warning("Bytes follow the last tensor", f"if a loader refuses it, {_AGAIN}"),
    "unknown-dtype": _warning(
        "A type that is not known, or data that may be weights and was not read",
        "a fork or a newer release may have written it",
    ),
    "empty-tensors": _warning(
        "Weights of shape [0], as an ungathered ZeRO-3 save leaves",
        "gather the parameters before saving",
    ),
    "one-rank": _warning(
        "One file of a save by several ranks was named; a note where its tensors are whole",
        "name the save's folder",
    ),
    "no-masters": _warning(
        "A ZeRO save has its model file, and none of the files with the master weights",
        "copy the `optim_states` files too, if it is to be resumed or converted exactly",
    ),
    "optimizer-lags": _warning(
        "The files with ZeRO-3's weights have counted fewer steps than its model files",
        "unless the optimizer was reset, take all of the files from one save",
    ),
    "stale-pointer": _warning(
        "The file that names a run's newest save, such as `latest`, names one that is absent",
        "copy that save too, or correct the file",
    ),
    "flat-parameters": _warning(
        "FSDP's flat parameters, whose names and shapes only the model's code knows",
        "load it into the model, and save a sharded or a full state dict",
    ),
    "replicas-differ": _warning(
        "Ranks hold different values of a tensor that should be the same on each",
        "the first rank's values are the ones that are read; find out why the ranks drifted apart",
    ),
    "all-zero": _warning(
        "Weight matrices, or a long run of the file, are all zeros",
        "unless the model is untrained there, download it again",
    ),
    "broken-position-ids": _warning(
        "Stored position ids no longer count up by one, as after a merge or a cast",
        "reset them, and leave them out of merges and casts",
    ),
    "index-mismatch": _warning(
        "An index and its shards disagree", "take the index and the shards from one revision"
    ),
    "invalid-graph": _warning(
        "The graph has [a fault that ONNX Runtime refuses](formats.md#onnx-graphs)",
        "export the model again, or undo the edit that broke it",
    ),
    "frozen-axis": _warning(
        "An ONNX input's axis is declared dynamic, and a Reshape's constant target freezes it",
        "export it again without making a Python number of that size, as `int(x.shape[0])` or "
        "`len(x)` does; or declare the axis as fixed",
    ),
    "unused-data": _warning(
        "No graph in the folder refers to a part of an ONNX data file",
        "load the model, delete the data file, and then save; keep it if a graph elsewhere uses it",
    ),
    "duplicate-key": _warning(
        "A GGUF key occurs twice with one value",
        "llama.cpp refuses such a file; convert the model again",
    ),
    "loader-refuses": _warning(
        "It can be read here, but the format's usual loader won't",
        "`ckptscope convert` writes a clean copy",
    ),
    "conflicting-weights": _warning(
        "A folder has two sets of weights that differ", "remove the set that is out of date"
    ),
    "special-token-conflict": _warning(
        "The tokenizer and the configs name different special tokens", "make them agree"
    ),
    "never-stops": _warning(
        "The template's end of turn is no stop token, or there is no stop token",
        "make the end of turn a stop token",
    ),
    "template-mismatch": _warning(
        "The template's markers are not whole tokens, are untrained, or double the BOS; or it has "
        "no generation prompt",
        "take the template that the model was trained with",
    ),
    "tokenizer-guessed": _warning(
        "A GGUF doesn't say how to split words, so llama.cpp guesses",
        "convert the model again, with a current llama.cpp",
    ),
    "untrained-adapter": _warning(
        "Every update is zero", "save it after training, from the trained model"
    ),
    "sudden-change": _warning(
        "In `history`, a tensor [moved far more than usual](training.md#what-is-sudden)",
        "resume from the checkpoint before it",
    ),
    "loss-rising": _warning(
        "In `history`, the loss [climbed and stayed high](training.md#what-is-a-ruined-run)",
        "resume from before the climb, with a lower learning rate",
    ),
    "stalled": _warning(
        "In `history`, steps went by and no weight moved, or the averaged copy didn't follow",
        "check the learning rate, the loss scaler, and that the optimizer has the model's weights",
    ),
    "unused-weights": _note("Tensors that the architecture has no use for"),
    "misleading-extension": _note(
        "The name claims another format", "rename it, for loaders that trust the name"
    ),
    "foreign-class": _note(
        "Imports that `torch.load(weights_only=True)` refuses",
        "none was imported; load it only if you trust its source",
    ),
    "wrapper-prefix": _note(
        "`module.`, `_orig_mod.` or the like is in the names",
        "`ckptscope convert --strip-prefix` removes it",
    ),
    "oversized-storage": _note(
        "Slices were saved with their whole storage",
        "clone slices before saving, or `ckptscope convert` it",
    ),
    "nonstandard-graph": _note(
        "The graph breaks the standard",
        "ONNX Runtime is not known to refuse this; a stricter runtime may",
    ),
    "settings-differ": _note("A stated setting, such as the dtype, is not what the weights have"),
    "older-loaders": _note("A release that is still in wide use refuses or misreads this"),
    "expected-change": _note(
        "Under `--like`: a harmless change, such as a dtype, or tokens added with their rows"
    ),
    NOT_CHECKED: _note("Something was not examined; the message says what"),
}


class ReadingRule(NamedTuple):
    """A rule that the readers and layouts apply as they parse, so that it has no one function."""

    explanation: str
    codes: tuple[str, ...]


READING_RULES = {
    "file-format": ReadingRule(
        "A file must be of a format that is read, and be named for it.",
        ("lfs-pointer", "html-page", "unknown-format", "misleading-extension"),
    ),
    "file-structure": ReadingRule(
        "A file must be laid out as its format and its usual loader demand.",
        ("malformed", "truncated", "trailing-bytes", "duplicate-key", "loader-refuses"),
    ),
    "limits": ReadingRule("A file must stay within the limits.", ("limit-exceeded",)),
    "files-present": ReadingRule(
        "Every file of a checkpoint must be there, inside its folder.",
        ("missing-file", "missing-shard", "missing-external-data", "unsafe-path"),
    ),
    "one-save": ReadingRule(
        "The ranks' files must be all of one save, in a layout that is known.",
        (
            "mixed-ranks",
            UNKNOWN_LAYOUT,
            "one-rank",
            "no-masters",
            "optimizer-lags",
            "stale-pointer",
        ),
    ),
    "shard-index": ReadingRule("An index must agree with its shards.", ("index-mismatch",)),
    "pickle-imports": ReadingRule(
        "A pickle should import only what `torch.load(weights_only=True)` allows.",
        ("unsafe-pickle", "foreign-class"),
    ),
    "readable-data": ReadingRule(
        "All that a file holds should be in a form that is read.", ("unknown-dtype", NOT_CHECKED)
    ),
    "adapter-applies": ReadingRule(
        "An adapter that `diff` or `convert` applies must fit its base.", ("adapter-mismatch",)
    ),
}
_READING_RULE_BY_CODE = {
    code: rule_id for rule_id, rule in READING_RULES.items() for code in rule.codes
}


class Finding(NamedTuple):
    """One thing that is wrong with a checkpoint, or worth knowing about it.

    Attributes:
        code: Its kind, as docs/findings.md lists them.
        severity: `error`, `warning` or `note`.
        message: A sentence that names the file and the cause.
        hint: The remedy, if there is one.
        tensors: The names of the tensors that it is about.
        rule: The id of the rule that it comes from.
        without_path: The sentence that the checkpoint's path was put before, if it was made so.
        stops_loading: Whether `check` found that a loader raises on it, or leaves tensors random.
        setting: The name of the setting that it is about, if it is about one.
        fix: The arguments of a `ckptscope` command that mends it, where the remedy is certain.
        path: The file's, if it was put before the sentence.
        summary: A short sentence for a reader, in place of it and of all with the same summary.
        is_caveat: Whether it says what is never checked in such a file, and so is no news.
    """

    code: str
    severity: Severity
    message: str
    hint: str
    tensors: tuple[str, ...] = ()
    rule: str = ""
    without_path: str = ""
    stops_loading: bool = False
    setting: str = ""
    fix: tuple[str, ...] | None = None
    path: str = ""
    summary: str = ""
    is_caveat: bool = False

    @property
    def brief(self) -> str:
        """Its message, for a place that names the checkpoint already."""
        return self.without_path or self.message

    @property
    def is_damage(self) -> bool:
        """Whether tensors are lost or unreadable, as against unsafe to load or ill in value."""
        return CODES[self.code].is_damage

    def summarized(self) -> "Finding":
        """Return it with its summary for a message, if it has one."""
        if not self.summary:
            return self
        without_path = self.without_path and self.summary
        message = f"{self.path}: {self.summary}"
        return self._replace(message=message, without_path=without_path, tensors=())

    def in_component(self, component: str) -> "Finding":
        """Return it with its tensors named as in the larger model that this is a component of."""
        return self._replace(tensors=tuple(f"{component}.{name}" for name in self.tensors))

    def to_json(self) -> dict[str, Any]:
        """Return it as JSON."""
        return {
            "code": self.code,
            "rule": self.rule,
            "severity": self.severity.value,
            "message": self.message,
            "hint": self.hint,
            "tensors": list(self.tensors),
            "fix": self.fix and list(self.fix),
        }


def finding(
    code: str, message: str, hint: str = "", tensors: Iterable[str] = (), *, path: str = ""
) -> Finding:
    """Return a finding of a reader or a layout. Its rule is the reading rule that has the code.

    Args:
        code: A key of `CODES`.
        message: A sentence that names the file, unless `path` is given.
        hint: A better remedy than the code's own.
        tensors: The names of those that it is about.
        path: The checkpoint's, to be put before the message.
    """
    kind = CODES[code]
    rule_id = _READING_RULE_BY_CODE.get(code, code)
    found = Finding(code, kind.severity, message, hint or kind.remedy, tuple(tensors), rule_id)
    if path:
        return found._replace(message=f"{path}: {message}", without_path=message, path=path)
    return found


def has(severity: Severity, findings: Iterable[Finding]) -> bool:
    """Return whether any of the findings has this severity."""
    return any(item.severity is severity for item in findings)


def verdict_of(findings: Collection[Finding], strict: bool = False) -> Verdict:
    """Return what the findings come to. `strict` fails on warnings too."""
    errors = {item.code for item in findings if item.severity is Severity.ERROR}
    if errors == {UNKNOWN_LAYOUT}:  # which is our limit, and no fault of the files
        return Verdict.UNVERIFIED
    if errors:
        return Verdict.FAIL
    if not has(Severity.WARNING, findings):
        return Verdict.PASS
    if strict:
        return Verdict.FAIL
    return Verdict.WARN


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return each finding once, in order of severity."""
    order = list(Severity)
    distinct = dict.fromkeys(findings)
    return tuple(sorted(distinct, key=lambda item: order.index(item.severity)))


def collapsed(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings as a reader wants them: one for all that have the same summary."""
    return list(dict.fromkeys(item.summarized() for item in findings))
