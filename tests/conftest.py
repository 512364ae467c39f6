import json
import os
import signal
from pathlib import Path
from typing import NamedTuple

import builders
import pytest
from builders import torch_file
from hypothesis import HealthCheck, settings
from json_schema import validate_output
from servers import Server

import ckptscope
from ckptscope.cli.main import run as run_command
from ckptscope.sources.local import LocalFile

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
os.environ["CKPTSCOPE_SECOND_OPINION"] = "0"  # as in a plain install; its own tests turn it on
os.environ.pop("FORCE_COLOR", None)
# A shell's background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"bare {word} in JSON"))


@pytest.fixture
def run(capsys):
    """Runs the command line in this process. Any JSON that it prints must fit the schema."""

    def run(*arguments):
        arguments = list(map(str, arguments))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run_command(arguments)
        outcome = Outcome(ending.value.code, *capsys.readouterr())
        if "--json" in arguments and outcome.out:
            validate_output(arguments, outcome.json)
        return outcome

    return run


@pytest.fixture(scope="session")
def specimens(tmp_path_factory):
    return builders.specimens(tmp_path_factory.mktemp("specimens"))


@pytest.fixture(scope="session")
def llama_cpp():
    """The conda environment that has the build of llama.cpp that the tables were made from."""
    if not os.environ.get("CKPTSCOPE_LLAMA_CPP"):
        pytest.skip("CKPTSCOPE_LLAMA_CPP is not set")
    return Path(os.environ["CKPTSCOPE_LLAMA_CPP"])


@pytest.fixture(scope="session")
def corpus():
    """Other people's files, read where they lie."""
    if not os.environ.get("CKPTSCOPE_CORPUS"):
        pytest.skip("CKPTSCOPE_CORPUS is not set")
    return Path(os.environ["CKPTSCOPE_CORPUS"])


@pytest.fixture(scope="session")
def faults(corpus):
    """Other people's files on which the product was once wrong."""
    if not corpus.with_name("faults").is_dir():
        pytest.skip("there is no folder `faults` beside CKPTSCOPE_CORPUS")
    return corpus.with_name("faults")


@pytest.fixture(scope="session")
def published():
    """Downloads a published model's file, with the small files that describe it."""
    import httpx2
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def download(repo, name="model.safetensors"):
        try:
            folder = huggingface_hub.snapshot_download(
                repo,
                allow_patterns=[name, "*config.json", "tokenizer.json"],
                ignore_patterns="*/*.json",
            )
        except (HfHubHTTPError, LocalEntryNotFoundError, httpx2.TransportError) as error:
            pytest.skip(f"{repo} can't be downloaded: {type(error).__name__}")
        return Path(folder, name)

    return download


@pytest.fixture
def bytes_read(monkeypatch):
    """The length of each read from a local file."""
    lengths, read = [], LocalFile._read
    monkeypatch.setattr(
        LocalFile,
        "_read",
        lambda self, at, length: lengths.append(length) or read(self, at, length),
    )
    return lengths


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "served") as server:
        yield server


@pytest.fixture
def diff(tmp_path):
    """Compares two state dicts by way of files."""

    def diff(a, b, **options):
        return ckptscope.diff(
            torch_file(tmp_path / "a.pt", a), torch_file(tmp_path / "b.pt", b), **options
        )

    return diff


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out/model.safetensors"


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download models")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("hub") and not config.getoption("--hub"):
            item.add_marker(pytest.mark.skip(reason="downloads a model; pass --hub"))


@pytest.fixture
def bucket(monkeypatch):
    import boto3
    import fsspec
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    endpoint = "http://{}:{}".format(*moto.get_host_and_port())
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    )
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    yield boto3.resource("s3", "us-east-1", endpoint_url=endpoint, **keys).create_bucket(
        Bucket="models"
    )
    moto.stop()
