"""Runs every check on a speech model's run, and writes its report and its joined audio."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ckptscope.commands.outputs import local_output
from ckptscope.commands.verify_run.artifacts import check_artifacts
from ckptscope.commands.verify_run.audio import check_audio
from ckptscope.commands.verify_run.chunks import check_text
from ckptscope.commands.verify_run.ledger import Failure, Ledger
from ckptscope.commands.verify_run.process import check_process
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import UsageError
from ckptscope.core.showing import viewable
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.inputs import record_input, recording_inputs
from ckptscope.sources.local import LocalPath
from ckptscope.sources.output import staged
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.presets import listed, read_run_preset

_QUALITY = "Only the path's completeness was verified; the response's meaning was not judged."


@viewable
@dataclass(frozen=True)
class Run:
    """The result of `verify_run`.

    Attributes:
        report: What was written as the report; None after any failure.
        failures: All that is wrong with the run.
        warnings: What is odd about it, and fails nothing.
        written: The paths of the joined WAV and the report, if they were written.
    """

    report: Json | None
    failures: list[Failure]
    warnings: list[str]
    written: list[str]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.failures

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        if self.report:
            return self.report
        failures = [asdict(failure) for failure in self.failures]
        return document(status="failed", failures=failures, warnings=self.warnings)


@checked_arguments
@recording_inputs()
def verify_run(
    *,
    output_dir: Target,
    run_log: Target,
    runtime_bin: Target,
    model_dir: Target,
    model_revision: str,
    input_image: Target,
    input_audio: Target,
    merged_wav: Target,
    report: Target,
    platform_label: str = "WSL CPU",
    expected_placement: str = "cpu",
    process_profile: Target | None = None,
    round_number: int = 0,
    against: Target | None = None,
    preset: Target = "minicpm-o",
    session: Session | None = None,
) -> Run:
    """Check that a speech model's run was complete, and write its joined audio and its report.

    Both files are written only if every check passes.

    Args:
        output_dir: The run's output folder, which holds its `round_NNN` folders.
        run_log: The run's log file.
        runtime_bin: The program that ran. Its hash goes in the report.
        model_dir: The folder of the model's files.
        model_revision: The model's revision, for the report.
        input_image: The image that the run was given.
        input_audio: The audio that the run was given.
        merged_wav: Where to write the joined audio.
        report: Where to write the report, as JSON.
        platform_label: A label for the machine that it ran on, for the report.
        expected_placement: Where the log must show that the model ran. It names one of the preset's
            placements, which for `minicpm-o` are `cpu` and `radeon-hybrid`.
        process_profile: A JSON file with the run's `exit_code`, which is used instead of the log's
            exit status.
        round_number: The round to verify, counted from 0.
        against: Hashes that the model's files must match, as for `verify`.
        preset: The rules for this model's runs, as the name of a built-in preset or a TOML file.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        The report, or every failure. A file of the run that can't be read is a failure.

    Raises:
        AccessError: The preset or the hashes can't be read, or an output can't be written.
        UsageError: The preset has no such placement, or an output would replace an input or the
            other output.
    """
    session = session or Session()
    rules = read_run_preset(preset)
    if expected_placement not in rules.placements:
        hint = f"choose {' or '.join(rules.placements)}"
        raise UsageError(f"the preset has no placement {expected_placement}", hint)
    wav_path, report_path = local_output(merged_wav), local_output(report)
    if os.path.realpath(wav_path) == os.path.realpath(report_path):
        hint = "give the WAV and the report a file each"
        raise UsageError(f"{report} is named for both outputs", hint)

    ledger = Ledger()
    artifacts = check_artifacts(
        _local(model_dir), listed(rules.files), against, model_revision, ledger, session
    )
    inputs = {"runtime_binary": runtime_bin, "input_image": input_image, "input_audio": input_audio}
    input_hashes = _hash_inputs(inputs, ledger, session)
    profile = None if process_profile is None else _local(process_profile)
    process = check_process(_local(run_log), profile, rules, expected_placement, ledger)
    speech = check_audio(_local(output_dir), rules.audio, round_number, ledger)
    text = check_text(_local(output_dir), rules.text.chunk, round_number, ledger)
    if ledger.failures:
        return Run(None, ledger.failures, ledger.warnings, written=[])

    facts = document(
        scope=f"{rules.scope}, on {platform_label}",
        status="scoped_complete_path_pass",
        expected_placement=expected_placement,
        quality=_QUALITY,
        model_revision=model_revision,
        round=round_number,
        artifacts=artifacts,
        response_text=text,
        warnings=ledger.warnings,
    )
    facts |= input_hashes | speech.facts | process
    report_text = json.dumps(facts, indent=2) + "\n"
    outputs = {wav_path: speech.wav, report_path: report_text.encode()}
    _write_all_or_none(outputs)
    return Run(facts, [], ledger.warnings, written=[str(path) for path in outputs])


def _local(path: Target) -> LocalPath:
    return LocalPath(os.fspath(path))


def _hash_inputs(inputs: Mapping[str, Target], ledger: Ledger, session: Session) -> Json:
    """Return the report's `NAME_sha256` for each file that went into the run."""
    for path in inputs.values():
        record_input(path)  # a cluster may be the one to open it
    digests = digest_all([DigestTask(_local(path)) for path in inputs.values()], session)
    hashes = {}
    for name, digest in zip(inputs, digests, strict=True):
        if isinstance(digest, Digest):
            hashes[f"{name}_sha256"] = digest.hex
        else:
            ledger.fail("input", digest.message)
    return hashes


def _write_all_or_none(outputs: Mapping[Path, bytes]) -> None:
    with staged(force=True) as staging:
        for path, data in outputs.items():
            with staging.create(path) as file:
                file.write(data)
