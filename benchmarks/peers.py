"""What people write today: `python benchmarks/peers.py JOB FILE...`."""

import sys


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


def load_and_save(path, output):
    import torch
    from safetensors.torch import save_file

    save_file(torch.load(path, map_location="cpu", weights_only=False)["state_dict"], output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
