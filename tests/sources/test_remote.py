import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from builders import (
    declared_external,
    external_onnx,
    gguf_file,
    onnx_file,
    safetensors_file,
    sharded,
    torch_file,
    weights,
    write,
)
from invariants import SPECIMENS, assert_holds, codes, read
from servers import COMMIT, Server

import ckptscope
from ckptscope.sources.remote import http, retries
from ckptscope.sources.remote.hub_names import HubName, parse_hub_name

MB = 1 << 20


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which are noted and not made."""
    monkeypatch.setattr(retries, "sleep", (waits := []).append)
    return waits


@pytest.fixture
def big(server):
    state = {f"layers.{n}.w": torch.randn(256, 1024) for n in range(6)}
    safetensors_file(server.root / "a.safetensors", state)
    return f"{server.url}/a.safetensors"


def described(target):
    listing, stats = ckptscope.manifest(target, all=True), ckptscope.stats(target, all=True)
    return json.dumps([listing.to_json(), stats.to_json()]).replace(str(target), "FILE")


@pytest.mark.parametrize("kind", SPECIMENS)
def test_a_url_gives_what_the_file_gives(specimens, kind):
    with Server(specimens[kind].parent) as server:
        assert described(f"{server.url}/{specimens[kind].name}") == described(specimens[kind])


def test_shards_and_external_data_by_url(server):
    sharded(server.root / "a b", weights())
    assert_holds(f"{server.url}/a%20b/model-00002-of-00002.safetensors?download=true", weights())
    external_onnx(server.root / "m.onnx", weights(), "m #1.data")
    assert_holds(f"{server.url}/m.onnx", weights())


def test_a_remote_file_cannot_name_a_local_path_or_another_host(tmp_path, server):
    with Server(tmp_path) as other:
        secret = write(tmp_path / "secret", bytes(4))
        for location in (
            secret,
            f"file://{secret}",
            f"{other.url}/secret",
            other.url[5:] + "/secret",
            "../secret",
        ):
            onnx_file(server.root / "sub/a.onnx", [declared_external("w", [1], location)])
            assert codes(read(f"{server.url}/sub/a.onnx")) == {"unsafe-path"}
        assert not other.requests


def test_the_budget_for_safetensors(server, run):
    safetensors_file(
        server.root / "a.safetensors", {f"layers.{n}.w": torch.ones(512) for n in range(5000)}
    )
    assert "fetched" in run("inspect", f"{server.url}/a.safetensors").err
    assert len(server.requests) <= 3
    assert server.sent < MB
    assert len(server.connections) == 1


@pytest.mark.parametrize("count", [3, 5000])
def test_the_budget_for_a_pytorch_zip(server, count):
    torch_file(
        server.root / "a.pt",
        {f"layers.{n}.w": torch.ones(4_000_000 // count) for n in range(count)},
    )
    assert ckptscope.inspect(f"{server.url}/a.pt").checkpoints[0].manifest.totals.tensors == count
    assert len(server.requests) <= 6
    assert server.sent < 2 * MB


def test_the_budget_for_gguf(server):
    fields = {"tokenizer.ggml.tokens": [f"token number {n}" for n in range(150_000)]}
    fields["tokenizer.ggml.scores"] = [0.5] * 500_000  # passed over, to beyond what was fetched
    fields["tokenizer.ggml.merges"] = fields["tokenizer.ggml.tokens"]
    path = gguf_file(server.root / "a.gguf", {"w": np.ones(4 * MB, "f4")}, fields=fields)
    assert read(f"{server.url}/a.gguf").ok
    assert len(server.requests) <= 12
    assert server.sent <= 2 * (path.stat().st_size - 16 * MB) + MB


@pytest.mark.hub
def test_the_budget_for_kokoro(published):
    path = published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    with Server(path.parent) as server:
        assert read(f"{server.url}/model.onnx").totals == read(path).totals
    assert len(server.requests) < 600
    assert server.sent < 0.05 * path.stat().st_size


def test_only_the_tensors_asked_for_are_fetched(tmp_path, server, big):
    ckptscope.convert(big, tmp_path / "a.npy", include=["layers.3.w"])
    assert MB < server.sent < 1.1 * MB


@pytest.mark.parametrize("save", [safetensors_file, torch_file])
@pytest.mark.parametrize("job", ["stats", "check", "convert", "diff"])
def test_small_neighbours_share_requests(tmp_path, server, save, job):
    path = save(server.root / "a.bin", {f"w{n:03}": torch.randn(8192) for n in range(200)})
    others = {"convert": [tmp_path / "out.safetensors"], "diff": [path]}.get(job, [])
    assert getattr(ckptscope, job)(f"{server.url}/a.bin", *others).ok
    assert len(server.requests) < 25


def test_small_tensors_that_were_not_asked_for_stay_behind(tmp_path, server):
    state = {f"{n:03}.{role}": torch.randn(8192) for n in range(20) for role in "ab"}
    safetensors_file(server.root / "a.safetensors", state)
    ckptscope.convert(f"{server.url}/a.safetensors", tmp_path / "a.npz", include=["*.a"])
    assert server.sent < 23 * 32768


@pytest.mark.parametrize(
    "fault", ["drop", "stall", (500, {}), (503, {}), (524, {}), (429, {"Retry-After": "7"})]
)
def test_transient_errors_are_tried_again(server, big, out, waits, monkeypatch, fault):
    monkeypatch.setenv("CKPTSCOPE_TIMEOUT", "0.25" if fault == "stall" else "15")
    server.faults = [fault, None, None, fault]  # for the header and, after the config, for values
    ckptscope.convert(big, out)
    assert ckptscope.diff(out, server.root / "a.safetensors").verdict == "identical"
    assert waits[:2] == [7, 7] if fault[0] == 429 else len(waits) >= 2


def test_tries_are_bounded_and_signatures_stay_secret(server, big, waits, run):
    server.faults = [(503, {})] * 50
    outcome = run("inspect", big.replace("//", "//user:SECRET@") + "?X-Amz-Signature=SECRET")
    assert outcome.code == 2
    assert len(server.requests) == 5
    assert "503" in outcome.err
    assert "SECRET" not in outcome.err
    server.faults = []
    assert "SECRET" not in "".join(run("manifest", big + "?sig=SECRET", "--json")[1:])


def test_a_server_that_ignores_range(server, big, run):
    server.ranges = False
    outcome = run("inspect", big)
    assert outcome.code == 2
    assert "byte ranges" in outcome.err
    torch_file(server.root / "small.pt", weights())
    assert_holds(f"{server.url}/small.pt", weights())


def test_a_file_that_changes_midway(server, big, run):
    server.faults = [None, lambda: os.utime(server.root / "a.safetensors", (0, 0))]
    outcome = run("stats", big)
    assert outcome.code == 2
    assert "changed while" in outcome.err


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hf://a/b", HubName("model", "a/b", None, "")),
        ("hf://a/b@v1/onnx/m.onnx", HubName("model", "a/b", "v1", "onnx/m.onnx")),
        ("hf://datasets/a/b@refs/pr/3/x", HubName("dataset", "a/b", "refs/pr/3", "x")),
        ("https://huggingface.co/a/b/", HubName("model", "a/b", None, "")),
        ("https://huggingface.co/a/b/tree/main", HubName("model", "a/b", "main", "")),
        ("https://huggingface.co/gpt2/blob/main/x.bin", HubName("model", "gpt2", "main", "x.bin")),
        (
            "https://hf.co/a/b/resolve/x%2Fy/a%20b.gguf?download=true",
            HubName("model", "a/b", "x/y", "a b.gguf"),
        ),
        ("https://huggingface.co.example.org/a/b", None),
    ],
)
def test_hub_names(url, expected):
    assert parse_hub_name(url) == expected


@pytest.fixture
def hub(tmp_path, server):
    """Runs a command in a new process, since huggingface_hub reads its settings on import."""
    sharded(server.root, weights())
    onnx_file(server.root / "onnx/model.onnx", weights())
    write(server.root / "config.json", '{"model_type": "tiny"}')

    def run(*arguments, **settings):
        settings |= {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN": "hf_SECRET",
        }
        command = [sys.executable, "-m", "ckptscope", *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert "SECRET" not in done.stdout + done.stderr
        return done

    with Server(server.root) as server.cdn:
        yield run


def test_a_repository_is_a_folder_at_one_commit_and_the_token_stays_with_the_hub(hub, server):
    done = hub("diff", "hf://org/name", "hf://org/name/onnx/model.onnx")
    assert done.returncode == 0
    assert "5 equal" in done.stdout
    assert sum(path.startswith("/api/models") for path, _ in server.requests) == 3
    assert {token for path, token in server.requests if "org/name" in path} == {"Bearer hf_SECRET"}
    assert {token for _, token in server.cdn.requests} == {None}


def test_cached_files_are_read_from_disk_and_offline_is_honoured(tmp_path, hub, server):
    assert "HF_HUB_OFFLINE" in hub("tree", "hf://org/name", HF_HUB_OFFLINE="1").stderr
    shutil.copytree(server.root, tmp_path / "cache/models--org--name/snapshots" / COMMIT)
    write(tmp_path / "cache/models--org--name/refs/main", COMMIT)
    assert hub("tree", "hf://org/name", HF_HUB_OFFLINE="1").returncode == 0
    assert server.requests == []
    assert hub("stats", "hf://org/name").returncode == 0
    assert server.cdn.requests == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gated", "accept its terms"),
        ("private", "unauthorized"),
        ("gone", "not found"),
        ("name/config.jsn", "config.json"),
    ],
)
def test_each_refusal_has_its_remedy(hub, name, words):
    done = hub("inspect", f"hf://org/{name}")
    assert done.returncode == 2
    assert words in done.stderr


def test_verify_against_the_hub(tmp_path, hub, server):
    local = shutil.copytree(server.root, tmp_path / "local")

    def verify():
        return hub("verify", local, "--against", "hf://org/name", "--json")

    def statuses_not_ok(done):
        files = json.loads(done.stdout)["files"]
        return sorted(file["status"] for file in files if file["status"] != "ok")

    one = hub("verify", local / "onnx", "--against", "hf://org/name/onnx/model.onnx", "--json")
    assert [file["status"] for file in json.loads(one.stdout)["files"]] == ["ok"]
    shutil.rmtree(local / "onnx")
    done = verify()
    assert done.returncode == 0
    assert statuses_not_ok(done) == ["not-downloaded"]
    (local / "model-00001-of-00002.safetensors").unlink()
    write(local / "config.json", '{"model_type": "tinY"}')
    done = verify()
    assert done.returncode == 1
    assert statuses_not_ok(done) == ["mismatch", "missing", "not-downloaded"]
    shutil.rmtree(local)
    shutil.copytree(server.root, local, ignore=shutil.ignore_patterns("model*"))
    done = verify()
    assert done.returncode == 1
    assert statuses_not_ok(done) == ["missing"] * 3 + ["not-downloaded"]


def test_s3(tmp_path, bucket, specimens, run):
    for path in specimens.values():
        bucket.upload_file(path, path.name)
        assert described(f"s3://models/{path.name}") == described(path)
    for path in sharded(tmp_path, weights()).parent.iterdir():
        bucket.upload_file(path, f"sharded/{path.name}")
    assert_holds("s3://models/sharded/", weights())
    assert "not found" in run("inspect", "s3://models/nope.pt").err

    large = safetensors_file(tmp_path / "large.safetensors", {"w": torch.ones(MB)})
    bucket.upload_file(large, large.name)
    with ckptscope.open(f"s3://models/{large.name}") as checkpoint:
        bucket.upload_file(safetensors_file(large, {"w": torch.zeros(MB)}), large.name)
        with pytest.raises(ckptscope.AccessError, match="changed"):
            checkpoint.read("w")


def test_a_store_whose_package_is_missing(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "pip install gcsfs" in run("inspect", "gs://bucket/model.pt").err


@pytest.mark.hub
def test_gpt2_on_the_hub(tmp_path):
    command = [sys.executable, "-m", "ckptscope", "inspect", "hf://openai-community/gpt2", "--json"]
    done = subprocess.run(
        command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}, capture_output=True, text=True
    )
    if done.returncode == 2 and any(
        words in done.stderr for words in ("tries", "HF_HUB_OFFLINE", "HTTP 403")
    ):
        pytest.skip(f"the hub can't be reached: {done.stderr}")
    assert json.loads(done.stdout)["checkpoints"][0]["totals"]["parameters"] == 124_439_808


def test_a_transposed_tensor_is_fetched_once(tmp_path, server):
    state = {"w": torch.randn(3000, 3000).T}
    path = torch_file(server.root / "a.pt", state)
    ckptscope.convert(f"{server.url}/a.pt", tmp_path / "a.safetensors")
    assert_holds(tmp_path / "a.safetensors", state)
    assert server.sent < 1.05 * path.stat().st_size


def test_a_url_where_a_path_belongs(server, big, run):
    for flag in ("-o", "--preset"):
        outcome = run("convert", big, "--dry-run", flag, f"{server.url}/x.safetensors?sig=SECRET")
        assert outcome.code == 2
        assert "SECRET" not in outcome.err


def test_a_session_sees_a_file_that_was_replaced_between_calls(server):
    session = ckptscope.Session()
    for layers in (1, 2):
        torch_file(server.root / "a.pt", weights(layers))
        assert_holds(f"{server.url}/a.pt", weights(layers), session=session)


@pytest.mark.parametrize("before", [("inspect", "a.pt"), ("tree", "--depth")])
def test_a_usage_error_keeps_a_signature_secret(run, before):
    outcome = run(*before, "https://user:SECRET@example.org/a.pt?sig=SECRET")
    assert outcome.code == 2
    assert "SECRET" not in outcome.err
    assert "https://example.org/a.pt" in outcome.err


def test_a_gated_repository_hides_its_hashes_and_no_file_is_called_corrupt(hub, server):
    done = hub("verify", server.root, "--against", "hf://org/masked")
    assert done.returncode == 2
    assert "hides its hashes" in done.stderr
    assert done.stdout == ""


def test_models_may_stand_before_the_owner(hub):
    assert hub("inspect", "hf://models/org/name").returncode == 0


def test_every_page_of_a_listing_keeps_our_bounds(hub, server):
    server.faults = [None, None, *[(503, {})] * 9]
    assert "in 5 tries" in hub("inspect", "hf://org/name").stderr
    assert len(server.requests) == 7


def test_with_the_network_down_a_cached_repository_opens(hub, server, tmp_path):
    write(tmp_path / "cache/models--org--name/refs/main", COMMIT)
    safetensors_file(
        tmp_path / f"cache/models--org--name/snapshots/{COMMIT}/model.safetensors", weights()
    )
    server.shutdown()
    server.server_close()
    done = hub("inspect", "hf://org/name")
    assert done.returncode == 0
    assert "cached copy" in done.stderr


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("SSL_CERT_FILE", "absent.pem", "SSL_CERT_FILE"),
        ("ALL_PROXY", "socks5://127.0.0.1:1", "socksio"),
        ("ALL_PROXY", "gopher://127.0.0.1:1", "proxy settings"),
    ],
)
def test_settings_that_the_client_cannot_use(big, run, monkeypatch, setting, value, words):
    monkeypatch.setitem(sys.modules, "socksio", None)
    for name in ("no_proxy", "NO_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(setting, value)
    assert words in run(big).err


def test_a_few_values_of_a_transposed_tensor_cost_a_few_bytes(server):
    matrix = torch.randn(3000, 3000).T
    torch_file(server.root / "a.pt", {"w": matrix})
    for part, expected in (
        ("0,:8", matrix[0, :8]),
        (":2,:4", matrix[:2, :4]),
        ("-1,::400", matrix[-1, ::400]),
    ):
        assert (
            ckptscope.show(f"{server.url}/a.pt", "w", slice=part).values.tolist()
            == expected.tolist()
        )
    assert server.sent < 2 * MB


def test_small_tensors_are_fetched_side_by_side(server):
    state = {
        f"{n:02}.{role}": torch.ones(size)
        for n in range(12)
        for role, size in (("gap", 30_000), ("norm", 8))
    }
    safetensors_file(server.root / "a.safetensors", state)
    meeting = threading.Barrier(4, timeout=10)  # only four requests at once can pass it
    server.faults = [None, *[meeting.wait] * 4]
    ckptscope.stats(
        f"{server.url}/a.safetensors", include="*.norm", session=ckptscope.Session(jobs=4)
    )
    assert not meeting.broken


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_does_not_wait_for_a_stalled_server(server, big):
    stalled, released = threading.Event(), threading.Event()
    server.faults = [None, *[lambda: (stalled.set(), released.wait())] * 2]
    with subprocess.Popen(
        [sys.executable, "-m", "ckptscope", "stats", big, "-j2"],
        env=os.environ | {"CKPTSCOPE_TIMEOUT": "600"},
    ) as process:
        stalled.wait()
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(60) == 130
        finally:
            released.set()


@pytest.mark.parametrize(("command", "at_once"), [(ckptscope.stats, 6), (ckptscope.hash, 3)])
def test_a_scan_has_more_requests_under_way_than_jobs(command, at_once, server, monkeypatch):
    state = {f"layers.{n}.w": torch.ones(1024, 1024) for n in range(6)}
    safetensors_file(server.root / "a.safetensors", state)
    together, fetch = threading.Barrier(at_once, timeout=20), http._HttpFile._fetch

    def fetch_together(file, offset, length):
        if length > MB:
            together.wait()
        return fetch(file, offset, length)

    monkeypatch.setattr(http._HttpFile, "_fetch", fetch_together)
    assert command(f"{server.url}/a.safetensors", session=ckptscope.Session(jobs=2)).ok
