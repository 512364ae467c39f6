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
    """The overall result of a checkpoint's findings, from the best to the worst."""

    PASS = "pass"
    WARN = "warn"
    UNVERIFIED = "unverified"  # a requested check could not be done, or the layout is unknown
    FAIL = "fail"

    def gravity(self) -> int:
        """Return a key by which to sort verdicts, which is greatest for the worst."""
        return list(Verdict).index(self)


class Code(NamedTuple):
    """A kind of finding, which several rules and readers may report.

    Attributes:
        severity: The default. A finding that stops the loader is an error whatever this says.
        remedy: The default hint.
        meaning: For docs/findings.md, in Markdown.
        is_damage: Whether tensors are lost or unreadable. With any other error every tensor can
            still be read, and `convert` and `diff` accept the file.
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
_ONE_MODEL = "take the weights, config and tokenizer from the same model"

CODES = {
    "lfs-pointer": _damage(
        "The file is a Git LFS, Xet or git-annex pointer, not the data",
        "run `git lfs pull` in that repository",
    ),
    "html-page": _damage(
        "A web page was saved in place of the file",
        "the download failed; sign in if needed, and download from the file's raw URL",
    ),
    "unknown-format": _damage(
        "The file is not in a supported format; the message says what it is",
        "ckptscope reads PyTorch, safetensors, ONNX, GGUF, Flax, Orbax, Keras, TensorFlow, "
        "TFLite, NumPy and Paddle",
    ),
    "malformed": _damage("The headers contradict themselves or the data", _AGAIN),
    "truncated": _damage(
        "The file ends early; the tensors that could be found are still listed",
        f"the download or save stopped early; {_AGAIN}",
    ),
    "missing-shard": _damage(
        "A shard, a chunk or a rank's file is missing, or lacks a tensor that the index lists",
        "put every shard in the same folder",
    ),
    "mixed-ranks": _damage(
        "The files of a multi-rank checkpoint come from different steps or runs",
        "take every rank's file from the same checkpoint",
    ),
    UNKNOWN_LAYOUT: _damage(
        "A multi-rank checkpoint [can't be reassembled](sharded.md#what-is-refused). If this is "
        "the only error, the verdict is `unverified`",
        "gather the weights with the library that saved them",
    ),
    "missing-external-data": _damage(
        "An ONNX model's external data file is missing; the hint names any similar file",
        "put that file in the same folder as the model",
    ),
    "missing-file": _damage(
        "A required file is missing, such as an index, a config, a pipeline component, a link's "
        "target or a file named by `--expect`",
        "download it, or check its name",
    ),
    "unsafe-path": _damage(
        "The file refers to a path outside its folder",
        "it was not opened; keep a model's files inside its folder",
    ),
    "limit-exceeded": _damage(
        "The file exceeds a [safety limit](formats.md#limits)",
        "real checkpoints stay within this limit, so don't trust the file",
    ),
    "checksum-mismatch": _damage(
        "The data doesn't match its recorded CRC, or the hash in the file's name", _AGAIN
    ),
    "unsafe-pickle": _error(
        "Loading the file can run commands or code, or open files or sockets. This covers pickles "
        "and Keras `Lambda` layers",
        "don't load it; `ckptscope convert` extracts the weights without running it",
    ),
    "non-finite": _error(
        "A tensor contains NaN, or Inf where none is expected",
        "go back to a checkpoint from before the values diverged",
    ),
    "config-mismatch": _error(
        "The config, or a GGUF's metadata, contradicts the tensors", _ONE_MODEL
    ),
    "missing-weights": _error(
        "The loader would refuse the model, or leave some weights randomly initialized",
        f"save the model again, or {_ONE_MODEL}",
    ),
    "invalid-config": _error(
        "The loader can't parse the config, rejects one of its values, or needs a missing key",
        "correct the config, or use the one that was saved with the weights",
    ),
    "quantization-mismatch": _error(
        "The config and the weights disagree on what is quantized, or how",
        "take the config that the quantizer wrote with these weights",
    ),
    "tokenizer-mismatch": _error(
        "A token id has no row in the embedding, a GGUF's token list has the wrong length or is "
        "for another kind of tokenizer, or BPE merges are missing",
        f"resize the embedding, or {_ONE_MODEL}",
    ),
    "missing-scale": _error(
        "A quantized weight lacks the scales or other tensors needed to decode it, or there are "
        "scales without a weight",
        "get the whole quantized model, or quantize it again",
    ),
    "no-tensors": _error(
        "The file should contain weights, but has none that can be read",
        "save it again; a sharded model must be gathered first",
    ),
    "adapter-mismatch": _error(
        "An adapter doesn't match its config, or the model given as `--base`",
        "use the base and the config that it was trained with",
    ),
    "template-error": _error(
        "The chat template doesn't parse",
        "fix the template, or use the one that the model was trained with",
    ),
    "differs-from-base": _error(
        "With `--like`: a setting, a file, a tensor or the tokenization was lost or changed",
        "restore it from the base; `--allow` accepts an intended change",
    ),
    "trailing-bytes": _warning(
        "There are extra bytes after the last tensor", f"if a loader refuses it, {_AGAIN}"
    ),
    "unknown-dtype": _warning(
        "A tensor has an unknown dtype, or data that may be weights was not read",
        "a fork or a newer release may have written it",
    ),
    "empty-tensors": _warning(
        "Weights have the shape [0], as when a ZeRO-3 model is saved without gathering it",
        "gather the parameters before saving",
    ),
    "one-rank": _warning(
        "Only one rank's file of a multi-rank checkpoint was given. This is a note if its tensors "
        "are complete",
        "give the checkpoint's folder instead",
    ),
    "no-masters": _warning(
        "A ZeRO checkpoint has its model file, but not the files with the master weights",
        "copy the `optim_states` files too, to resume training or to convert it exactly",
    ),
    "optimizer-lags": _warning(
        "A ZeRO-3 checkpoint's optimizer files, which hold the weights, record fewer steps than "
        "its model files",
        "unless the optimizer was reset, take all of the files from the same checkpoint",
    ),
    "stale-pointer": _warning(
        "The file that points to a run's newest checkpoint, such as `latest`, names a missing one",
        "copy that checkpoint too, or correct the file",
    ),
    "flat-parameters": _warning(
        "The file has FSDP flat parameters, whose original names and shapes are not stored",
        "load it into the model, and save a sharded or a full state dict",
    ),
    "replicas-differ": _warning(
        "Ranks hold different values of a tensor that should be the same on each",
        "the first rank's values are used; find out why the ranks drifted apart",
    ),
    "all-zero": _warning(
        "Weight matrices, or a long stretch of the file, are all zeros",
        "unless those weights are meant to be untrained, download the file again",
    ),
    "broken-position-ids": _warning(
        "Stored position ids no longer count up by one, as after a merge or a cast",
        "reset them, and leave them out of merges and casts",
    ),
    "index-mismatch": _warning(
        "An index and its shards disagree", "take the index and the shards from the same revision"
    ),
    "invalid-graph": _warning(
        "The graph has [a fault that ONNX Runtime refuses](formats.md#onnx-graphs)",
        "export the model again, or undo the edit that broke it",
    ),
    "frozen-axis": _warning(
        "An ONNX input's axis is declared dynamic, but a Reshape to a constant shape freezes it",
        "export it again without turning that size into a Python number, as `int(x.shape[0])` or "
        "`len(x)` does; or declare the axis as fixed",
    ),
    "unused-data": _warning(
        "Part of an ONNX data file is not used by any graph in the folder",
        "load the model, delete the data file, and then save; keep it if a graph elsewhere uses it",
    ),
    "duplicate-key": _warning(
        "A GGUF key occurs twice with the same value",
        "llama.cpp refuses such a file; convert the model again",
    ),
    "loader-refuses": _warning(
        "ckptscope can read the file, but the format's usual loader will refuse it",
        "`ckptscope convert` writes a clean copy",
    ),
    "conflicting-weights": _warning(
        "A folder has two sets of weights that differ", "remove the set that is out of date"
    ),
    "special-token-conflict": _warning(
        "The tokenizer and the configs name different special tokens", "make them agree"
    ),
    "never-stops": _warning(
        "The chat template's end-of-turn token is not a stop token, or there is no stop token",
        "add the end-of-turn token to the stop tokens",
    ),
    "template-mismatch": _warning(
        "The chat template's markers are not single tokens or are untrained, or it adds a second "
        "BOS token, or it has no generation prompt",
        "take the template that the model was trained with",
    ),
    "tokenizer-guessed": _warning(
        "A GGUF doesn't name its pre-tokenizer, so llama.cpp guesses",
        "convert the model again, with a current llama.cpp",
    ),
    "untrained-adapter": _warning(
        "All of an adapter's weight updates are zero",
        "save it after training, from the trained model",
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
        "In `history`, the step count rose but no weight changed, or the EMA weights didn't change",
        "check the learning rate, the loss scaler, and that the optimizer has the model's weights",
    ),
    "unused-weights": _note("The checkpoint has tensors that the architecture doesn't use"),
    "misleading-extension": _note(
        "The file's extension is that of another format",
        "rename it, since some loaders choose the format by the extension",
    ),
    "foreign-class": _note(
        "The pickle needs imports that `torch.load(weights_only=True)` refuses",
        "nothing was imported; load the file only if you trust its source",
    ),
    "wrapper-prefix": _note(
        "Tensor names include a wrapper's prefix, such as `module.` or `_orig_mod.`",
        "`ckptscope convert --strip-prefix` removes it",
    ),
    "oversized-storage": _note(
        "Slices were saved with their whole storage",
        "clone slices before saving, or `ckptscope convert` it",
    ),
    "nonstandard-graph": _note(
        "The graph violates the ONNX standard",
        "ONNX Runtime is not known to refuse this; a stricter runtime may",
    ),
    "settings-differ": _note(
        "A setting, such as the dtype, doesn't match the weights or the other files"
    ),
    "older-loaders": _note(
        "An older release of the loader, still in wide use, refuses or misreads this"
    ),
    "expected-change": _note(
        "With `--like`: a harmless change, such as a new dtype, or tokens added with their rows"
    ),
    NOT_CHECKED: _note("Something was not examined; the message says what"),
}


class ReadingRule(NamedTuple):
    """A rule that the readers and layouts apply as they parse. It has no function of its own."""

    explanation: str
    codes: tuple[str, ...]


READING_RULES = {
    "file-format": ReadingRule(
        "A file must be in a supported format, and have a matching extension.",
        ("lfs-pointer", "html-page", "unknown-format", "misleading-extension"),
    ),
    "file-structure": ReadingRule(
        "A file must be laid out as its format and its usual loader demand.",
        ("malformed", "truncated", "trailing-bytes", "duplicate-key", "loader-refuses"),
    ),
    "limits": ReadingRule("A file must stay within the safety limits.", ("limit-exceeded",)),
    "files-present": ReadingRule(
        "Every file of a checkpoint must be present, inside its folder.",
        ("missing-file", "missing-shard", "missing-external-data", "unsafe-path"),
    ),
    "one-save": ReadingRule(
        "The ranks' files must all come from the same checkpoint, in a known layout.",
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
        "All of a file's data should be in a form that ckptscope can read.",
        ("unknown-dtype", NOT_CHECKED),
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
        without_path: The message without the leading path, if one was added.
        stops_loading: Whether `check` found that a loader raises on it, or leaves tensors random.
        setting: The name of the setting that it is about, if it is about one.
        fix: The arguments of a `ckptscope` command that fixes it, where the remedy is certain.
        path: The path that was added before the message, if any.
        summary: A shorter message for text output. Findings that share one are shown as one.
        is_caveat: Whether it names something that is never checked in this kind of file.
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
        """Whether tensors are lost or unreadable. Unsafe pickles and bad values are not damage."""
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
        tensors: The names of the tensors that it is about.
        path: The checkpoint's path, to put before the message.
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
    """Return the verdict on these findings. `strict` fails on warnings too."""
    errors = {item.code for item in findings if item.severity is Severity.ERROR}
    if errors == {UNKNOWN_LAYOUT}:  # a limitation of ckptscope, not a fault in the files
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
    """Return the findings for text output, with those that share a summary merged into one."""
    return list(dict.fromkeys(item.summarized() for item in findings))
