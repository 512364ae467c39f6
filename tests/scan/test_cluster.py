"""A real scheduler and two worker processes, on loopback."""

import os
import socket
from contextlib import contextmanager
from pathlib import Path

import distributed
import psutil
import pytest
import torch
from builders import FIXTURES, safetensors_file, weights

import ckptscope
from ckptscope.sources.session import no_progress

PAIR = FIXTURES / "pairs/llama"


@pytest.fixture(scope="module")
def cluster():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def tasks_run(cluster):
    return cluster.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


@pytest.mark.parametrize(
    "arguments",
    [
        ("stats", PAIR / "Q4_K_M.gguf", "--histogram"),
        ("check", FIXTURES / "finetuned.ckpt", FIXTURES / "broken"),
        ("diff", PAIR / "hf", PAIR / "Q8_0.gguf"),
        ("diff", FIXTURES / "model.onnx", FIXTURES / "finetuned.ckpt"),
        ("hash", PAIR),
        ("history", FIXTURES / "model.safetensors", FIXTURES / "finetuned.ckpt"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_results_equal_the_local_ones(cluster, run, arguments):
    before = tasks_run(cluster)
    there, here = (
        run(*arguments, "--json", "--cluster", cluster.scheduler.address),
        run(*arguments, "--json"),
    )
    assert there.code == here.code
    assert there.json == here.json
    assert tasks_run(cluster) > before


def test_the_client_reads_no_values(cluster, tmp_path, bytes_read):
    path = safetensors_file(tmp_path / "m.safetensors", {"w": torch.ones(1000, 1000)})
    assert (
        ckptscope.stats(path, session=ckptscope.Session(cluster=cluster)).tensors["w"].stats.mean
        == 1
    )
    assert sum(bytes_read) < 1_000_000


def test_a_worker_that_is_killed_midway(cluster, tmp_path):
    path = safetensors_file(
        tmp_path / "m.safetensors", {f"w{n}": torch.randn(500, 500) for n in range(40)}
    )
    victims = [min(cluster.run(os.getpid).values())]

    @contextmanager
    def progress(label, total):
        yield lambda done: victims and psutil.Process(victims.pop()).kill()

    assert (
        ckptscope.stats(path, session=ckptscope.Session(progress=progress, cluster=cluster)).tensors
        == ckptscope.stats(path).tensors
    )
    assert not victims
    cluster.wait_for_workers(2)


def test_an_object_store(cluster, bucket):
    import fsspec

    bucket.upload_file(path := PAIR / "Q8_0.gguf", path.name)
    cluster.run(
        lambda own: __import__("fsspec").config.conf.update(s3=own), fsspec.config.conf["s3"]
    )
    url, session = f"s3://models/{path.name}", ckptscope.Session(cluster=cluster)
    assert ckptscope.stats(url, session=session).tensors == ckptscope.stats(path).tensors
    assert (
        ckptscope.hash(url, session=session).files[0].sha256 == ckptscope.hash(path).files[0].sha256
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: safetensors_file(path, weights(3)), "another file"),
    ],
)
def test_a_worker_that_sees_no_file_or_another(cluster, tmp_path, change, words):
    path = safetensors_file(tmp_path / "m.safetensors", weights())

    def progress(label, total):
        change(path)
        return no_progress(label, total)

    with pytest.raises(ckptscope.AccessError, match=f"a worker on .*{words}"):
        ckptscope.stats(path, session=ckptscope.Session(progress=progress, cluster=cluster))


def test_a_worker_of_another_version(cluster, monkeypatch, run):
    monkeypatch.setattr(ckptscope, "__version__", "0.0.1")
    outcome = run("stats", PAIR / "hf", "--cluster", cluster.scheduler.address)
    assert outcome.code == 2
    assert "and this is 0.0.1" in outcome.err


def test_an_unreachable_scheduler(monkeypatch, run):
    monkeypatch.setattr("ckptscope.scan.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = run("stats", PAIR / "hf", "--cluster", f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert outcome.code == 2
    assert "can't reach a Dask scheduler" in outcome.err
