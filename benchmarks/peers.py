"""What people write today: `python benchmarks/peers.py JOB FILE...`."""

import os
import subprocess
import sys
from itertools import pairwise


def torch_load(path):
    import torch

    torch.load(path, map_location="cpu", weights_only=False)


def torch_mmap(path):
    import torch

    torch.load(path, map_location="cpu", weights_only=False, mmap=True)


def torch_mmap_safely(path):
    import torch

    torch.load(path, map_location="cpu", mmap=True)


def onnx_load(path):
    import onnx

    onnx.load(path)


def stats_loop(path):
    import torch
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 - it is no dict
            x = file.get_tensor(name).double()
            counts = (x == 0).sum(), torch.isnan(x).sum(), torch.isinf(x).sum()
            print(name, x.min(), x.max(), x.mean(), x.std(correction=0), *counts)


def diff_loop(first, second):
    from safetensors import safe_open

    with safe_open(first, "pt") as a, safe_open(second, "pt") as b:
        for name in a.keys():  # noqa: SIM118 - it is no dict
            x, y = a.get_tensor(name).double().flatten(), b.get_tensor(name).double().flatten()
            apart, length = y - x, x.norm()
            print(name, apart.norm() / length, x @ y / length / y.norm(), apart.abs().max())


def synced_copy(path, output):
    import shutil

    with open(shutil.copyfile(path, output), "rb") as copy:
        os.fsync(copy.fileno())


def load_and_save(path, output):
    import torch
    from safetensors.torch import save_file

    save_file(torch.load(path, map_location="cpu", weights_only=False)["state_dict"], output)


def average_loop(output, *saves):
    from safetensors.torch import load_file, save_file

    total = {name: value.float() for name, value in load_file(saves[0]).items()}
    for save in saves[1:]:
        for name, value in load_file(save).items():
            total[name] += value
    save_file({name: value.div_(len(saves)) for name, value in total.items()}, output)


def load_model(folder):
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(folder)


def merge(base, adapter):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained("out")


def errors_after(dequantize, original, quantized):
    from safetensors.torch import load_file

    stored = load_file(quantized)
    for name, x in load_file(original).items():
        state = {
            key.removeprefix(name): stored[key]
            for key in stored
            if key.startswith(name) and key != name
        }
        x, y = (
            x.double().flatten(),
            (dequantize(stored[name], state) if state else stored[name]).double().flatten(),
        )
        apart, length = y - x, x.norm()
        print(name, apart.norm() / length, x @ y / length / y.norm(), apart.abs().max())


def nf4_loop(original, quantized):
    from bitsandbytes import functional

    def dequantize(weight, state):
        return functional.dequantize_4bit(
            weight,
            functional.QuantState.from_dict(
                {key[1:]: value for key, value in state.items()}, "cpu"
            ),
        )

    errors_after(dequantize, original, quantized)


def fp8_loop(original, quantized):
    """transformers' arithmetic, without the seconds that importing it takes."""

    def dequantize(weight, state):
        rows, columns = state["_scale_inv"].shape
        return (
            weight.float().reshape(rows, -1, columns, weight.shape[1] // columns)
            * state["_scale_inv"][:, None, :, None]
        )

    errors_after(dequantize, original, quantized)


def save_by_save(folder):
    saves = [f"{folder}/step-{step}.safetensors" for step in range(1, 11)]
    for arguments in (
        *(("check", save) for save in saves),
        *(("diff", *pair) for pair in pairwise(saves)),
    ):
        subprocess.run([sys.executable, "-m", "ckptscope", *arguments])


def halves(path):
    """The even layers and the odd ones, side by side."""
    command = [sys.executable, "-m", "ckptscope", "stats", path, "-j1", "--include"]
    for process in [
        subprocess.Popen([*command, f"*[{digits}].[mf]*"]) for digits in ("02468", "13579")
    ]:
        assert process.wait() == 0


def read_in_order(*paths):
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            discard(file)


def download(url):
    from urllib.request import Request, urlopen

    with urlopen(Request(url, headers={"Range": f"bytes=0-{1 << 60}"})) as response:
        discard(response)


def discard(stream):
    buffer = bytearray(1 << 20)
    while stream.readinto(buffer):
        pass


def read(path):
    """On two threads, a MiB at a time."""
    from concurrent.futures import ThreadPoolExecutor

    def half(first):
        for offset in range(first << 20, os.path.getsize(path), 2 << 20):
            os.pread(descriptor, 1 << 20, offset)

    descriptor = os.open(path, os.O_RDONLY)
    list(ThreadPoolExecutor(2).map(half, (0, 1)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
