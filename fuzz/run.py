"""Fuzzes one of our parsers with atheris: `python fuzz/run.py PARSER [SECONDS]`.

Any input must give a result or a CkptscopeError. Crashing inputs are left in fuzz/work/.
"""

import io
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import atheris

ROOT = Path(__file__).parents[1]

# The specimens that each parser starts from.
SEEDS = {
    "safetensors": ["safetensors"],
    "gguf": ["gguf"],
    "onnx": ["onnx"],
    "pickle": ["legacy", "pickle"],
    "zip": ["zip", "module", "deflated", "script", "twins"],
    "tar": ["tar", "nemo", "nemo-gzip"],
    "exports": ["pt2", "distributed"],
    "npz": ["npy", "npz"],
    "frameworks": [],
    "text": [],
    "steps": [],
}
# For these parsers, a folder of fixtures/ports, and the file in it that each input replaces.
PORTS = {
    "flax": ("flax", "odd.msgpack"),
    "tflite": ("tflite", "int8.tflite"),
    "tensorflow": ("tensorflow/v1", "model.ckpt.index"),
    "keras": ("keras", "int4.keras"),
    "keras-shards": ("keras/sharded", "model.weights.json"),
    "orbax": ("orbax/files-zarr3", "_METADATA"),
    "zarr": ("orbax/files-zarr2", "big/.zarray"),
}
TEXT_SEEDS = [
    f"{'ab' * 32}  a.bin\nSHA256 (b c) = {'CD' * 32}\n\\{'0' * 64} *d\\ne\n",
    json.dumps({"record_version": 1, "files": [{"path": "a", "bytes": 1, "sha256": "ab" * 32}]}),
    "old,new\na.{i}.* -> b.{i}.*\n'c' = 'd'\n",
]
STEP_SEEDS = [
    "backbone.layers.{i}.mlp.0.* -> l.{i}.{a,b}.* | split 0 16,48 | unsqueeze 0 @1\n",
    "*.{0,1}.norm.bias -> *.n | concat 0 | reshape 2,-1 | transpose | permute 1,0\n",
    "head.weight -> {x,y} | copy | unsqueeze 1 | squeeze 1\n",
]
ANY_CRC = SimpleNamespace(value=lambda data: ANY)
MAKE_SPECIMENS = """
import sys, pathlib, builders, torch
for name, path in builders.specimens(pathlib.Path(sys.argv[1])).items():
    path.rename(path.with_name(name))
alike = builders.members_of(builders.torch_bytes({f"w{n}": torch.ones(2) for n in range(60)}))
path.with_name("twins").write_bytes(builders.zip_bytes({"a/data.pkl": alike["archive/data.pkl"]}))
"""

with atheris.instrument_imports(include=["ckptscope"], enable_loader_override=False):
    import ckptscope
    from ckptscope.formats.orbax import ocdbt
    from ckptscope.sources.local import LocalPath
    from ckptscope.userfiles.checksum_lists import read_reference
    from ckptscope.userfiles.name_maps import read_renames
    from ckptscope.views.text.inspect import print_inspection
    from ckptscope.views.text.screen import Screen

    # The product imports readers on demand, which would leave them without coverage.
    for module in pkgutil.walk_packages(ckptscope.__path__, "ckptscope."):
        if module.name.split(".")[1] in ("formats", "sources", "loading", "userfiles"):
            import_module(module.name)


def read_checkpoint(path):
    session = ckptscope.Session(jobs=1)
    overview = ckptscope.inspect(path, session=session)
    json.dumps(overview.to_json(), allow_nan=False)
    print_inspection(Screen(io.StringIO()), overview, show_voice=True)
    if 0 < overview.checkpoints[0].manifest.totals.elements < 100_000:
        json.dumps(ckptscope.stats(path, session=session).to_json(), allow_nan=False)
        ckptscope.check(path, session=session)
        str(ckptscope.history(path, session=session))


def read_text_files(path):
    with suppress(ckptscope.CkptscopeError):
        read_reference(LocalPath(str(path)))
    read_renames(path, ckptscope.Session()).apply("a.0.weight")


def apply_steps(path):
    model, session = ROOT / "fixtures/model.safetensors", ckptscope.Session(jobs=1)
    ckptscope.convert(model, path.with_name("out.npz"), name_map=path, force=True, session=session)
    ckptscope.diff(model, path.with_name("out.npz"), name_map=path, session=session)


def read_database(path):
    source = LocalPath(str(path)).open()
    with suppress(ckptscope.CkptscopeError):
        ocdbt.newest_root(source)
    ocdbt.read_node(source, b"")


def seed_database(corpus):
    """A manifest and some nodes, without the compression that would hide them from the fuzzer."""
    import tensorstore

    config = {"compression": None, "max_inline_value_bytes": 8, "max_decoded_node_bytes": 200}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": "memory://", "config": config})
    store = store.result()
    for number in range(20):
        store[f"layers.{number}/0"] = bytes(number)
    data = b"".join(store.base[key] for key in store.base.list().result())
    for number, start in enumerate(re.finditer(rb"\x0c\xdb", data)):
        size = int.from_bytes(data[start.start() + 4 :][:8], "little")
        (corpus / str(number)).write_bytes(data[start.start() :][:size])


def seed(parser, corpus):
    corpus.mkdir(parents=True)
    if parser == "ocdbt":
        seed_database(corpus)
        return
    if parser in PORTS:
        shutil.copy(ROOT.joinpath("fixtures/ports", *PORTS[parser]), corpus / "seed")
        return
    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that torch stays out of this one.
        subprocess.run(
            [sys.executable, "-c", MAKE_SPECIMENS, folder], cwd=ROOT / "tests", check=True
        )
        for name in SEEDS[parser]:
            shutil.copy(Path(folder, name), corpus)
    if parser == "frameworks":
        shutil.copytree(ROOT / "fixtures/frameworks", corpus, dirs_exist_ok=True)
    for number, text in enumerate({"text": TEXT_SEEDS, "steps": STEP_SEEDS}.get(parser, ())):
        (corpus / str(number)).write_text(text)


def main(parser, seconds="600"):
    work = ROOT / "fuzz/work"
    if not (work / parser).exists():
        seed(parser, work / parser)
    readers = {"text": read_text_files, "steps": apply_steps, "ocdbt": read_database}
    read = readers.get(parser, read_checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        path = target = Path(folder, "input")
        if parser in PORTS:
            fixture, name = PORTS[parser]
            shutil.copytree(ROOT / "fixtures/ports" / fixture, path)
            path /= name
            target = target if parser == "zarr" else path
        for module in ("tensorflow.table", "orbax.ocdbt"):  # else no change gets past a CRC
            import_module(f"ckptscope.formats.{module}").google_crc32c = ANY_CRC

        def try_input(data):
            path.write_bytes(data)
            with suppress(ckptscope.CkptscopeError):
                read(target)

        limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=700", "-max_len=20000"]
        output = [f"-artifact_prefix={work / parser}-", str(work / parser)]
        atheris.Setup([sys.argv[0], *limits, *output], try_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
