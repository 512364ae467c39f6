"""A run's WAV chunks: each sound, none missing, and joined without changing a sample."""

import hashlib
import io
import re
import wave
from array import array
from math import sqrt
from typing import NamedTuple

from ckptscope.commands.verify_run.ledger import Chunks, Ledger, check_sequence, find_chunks
from ckptscope.core.documents import Json
from ckptscope.core.errors import NotFoundError
from ckptscope.sources.local import LocalPath
from ckptscope.userfiles.run_presets import AudioRules

_SAMPLE_BYTES = 2


class Speech(NamedTuple):
    wav: bytes
    facts: Json  # for the report


def check_audio(root: LocalPath, rules: AudioRules, round_number: int, ledger: Ledger) -> Speech:
    chunks = find_chunks(root, rules.chunk, round_number, "audio", ledger)
    check_sequence(chunks, round_number * rules.numbers_per_round, "audio", ledger)
    with ledger.checking("audio"):
        _check_flag(chunks, rules, ledger)
    if len(chunks.files) > rules.max_chunks:
        ledger.fail(
            "audio",
            f"{chunks.folder} has {len(chunks.files):,} chunks, more than {rules.max_chunks:,}",
        )

    frame_bytes = rules.channels * _SAMPLE_BYTES
    parts, described = [], []
    for location in chunks.files.values():
        with ledger.checking("audio"):
            data = ledger.read(location)
            parts.append(_samples(data, location, rules, ledger))
            described.append(
                {
                    "name": location.name,
                    "frames": len(parts[-1]) // frame_bytes,
                    "sha256": _sha256(data),
                }
            )
    samples = array("h", b"".join(parts))
    frames = len(samples) // rules.channels
    seconds = frames / rules.sample_rate
    if seconds > rules.max_total_seconds:
        ledger.fail(
            "audio",
            f"the chunks in {chunks.folder} last {_too_long(seconds, rules.max_total_seconds)}",
        )
    if samples and not any(samples):
        ledger.fail("audio", f"the chunks in {chunks.folder} are silent")

    wav = _joined(samples, rules)
    facts = {
        "audio_chunks": described,
        "audio_frames": frames,
        "audio_duration_s": seconds,
        "audio_rms_pcm16": sqrt(sum(sample * sample for sample in samples) / (len(samples) or 1)),
        "pcm_sha256": _sha256(wav[len(wav) - len(samples) * _SAMPLE_BYTES :]),
        "merged_wav_sha256": _sha256(wav),
    }
    return Speech(wav, facts)


def _check_flag(chunks: Chunks, rules: AudioRules, ledger: Ledger) -> None:
    flag = chunks.folder.child(rules.flag)
    try:
        stated = list(map(int, re.findall(rb"-?\d{1,18}", ledger.read(flag).replace(b"\0", b""))))
    except NotFoundError:
        ledger.fail("audio", f"the completion flag {flag} is missing, so the run did not finish")
        return
    if stated and chunks.files and max(chunks.files) not in stated:
        ledger.fail(
            "audio",
            f"{flag} says that the last chunk is {stated[-1]}, but it is {max(chunks.files)}",
        )


def _samples(data: bytes, location: LocalPath, rules: AudioRules, ledger: Ledger) -> bytes:
    """In this machine's byte order, as `wave` gives and takes them."""
    try:
        with wave.open(stream := io.BytesIO(data)) as wav:
            found = (wav.getnchannels(), 8 * wav.getsampwidth(), wav.getframerate())
            declared = wav.getnframes()
            samples: bytes = wav.readframes(min(declared, len(data)))
    except (wave.Error, EOFError, RuntimeError) as error:
        ledger.fail(
            "audio", f"{location} is not a PCM WAV file ({str(error) or 'its header is cut short'})"
        )
        return b""
    wanted = (rules.channels, 8 * _SAMPLE_BYTES, rules.sample_rate)
    if found != wanted:
        template = "{}-channel, {}-bit, {} Hz"
        ledger.fail(
            "audio", f"{location} is {template.format(*found)}, not {template.format(*wanted)}"
        )
        return b""
    frames = len(samples) // (rules.channels * _SAMPLE_BYTES)
    if frames < declared:
        ledger.fail("audio", f"{location} is truncated: it has {frames:,} of {declared:,} frames")
    elif not _only_riff_chunks(data[stream.tell() :]):
        ledger.fail("audio", f"{location} has more audio than the {declared:,} frames it declares")
    elif not frames:
        ledger.fail("audio", f"{location} is empty")
    if frames > rules.max_chunk_seconds * rules.sample_rate:
        ledger.fail(
            "audio",
            f"{location} lasts {_too_long(frames / rules.sample_rate, rules.max_chunk_seconds)}",
        )
    return samples[: frames * rules.channels * _SAMPLE_BYTES]


def _only_riff_chunks(rest: bytes) -> bool:
    """After the samples there may be tags, but no samples that a stale header leaves out."""
    while re.match(rb"[A-Za-z0-9_ ]{4}", rest) and len(rest) >= (
        size := 8 + int.from_bytes(rest[4:8], "little")
    ):
        rest = rest[size + size % 2 :]
    return len(rest) < _SAMPLE_BYTES


def _too_long(seconds: float, most: float) -> str:
    return f"{seconds:.2f} s, more than {most:g} s"


def _joined(samples: "array[int]", rules: AudioRules) -> bytes:
    out = io.BytesIO()
    with wave.open(out, "wb") as wav:
        wav.setparams((rules.channels, _SAMPLE_BYTES, rules.sample_rate, 0, "NONE", ""))
        wav.writeframes(samples.tobytes())
    return out.getvalue()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
