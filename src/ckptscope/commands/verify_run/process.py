"""Checks a run's log and its process profile: where the model ran, and that it ended well."""

import re
from typing import Any

from ckptscope.commands.verify_run.ledger import Ledger
from ckptscope.core.documents import Json, plain
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.sources.local import LocalPath
from ckptscope.userfiles.presets import RunPreset, listed

# The lines that GNU `time -v` adds to a log.
_EXIT_STATUS = re.compile(r"Exit status: (-?\d+)")
_SIGNAL = re.compile(r"Command terminated by signal (\d+)")
_PEAK_MEMORY = re.compile(r"Maximum resident set size \(kbytes\): (\d{1,18})")
_WALL_CLOCK = re.compile(r"Elapsed \(wall clock\) time \(h:mm:ss or m:ss\): (\S+)")


def check_process(
    log: LocalPath, profile: LocalPath | None, preset: RunPreset, placement: str, ledger: Ledger
) -> Json:
    """Check the log's markers and the exit status, and return what the report says of the process.

    The exit status comes from the profile if there is one, and otherwise from the log.
    """
    text = ""
    with ledger.checking("log"):
        text = log.read().decode(errors="replace")
        for marker in (*listed(preset.log.markers), *listed(preset.placements[placement])):
            if not _has_marker(text, marker):
                ledger.fail("log", f"{log} lacks the marker {marker!r}")
        bad_exit = _bad_exit_in(text)
        if bad_exit and profile is None:
            ledger.fail("exit", f"{log} gives {bad_exit}, where `Exit status: 0` is needed")

    facts: Json = {
        "peak_rss_kib_from_time": _peak_memory_in(text),
        "wall_clock_from_time": _last_match(_WALL_CLOCK, text),
        "sampled_process_profile": None,
    }
    if profile:
        with ledger.checking("exit"):
            facts["sampled_process_profile"] = _check_profile(profile, ledger)
    for key, marker in preset.log.observations.items():
        facts[key] = marker in text
    return facts


def _has_marker(text: str, marker: str) -> bool:
    pattern = re.escape(marker)
    if marker[-1:].isdigit():  # "GPU layers: 99" must not pass for "GPU layers: 9"
        pattern += r"(?!\d)"
    return re.search(pattern, text) is not None


def _bad_exit_in(text: str) -> str | None:
    """Return how a log says that its process ended, unless that was with status 0."""
    signal = _last_match(_SIGNAL, text)
    if signal:  # GNU time then prints status 0
        return f"signal {signal}"
    status = _last_match(_EXIT_STATUS, text)
    if status is None:
        return "no exit status"
    if status != "0":
        return f"exit status {status}"
    return None


def _peak_memory_in(text: str) -> int | None:
    kibibytes = _last_match(_PEAK_MEMORY, text)
    if kibibytes is None:
        return None
    return int(kibibytes)


def _check_profile(file: LocalPath, ledger: Ledger) -> Any:
    """Fail unless a profile gives the exit code 0, and return all that it holds."""
    profile = bounded(json_object(file.read(), file), file)
    code = profile.get("exit_code")
    if type(code) is not int or code != 0:
        ledger.fail("exit", f"{file} gives exit_code {code!r}, not 0")
    return plain(profile, whole=True)


def _last_match(pattern: re.Pattern[str], text: str) -> str | None:
    matches: list[str] = pattern.findall(text)
    if not matches:
        return None
    return matches[-1]
