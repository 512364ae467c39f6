import hashlib
import json
import os
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
from builders import FIXTURES, LFS_POINTER, raw_gguf, write

import ckptscope
from ckptscope.commands.references import Hashes
from ckptscope.commands.verify_run import artifacts
from ckptscope.userfiles.checksum_lists import Expected

MODELS = [
    "MiniCPM-o-4_5-Q4_K_M",
    *(f"{part}/MiniCPM-o-4_5-{part}-F16" for part in ("audio", "vision", "tts")),
    "tts/MiniCPM-o-4_5-projector-F16",
    *(
        f"token2wav-gguf/{name}"
        for name in ("encoder", "flow_matching", "flow_extra", "hifigan2", "prompt_cache")
    ),
]
LOG = b"""Media type: 2 (omni: audio+vision) \xff
Token2Wav device: cpu
Token2Wav: initialized successfully
stream_prefill(index=1): processing user audio: in.wav
stream_prefill(index=1): user audio embedding: 50
stream_prefill: prefilled 1 vision chunks
GPU layers: 0
vision_ctx: vision using CPU backend
TTS: no valid WAV files to merge
\tElapsed (wall clock) time (h:mm:ss or m:ss): 1:02.50
\tMaximum resident set size (kbytes): 12345
\tExit status: 0
"""
ARGUMENTS = [
    "verify-run",
    "--output-dir",
    "out",
    "--run-log",
    "log",
    "--runtime-bin",
    "bin",
    "--model-dir",
    "model",
    "--model-revision",
    "abc",
    "--input-image",
    "in.jpg",
    "--input-audio",
    "in.wav",
    "--merged-wav",
    "new/reply.wav",
    "--report",
    "new/report.json",
]
AUDIO, TEXT = Path("out/round_000/tts_wav"), Path("out/round_000/llm_debug")
SAMPLES = np.random.default_rng(0).integers(-(2**15), 2**15, (11, 240)).astype("<i2")


def wav(number, samples=SAMPLES[0], rate=24_000, channels=1, folder=AUDIO):
    folder.mkdir(parents=True, exist_ok=True)
    with wave.open(str(folder / f"wav_{number}.wav"), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def edit(path, old, new):
    write(Path(path), Path(path).read_bytes().replace(old, new))


@pytest.fixture(autouse=True)
def complete_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in MODELS:
        write(Path(f"model/{name}.gguf"), (FIXTURES / "llm.gguf").read_bytes())
    for name, data in {
        "log": LOG,
        "bin": b"program",
        "in.jpg": b"image",
        "in.wav": b"audio",
    }.items():
        write(Path(name), data)
    for number, samples in enumerate(SAMPLES):
        wav(number, samples)
        write(TEXT / f"chunk_{number}/llm_text.txt", f" {number}")
    write(AUDIO / "generation_done.flag", "10\n")
    for stray in (AUDIO / "wav_final.wav", AUDIO / ".DS_Store", TEXT / "chunk_x/llm_text.txt"):
        write(stray, "stray")


def test_a_complete_run(run):
    outcome = run(*ARGUMENTS, "--json")
    report = json.loads(Path("new/report.json").read_text())
    assert outcome.code == 0
    assert outcome.json == report
    with wave.open("new/reply.wav") as file:
        assert file.getframerate() == 24_000
        assert file.readframes(10**6) == SAMPLES.tobytes()
    expected = {
        "status": "scoped_complete_path_pass",
        "model_revision": "abc",
        "response_text": "0 1 2 3 4 5 6 7 8 9 10",
        "audio_frames": 2640,
        "audio_duration_s": 0.11,
        "audio_rms_pcm16": pytest.approx(np.sqrt((SAMPLES.astype(float) ** 2).mean())),
        "pcm_sha256": hashlib.sha256(SAMPLES.tobytes()).hexdigest(),
        "merged_wav_sha256": hashlib.sha256(Path("new/reply.wav").read_bytes()).hexdigest(),
        "runtime_binary_sha256": hashlib.sha256(b"program").hexdigest(),
        "peak_rss_kib_from_time": 12345,
        "wall_clock_from_time": "1:02.50",
        "sampled_process_profile": None,
        "upstream_merge_name_mismatch": True,
    }
    assert {key: report[key] for key in expected} == expected
    artifact = report["artifacts"]["token2wav-gguf/encoder.gguf"]
    assert len(report["artifacts"]) == 10
    assert artifact["architecture"] == "qwen2"
    assert artifact["quantization"] == "Q8_0"
    assert artifact["tensor_count"] == 20
    assert "encoder.gguf" not in run(*ARGUMENTS).out


ENCODER = Path("model/token2wav-gguf/encoder.gguf")
FAULTS = {
    "encoder.gguf is missing": lambda: ENCODER.unlink(),
    "Git LFS": lambda: write(ENCODER, LFS_POINTER),
    "encoder.gguf is truncated": lambda: os.truncate(ENCODER, 9000),
    "encoder.gguf is empty": lambda: write(ENCODER, b""),
    "in.jpg does not exist": lambda: os.unlink("in.jpg"),
    "log does not exist": lambda: os.unlink("log"),
    "'Token2Wav device: cpu'": lambda: edit("log", b"device: cpu", b"device: gpu"),
    "'GPU layers: 0'": lambda: edit("log", b"layers: 0", b"layers: 01"),
    "exit status 139": lambda: edit("log", b"status: 0", b"status: 139"),
    "signal 9": lambda: edit("log", b"\tElapsed", b"Command terminated by signal 9\n\tElapsed"),
    "flag": lambda: (AUDIO / "generation_done.flag").unlink(),
    "last chunk is 10, but it is 9": lambda: (AUDIO / "wav_10.wav").unlink(),
    "gap: 4 is missing": lambda: (AUDIO / "wav_4.wav").unlink(),
    "start at 1": lambda: (AUDIO / "wav_0.wav").unlink(),
    "16000 Hz": lambda: wav(3, rate=16_000),
    "2-channel": lambda: wav(3, channels=2),
    "wav_3.wav is empty": lambda: wav(3, SAMPLES[0, :0]),
    "wav_3.wav is truncated": lambda: os.truncate(AUDIO / "wav_3.wav", 101),
    "not a PCM WAV": lambda: os.truncate(AUDIO / "wav_3.wav", 10),
    "more than 10 s": lambda: wav(3, np.ones(240_001, "<i2")),
    "more than 120 s": lambda: [wav(n, np.ones(240_000, "<i2")) for n in range(13)],
    "more than 256": lambda: [wav(n) for n in range(257)],
    "silent": lambda: [wav(n, SAMPLES[0] * 0) for n in range(11)],
    "gap: 2 is missing": lambda: shutil.rmtree(TEXT / "chunk_2"),
    "chunk_10/llm_text.txt does not exist": lambda: (TEXT / "chunk_10/llm_text.txt").unlink(),
    "last chunk is 12": lambda: write(AUDIO / "generation_done.flag", "done 12\0"),
    "more audio than": lambda: write(
        AUDIO / "wav_3.wav", (AUDIO / "wav_3.wav").read_bytes() + bytes(50)
    ),
    "Entry not found": lambda: write(ENCODER, "Entry not found"),
    "nothing but zeros": lambda: write(ENCODER, bytes(5000)),
    "one of 3 parts": lambda: write(
        ENCODER, min(FIXTURES.glob("pairs/llama/split/*")).read_bytes()
    ),
    "are empty": lambda: [write(path, " \n") for path in TEXT.glob("*/*")],
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_fault_fails_the_run_and_nothing_is_written(run, words):
    FAULTS[words]()
    outcome = run(*ARGUMENTS)
    assert outcome.code == 1, outcome
    assert words in outcome.out, outcome
    assert not Path("new").exists(), outcome


def test_every_failure_is_listed(run):
    for words in ("Git LFS", "exit status 139", "16000 Hz", "are empty"):
        FAULTS[words]()
    failures = run(*ARGUMENTS, "--json").json["failures"]
    assert [failure["check"] for failure in failures] == ["model", "exit", "audio", "text"]


def test_an_odd_header_is_a_warning_and_another_quant_is_taken(run):
    write(ENCODER, raw_gguf([("w", [64], 156, 0)], bytes(8)))
    os.rename("model/MiniCPM-o-4_5-Q4_K_M.gguf", "model/MiniCPM-o-4_5-Q8_0.gguf")
    report = run(*ARGUMENTS, "--json").json
    assert "MiniCPM-o-4_5-Q8_0.gguf" in report["artifacts"]
    assert len(report["warnings"]) == 1


@pytest.mark.parametrize("lost", [("later", [64], 156, 4096), ("cut", [64], 1, 32)])
def test_an_odd_header_does_not_excuse_a_cut(run, lost):
    write(ENCODER, raw_gguf([("w", [64], 156, 0), lost], bytes(40)))
    (failure,) = run(*ARGUMENTS, "--json").json["failures"]
    assert "is truncated" in failure["message"]


def test_placements_and_profiles(run):
    assert (
        len(run(*ARGUMENTS, "--expected-placement", "radeon-hybrid", "--json").json["failures"])
        == 6
    )
    assert run(*ARGUMENTS, "--expected-placement", "tpu").code == 2
    edit("log", b"Exit status: 0", b"")
    for code in (0, 1):
        assert (
            run(
                *ARGUMENTS,
                "--process-profile",
                write(Path("p.json"), json.dumps({"exit_code": code})),
            ).code
            == code
        )


def test_a_later_round(run):
    wav(2000, folder=Path("out/round_002/tts_wav"))
    write(Path("out/round_002/tts_wav/generation_done.flag"), "done")
    write(Path("out/round_002/llm_debug/chunk_0/llm_text.txt"), "again")
    assert run(*ARGUMENTS, "--round", 2, "--json").json["response_text"] == "again"


def test_against_a_hash_record(run):
    write(Path("record.json"), run("hash", "model", "--json").out)
    assert run(*ARGUMENTS, "--against", "record.json").code == 0
    edit(ENCODER, b"<1>", b"<?>")
    assert "other content" in run(*ARGUMENTS, "--against", "record.json").out


def test_against_the_hub_which_has_gits_hash_for_a_small_file(run, monkeypatch):
    data = (FIXTURES / "llm.gguf").read_bytes()
    blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    files = [Expected(f"{name}.gguf", blob_id, len(data), is_git_blob=True) for name in MODELS]
    hashes = Hashes("hf://org/name", files, revision=None, is_from_hub=True)
    monkeypatch.setattr(artifacts, "find_hashes", lambda *arguments: hashes)
    assert run(*ARGUMENTS, "--against", "hf://org/name").code == 0
    edit(ENCODER, b"<1>", b"<?>")
    assert "other content" in run(*ARGUMENTS, "--against", "hf://org/name").out


@pytest.mark.parametrize("flag", ["--report", "--merged-wav"])
def test_an_output_that_is_a_url_is_refused(run, flag):
    assert run(*ARGUMENTS, flag, "memory://bucket/file").code == 2
    assert not Path("memory:").exists()


def test_a_users_preset_and_an_output_that_is_an_input(run):
    shipped = Path(ckptscope.__file__).parent / "userfiles/built_in/verify_run/minicpm-o.toml"
    preset = write(
        Path("mine.toml"), shipped.read_text().replace("max_chunks = 256", "max_chunks = 5")
    )
    assert "more than 5" in run(*ARGUMENTS, "--preset", preset).out
    assert run(*ARGUMENTS, "--merged-wav", "in.wav").code == 2
    assert Path("in.wav").read_bytes() == b"audio"


def test_a_profile_stands_in_for_the_logs_exit_status(run):
    edit("log", b"Exit status: 0", b"")
    write(Path("profile.json"), '{"exit_code": 0}')
    assert run(*ARGUMENTS, "--process-profile", "profile.json").code == 0


def test_tags_of_odd_sizes_after_the_samples_are_no_audio(run):
    tag = b"LIST" + (3).to_bytes(4, "little") + b"abc\0"
    write(AUDIO / "wav_0.wav", (AUDIO / "wav_0.wav").read_bytes() + tag + tag)
    assert run(*ARGUMENTS).code == 0


def test_two_files_that_could_be_the_model_are_a_failure(run):
    model = Path(f"model/{MODELS[0]}.gguf")
    shutil.copy(model, "model/MiniCPM-o-4_5-Q8_0.gguf")
    model.rename("model/MiniCPM-o-4_5-F16.gguf")
    assert "several could stand for it" in run(*ARGUMENTS).out
