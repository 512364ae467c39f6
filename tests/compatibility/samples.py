"""Lay out the folder that the cases run in: the fixtures, the stored files and a few more."""

import json
import math
import shutil
import wave
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parents[1] / "fixtures"

SUPERTONIC_GRAPHS = ["duration_predictor", "text_encoder", "vector_estimator", "vocoder"]


def lay_out(folder):
    """Make `folder`, fill it, and return it."""
    shutil.copytree(FIXTURES, folder)
    shutil.copytree(HERE / "stored", folder / "stored")
    _small_models(folder)
    _faulty_files(folder / "faulty")
    _faulty_models(folder / "faulty")
    _speech_run(folder / "speech")
    for graph in SUPERTONIC_GRAPHS:
        _write(folder / f"graphs/{graph}.onnx", (FIXTURES / "model.onnx").read_bytes())
    return folder


def _ramp(*shape, start=1):
    """Return values that differ from each other, and are the same on every machine."""
    return torch.arange(start, start + math.prod(shape)).reshape(shape) / 8


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def _small_models(folder):
    embedding = _ramp(6, 4)
    weights = {"embed.weight": embedding, "fc.weight": _ramp(4, 4).T, "lm_head.weight": embedding}
    averages = {name: tensor + 0.125 for name, tensor in weights.items()}
    torch.save({"state_dict": weights, "ema_state_dict": averages}, folder / "tied.pt")
    torch.save({"weight": torch.empty(2, device="meta")}, folder / "meta-device.pt")
    _save(folder / "stored-once.safetensors", {
        "embed.weight": embedding,
        "fc.weight": _ramp(4, 4).T.contiguous(),
        "position_ids": torch.arange(4),
    })  # fmt: skip
    _save(folder / "blocks.safetensors", {
        "0.qkv.weight": _ramp(12, 4),
        "0.gate.weight": _ramp(2, 4),
        "0.up.weight": _ramp(2, 4, start=9),
        "pointwise.weight": _ramp(3, 2, 1),
        "conv.weight": _ramp(2, 3, 2, 2),
        "uneven.weight": _ramp(4, 2),
        "embed.weight": _ramp(3, 2),
        "gain": _ramp(4),
    })  # fmt: skip
    # Lengths and variances have exact roots, so that fusing rounds the same way everywhere.
    _save(folder / "norms.safetensors", {
        "fc.weight_g": _ramp(2, 1),
        "fc.weight_v": torch.tensor([[0.0, 4.0], [2.0, 0.0]]),
        "conv1.weight": _ramp(2, 3, 1),
        "bn1.weight": _ramp(2),
        "bn1.bias": _ramp(2, start=3),
        "bn1.running_mean": torch.tensor([-0.5, 0.75]),
        "bn1.running_var": torch.tensor([3.75, 15.75]),
    })  # fmt: skip
    _save(folder / "twins-a.safetensors", {"left": _ramp(4, 4), "right": _ramp(4, 4)})
    _save(folder / "twins-b.safetensors", {"north": _ramp(4, 4), "south": _ramp(4, 4)})


def _faulty_files(folder):
    sound = (folder.parent / "blocks.safetensors").read_bytes()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    _write(folder / "pointer.safetensors", pointer)
    _write(folder / "page.safetensors", "<!DOCTYPE html><html><body>Sign in</body></html>")
    _write(folder / "words.pt", "These words are no checkpoint.")
    _write(folder / "trailing.safetensors", sound + b"left over")
    _write(folder / "misnamed.gguf", sound)
    _write(folder / "unsafe.pt", b"\x80\x02cos\nsystem\n.")  # names the function, and calls nothing
    _write(folder / "shards/model-00001-of-00002.safetensors", sound)
    _save(folder / "zeros.safetensors", {"fc.weight": torch.zeros(64, 64)})
    _save(folder / "wrapped.safetensors", {"module.fc.weight": _ramp(2, 2)})


def _faulty_models(folder):
    base = FIXTURES / "tuning/base"
    config = json.loads((base / "config.json").read_text())
    shutil.copytree(base, folder / "deeper")
    _write(folder / "deeper/config.json", json.dumps(config | {"num_hidden_layers": 3}))

    shutil.copytree(FIXTURES / "quantized/gptq-4", folder / "unscaled")
    tensors = load_file(FIXTURES / "quantized/gptq-4/model.safetensors")
    del tensors["fc.scales"]
    _save(folder / "unscaled/model.safetensors", tensors)


def _speech_run(folder):
    log = "model loaded\nGPU layers: 0\n\tMaximum resident set size (kbytes): 12345\n"
    _write(folder / "run.log", log + "\tExit status: 0\n")
    _write(folder / "profile.json", '{"exit_code": 0}')
    _write(folder / "000/done", "1")
    for number in range(2):
        _write(folder / f"000/{number}.txt", f"word{number} ")
        with wave.open(str(folder / f"000/{number}.wav"), "wb") as audio:
            audio.setparams((1, 2, 8000, 0, "NONE", ""))
            audio.writeframes(bytes(range(number, 200 + number)))
