"""Uses each dependency that the manual's examples don't reach. `try_install.py` runs this."""

import asyncio
import io
import os
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import ckptscope

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "fixtures"
MODEL = FIXTURES / "chat/base"
sys.path.insert(0, str(ROOT / "tests"))

from servers import Server  # noqa: E402


def try_http():
    with Server(MODEL) as server:
        assert ckptscope.diff(MODEL, f"{server.url}/model.safetensors").verdict == "identical"


def try_hub():
    with Server(MODEL) as hub, Server(MODEL) as hub.cdn:
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(Path("huggingface").resolve()))
        assert ckptscope.check("hf://org/name", loader="transformers").ok
        assert ckptscope.verify(MODEL, against="hf://org/name").ok


def try_object_store():
    import fsspec

    fsspec.filesystem("memory").put(str(MODEL), "/model", recursive=True)
    assert ckptscope.diff(MODEL, "memory://model").verdict == "identical"


def try_browser():
    from ckptscope.commands.browse import Explorer
    from ckptscope.views.browser.app import Browser
    from ckptscope.views.browser.values import ValueGrid

    async def open_a_tensor(browser):
        async with browser.run_test() as pilot, asyncio.timeout(60):
            await pilot.press("/", *"embed", "enter")
            while not browser.screen.query(ValueGrid):
                await pilot.press("enter")
                await pilot.pause(0.2)

    with ckptscope.open(MODEL) as checkpoint:
        asyncio.run(open_a_tensor(Browser(Explorer(checkpoint, MODEL, None, {}))))


def try_yaml():
    config = b"sample_rate: 22050\n"
    member = tarfile.TarInfo("model_config.yaml")
    member.size = len(config)
    with tarfile.open("voice.nemo", "w") as archive:
        archive.addfile(member, io.BytesIO(config))
        archive.add(FIXTURES / "voice.ckpt", "model_weights.ckpt")
    assert "22050" in str(ckptscope.meta("voice.nemo"))


def try_checksums_and_graphs():
    for name in ("ports/tensorflow/v1", "model.onnx"):
        assert ckptscope.check(FIXTURES / name).ok, name


def try_orbax():
    ports = FIXTURES / "ports"
    assert ckptscope.diff(ports / "torch/transformer.safetensors", ports / "orbax/transformer").ok


def try_cluster():
    from distributed import Client

    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        session = ckptscope.Session(cluster=client)
        assert ckptscope.stats(MODEL, session=session).to_json() == ckptscope.stats(MODEL).to_json()


def main():
    assert not find_spec("torch"), "this environment has torch"
    assert not Path(ckptscope.__file__).is_relative_to(ROOT), "this is the checkout's ckptscope"
    trials = [try_http, try_hub, try_object_store, try_browser, try_yaml, try_checksums_and_graphs]
    if find_spec("tensorstore"):
        trials.append(try_orbax)
    if find_spec("distributed"):
        trials.append(try_cluster)
    for trial in trials:
        trial()
    print(f"{len(trials)} trials of the dependencies passed")


if __name__ == "__main__":
    main()
