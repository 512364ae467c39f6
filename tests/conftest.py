import json
import os
from pathlib import Path
from typing import NamedTuple

import builders
import pytest
from hypothesis import HealthCheck, settings

from ckptscope.cli.main import run as run_command

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["CKPTSCOPE_TRACEBACK"] = "1"
os.environ.pop("FORCE_COLOR", None)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"bare {word} in JSON"))


@pytest.fixture
def run(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run_command(list(map(str, arguments)))
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def specimens(tmp_path_factory):
    return builders.specimens(tmp_path_factory.mktemp("specimens"))


@pytest.fixture(scope="session")
def corpus():
    """Other people's files, read where they lie."""
    if not os.environ.get("CKPTSCOPE_CORPUS"):
        pytest.skip("CKPTSCOPE_CORPUS is not set")
    return Path(os.environ["CKPTSCOPE_CORPUS"])


@pytest.fixture(scope="session")
def published():
    """Downloads a published model's file, with its config.json."""
    import huggingface_hub

    def download(repo, name="model.safetensors"):
        try:
            folder = huggingface_hub.snapshot_download(repo, allow_patterns=[name, "config.json"])
        except Exception as error:
            pytest.skip(f"{repo} can't be downloaded: {type(error).__name__}")
        return Path(folder, name)

    return download
