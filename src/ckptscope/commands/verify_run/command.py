"""`verify-run`: checks a speech model's run, and writes its report."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ckptscope.commands.verify_run.artifacts import check_artifacts
from ckptscope.commands.verify_run.audio import check_audio
from ckptscope.commands.verify_run.ledger import Failure, Ledger, check_sequence, find_chunks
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
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.run_presets import read_run_preset

_QUALITY = "Only the path's completeness was verified; the response's meaning was not judged."


@viewable
class Run(NamedTuple):
    report: Json | None  # None after any failure
    failures: list[Failure]
    warnings: list[str]
    written: list[str]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_json(self) -> Json:
        failures = [failure._asdict() for failure in self.failures]
        return self.report or document(status="failed", failures=failures, warnings=self.warnings)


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
    """Writes the joined WAV and the report if every check passes, and neither otherwise."""
    session, rules, ledger = session or Session(), read_run_preset(preset), Ledger()
    if expected_placement not in rules.placements:
        raise UsageError(
            f"the preset has no placement {expected_placement}",
            f"choose {' or '.join(rules.placements)}",
        )
    if os.path.realpath(merged_wav) == os.path.realpath(report):
        raise UsageError(
            f"{report} is named for both outputs", "give the WAV and the report a file each"
        )

    given = {"runtime_binary": runtime_bin, "input_image": input_image, "input_audio": input_audio}
    artifacts = check_artifacts(
        _local(model_dir), listed(rules.files), against, model_revision, ledger, session
    )
    hashes = _hash_inputs(given, ledger, session)
    profile = None if process_profile is None else _local(process_profile)
    process = check_process(_local(run_log), profile, rules, expected_placement, ledger)
    speech = check_audio(_local(output_dir), rules.audio, round_number, ledger)
    text = _check_text(_local(output_dir), rules.text.chunk, round_number, ledger)
    if ledger.failures:
        return Run(None, ledger.failures, ledger.warnings, [])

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
    facts = facts | hashes | speech.facts | process
    outputs = {
        Path(merged_wav): speech.wav,
        Path(report): json.dumps(facts, indent=2).encode() + b"\n",
    }
    with staged(force=True) as staging:
        for path, data in outputs.items():
            with staging.create(path) as file:
                file.write(data)
    return Run(facts, [], ledger.warnings, list(map(str, outputs)))


def _local(path: Target) -> LocalPath:
    return LocalPath(os.fspath(path))


def _hash_inputs(given: dict[str, Target], ledger: Ledger, session: Session) -> Json:
    for path in given.values():
        record_input(path)  # a cluster may be the one to open it
    hashes = {}
    for name, digest in zip(
        given,
        digest_all([DigestTask(_local(path)) for path in given.values()], session),
        strict=True,
    ):
        if isinstance(digest, Digest):
            hashes[f"{name}_sha256"] = digest.hex
        else:
            ledger.fail("input", digest.message)
    return hashes


def _check_text(root: LocalPath, template: str, round_number: int, ledger: Ledger) -> str:
    chunks = find_chunks(root, template, round_number, "text", ledger)
    # Only the first round is known to count its text from 0.
    check_sequence(chunks, min(chunks.files, default=0) if round_number else 0, "text", ledger)
    text = ""
    with ledger.checking("text"):
        # Joined as bytes: a chunk may end in the middle of a character.
        text = b"".join(map(ledger.read, chunks.files.values())).decode(errors="replace").strip()
        if chunks.files and not text:
            ledger.fail("text", f"the text chunks in {chunks.folder} are empty")
    return text
