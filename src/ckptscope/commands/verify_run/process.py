"""What the log and the process profile say of a run."""

import re
from typing import Any

from ckptscope.commands.verify_run.ledger import Ledger
from ckptscope.core.documents import Json, plain
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.sources.local import LocalPath
from ckptscope.userfiles.presets import listed
from ckptscope.userfiles.run_presets import RunPreset


def check_process(
    log: LocalPath, profile: LocalPath | None, preset: RunPreset, placement: str, ledger: Ledger
) -> Json:
    text = ""
    with ledger.checking("log"):
        text = ledger.read(log).decode(errors="replace")
        for marker in (*listed(preset.log.markers), *listed(preset.placements[placement])):
            # "GPU layers: 99" must not pass for "GPU layers: 9".
            if not re.search(re.escape(marker) + r"(?!\d)" * marker[-1:].isdigit(), text):
                ledger.fail("log", f"{log} lacks the marker {marker!r}")
        if profile is None:
            status = _last(r"Exit status: (-?\d+)", text)
            signal = _last(
                r"Command terminated by signal (\d+)", text
            )  # GNU time then prints status 0
            if status != "0" or signal:
                stated = (
                    f"signal {signal}"
                    if signal
                    else f"exit status {status}"
                    if status
                    else "no exit status"
                )
                ledger.fail("exit", f"{log} gives {stated}, where `Exit status: 0` is needed")
    memory = _last(r"Maximum resident set size \(kbytes\): (\d{1,18})", text)
    return {
        "peak_rss_kib_from_time": memory and int(memory),
        "wall_clock_from_time": _last(
            r"Elapsed \(wall clock\) time \(h:mm:ss or m:ss\): (\S+)", text
        ),
        "sampled_process_profile": profile and _check_profile(profile, ledger),
        **{key: marker in text for key, marker in preset.log.observations.items()},
    }


def _check_profile(location: LocalPath, ledger: Ledger) -> Any:
    with ledger.checking("exit"):
        profile = bounded(json_object(location.read(), location), location)
        code = profile.get("exit_code")
        if type(code) is not int or code != 0:
            ledger.fail("exit", f"{location} gives exit_code {code!r}, not 0")
        return plain(profile, whole=True)
    return None


def _last(pattern: str, text: str) -> str | None:
    return next(reversed(re.findall(pattern, text)), None)
