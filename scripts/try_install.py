"""Installs ckptscope in a new environment with no torch, and runs the manual's examples on it.

    python scripts/try_install.py                                # from a wheel
    python scripts/try_install.py --lowest                       # with the lowest dependencies
    python scripts/try_install.py --git                          # from this clone's last commit
    python scripts/try_install.py --beside 'transformers==4.57.*'

It needs uv, which the `dev` extra has. No dependency may need a compiler.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def built_wheel(folder):
    """Build a source distribution, and from that the wheel, as a release would."""
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def install(options, folder):
    """Make the environment, and return the folder of its programs."""
    environment = folder / "environment"
    uv("venv", "--python", options.python, environment)
    pip_install = ("pip", "install", "--python", environment, "--compile-bytecode")

    resolution = "lowest-direct" if options.lowest else "highest"
    extras = [f"--extra={extra}" for extra in options.extra]
    dependencies = ("--requirements", ROOT / "pyproject.toml", *extras, *options.beside)
    uv(*pip_install, "--only-binary", ":all:", "--resolution", resolution, *dependencies)
    uv(*pip_install, f"git+{ROOT.as_uri()}" if options.git else built_wheel(folder))
    uv("pip", "check", "--python", environment)
    return environment / ("Scripts" if os.name == "nt" else "bin")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lowest", action="store_true", help="take the lowest versions allowed")
    parser.add_argument("--git", action="store_true", help="install from a git URL")
    parser.add_argument("--extra", action="append", default=[], help="install this extra too")
    parser.add_argument("--beside", action="append", default=[], help="install this package too")
    parser.add_argument("--python", default=sys.executable, help="the Python to install into")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        programs = install(options, Path(folder))
        variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        variables.pop("PYTHONPATH", None)
        for script in ("examples.py", "try_dependencies.py"):
            command = [programs / "python", ROOT / "scripts" / script]
            subprocess.run(command, cwd=folder, env=variables, check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
