"""Checks a run's WAV chunks, and joins them without changing a sample."""

import hashlib
import io
import re
import wave
from array import array
from dataclasses import dataclass
from math import sqrt

from ckptscope.commands.verify_run.chunks import Chunks, check_sequence, find_chunks
from ckptscope.commands.verify_run.ledger import Ledger
from ckptscope.core.documents import Json
from ckptscope.core.errors import NotFoundError
from ckptscope.sources.local import LocalPath
from ckptscope.userfiles.presets import AudioRules

_SAMPLE_BYTES = 2
_RIFF_TAG = re.compile(rb"[A-Za-z0-9_ ]{4}")
_RIFF_HEADER_BYTES = 8  # the tag, and the size of what follows


@dataclass(frozen=True)
class Speech:
    """A run's audio as one WAV file, and what the report says of it."""

    wav: bytes
    facts: Json


def check_audio(root: LocalPath, rules: AudioRules, round_number: int, ledger: Ledger) -> Speech:
    """Check that a round's chunks are all there, sound and not silent, and join them."""
    chunks = find_chunks(root, rules.chunk, round_number, "audio", ledger)
    check_sequence(chunks, round_number * rules.numbers_per_round, "audio", ledger)
    with ledger.checking("audio"):
        _check_completion_flag(chunks, rules, ledger)
    count = len(chunks.files)
    if count > rules.max_chunks:
        message = f"{chunks.folder} has {count:,} chunks, more than {rules.max_chunks:,}"
        ledger.fail("audio", message)

    samples = array("h")
    described = []
    for file in chunks.files.values():
        with ledger.checking("audio"):
            data = file.read()
            pcm = _read_pcm(data, file, rules, ledger)
            samples.frombytes(pcm)
            frames = len(pcm) // _frame_bytes(rules)
            described.append({"name": file.name, "frames": frames, "sha256": _sha256(data)})

    frames = len(samples) // rules.channels
    seconds = frames / rules.sample_rate
    if seconds > rules.max_total_seconds:
        duration = _too_long(seconds, rules.max_total_seconds)
        ledger.fail("audio", f"the chunks in {chunks.folder} last {duration}")
    if samples and not any(samples):
        ledger.fail("audio", f"the chunks in {chunks.folder} are silent")

    wav = _write_wav(samples, rules)
    header_bytes = len(wav) - len(samples) * _SAMPLE_BYTES
    facts = {
        "audio_chunks": described,
        "audio_frames": frames,
        "audio_duration_s": seconds,
        "audio_rms_pcm16": _root_mean_square(samples),
        "pcm_sha256": _sha256(wav[header_bytes:]),  # the file's byte order, on any machine
        "merged_wav_sha256": _sha256(wav),
    }
    return Speech(wav, facts)


def _check_completion_flag(chunks: Chunks, rules: AudioRules, ledger: Ledger) -> None:
    """Fail unless the file that marks a run's end is there, and agrees on the last chunk."""
    flag = chunks.folder.child(rules.flag)
    try:
        text = flag.read().replace(b"\0", b"")  # it may be in UTF-16
    except NotFoundError:
        ledger.fail("audio", f"the completion flag {flag} is missing, so the run did not finish")
        return
    stated = [int(number) for number in re.findall(rb"-?\d{1,18}", text)]
    if not stated or not chunks.files:
        return
    last = max(chunks.files)
    if last not in stated:
        ledger.fail("audio", f"{flag} says that the last chunk is {stated[-1]}, but it is {last}")


def _read_pcm(data: bytes, file: LocalPath, rules: AudioRules, ledger: Ledger) -> bytes:
    """Check one WAV file, and return its whole frames in this machine's byte order."""
    stream = io.BytesIO(data)
    try:
        with wave.open(stream) as wav:
            found = _describe_format(wav.getnchannels(), wav.getsampwidth(), wav.getframerate())
            declared = wav.getnframes()
            pcm: bytes = wav.readframes(min(declared, len(data)))
    except (wave.Error, EOFError, RuntimeError) as error:
        reason = str(error) or "its header is cut short"
        ledger.fail("audio", f"{file} is not a PCM WAV file ({reason})")
        return b""
    wanted = _describe_format(rules.channels, _SAMPLE_BYTES, rules.sample_rate)
    if found != wanted:
        ledger.fail("audio", f"{file} is {found}, not {wanted}")
        return b""

    frames = len(pcm) // _frame_bytes(rules)
    if frames < declared:
        ledger.fail("audio", f"{file} is truncated: it has {frames:,} of {declared:,} frames")
    elif _has_stray_samples(data[stream.tell() :]):
        ledger.fail("audio", f"{file} has more audio than the {declared:,} frames it declares")
    elif frames == 0:
        ledger.fail("audio", f"{file} is empty")
    if frames > rules.max_chunk_seconds * rules.sample_rate:
        duration = _too_long(frames / rules.sample_rate, rules.max_chunk_seconds)
        ledger.fail("audio", f"{file} lasts {duration}")
    return pcm[: frames * _frame_bytes(rules)]


def _has_stray_samples(rest: bytes) -> bool:
    """Return whether more than RIFF tags follows the declared samples, as after a stale header."""
    while _RIFF_TAG.match(rest):
        size = _RIFF_HEADER_BYTES + int.from_bytes(rest[4:_RIFF_HEADER_BYTES], "little")
        if size > len(rest):
            break
        padding = size % 2
        rest = rest[size + padding :]
    return len(rest) >= _SAMPLE_BYTES


def _write_wav(samples: "array[int]", rules: AudioRules) -> bytes:
    stream = io.BytesIO()
    with wave.open(stream, "wb") as wav:
        wav.setnchannels(rules.channels)
        wav.setsampwidth(_SAMPLE_BYTES)
        wav.setframerate(rules.sample_rate)
        wav.writeframes(samples.tobytes())
    return stream.getvalue()


def _root_mean_square(samples: "array[int]") -> float:
    if not samples:
        return 0.0
    return sqrt(sum(sample * sample for sample in samples) / len(samples))


def _frame_bytes(rules: AudioRules) -> int:
    return rules.channels * _SAMPLE_BYTES


def _describe_format(channels: int, sample_bytes: int, sample_rate: int) -> str:
    return f"{channels}-channel, {8 * sample_bytes}-bit, {sample_rate} Hz"


def _too_long(seconds: float, most: float) -> str:
    return f"{seconds:.2f} s, more than {most:g} s"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
