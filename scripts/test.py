"""Sets up .venv if need be, and runs the tests: `python scripts/test.py [PYTEST ARGUMENTS]`."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"


def pip(*arguments, check=True):
    return subprocess.run([PYTHON, "-m", "pip", "--quiet", *arguments], cwd=ROOT, check=check)


def install_cpu_torch():
    if sys.platform != "linux":  # only Linux gets a CUDA build by default
        pip("install", TORCH)
    elif pip("install", f"{TORCH}+cpu", check=False).returncode:
        print("Taking the CPU build from PyTorch's own index.")
        pip(
            "install",
            "--no-deps",
            f"{TORCH}+cpu",
            "--index-url",
            "https://download.pytorch.org/whl/cpu",
        )
        pip("install", f"{TORCH}+cpu")


def set_up():
    stamp = ENVIRONMENT / "set-up-for"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    install_cpu_torch()
    pip("install", "--editable", ".[dev]")
    # mmcv asks for the OpenCV that needs libGL, which servers lack.
    pip("uninstall", "--yes", "opencv-python")
    pip("install", "--force-reinstall", "--no-deps", "opencv-python-headless")
    stamp.write_text(wanted)


if __name__ == "__main__":
    set_up()
    sys.exit(subprocess.run([PYTHON, "-m", "pytest", *sys.argv[1:]], cwd=ROOT).returncode)
