"""Fuzzes one of our parsers with atheris: `python fuzz/run.py PARSER [SECONDS]`.

Any input must give a result or a CkptscopeError. Crashing inputs are left in fuzz/work/.
"""

import io
import json
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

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
    "text": [],
}
TEXT_SEEDS = [
    f"{'ab' * 32}  a.bin\nSHA256 (b c) = {'CD' * 32}\n\\{'0' * 64} *d\\ne\n",
    json.dumps({"record_version": 1, "files": [{"path": "a", "bytes": 1, "sha256": "ab" * 32}]}),
    "old,new\na.{i}.* -> b.{i}.*\n'c' = 'd'\n",
]
MAKE_SPECIMENS = """
import sys, pathlib, builders, torch
for name, path in builders.specimens(pathlib.Path(sys.argv[1])).items():
    path.rename(path.with_name(name))
alike = builders.members_of(builders.torch_bytes({f"w{n}": torch.ones(2) for n in range(60)}))
path.with_name("twins").write_bytes(builders.zip_bytes({"a/data.pkl": alike["archive/data.pkl"]}))
"""

with atheris.instrument_imports(include=["ckptscope"], enable_loader_override=False):
    import ckptscope
    from ckptscope.commands import check as soundness
    from ckptscope.commands import inspect as inspection
    from ckptscope.commands import stats as figures
    from ckptscope.sources.local import LocalPath
    from ckptscope.userfiles.checksum_lists import read_reference
    from ckptscope.userfiles.name_maps import read_renames
    from ckptscope.views.text.inspect import print_inspection
    from ckptscope.views.text.screen import Screen

    # The product imports readers on demand, which would leave them without coverage.
    for module in pkgutil.walk_packages(ckptscope.__path__, "ckptscope."):
        if module.name.split(".")[1] in ("formats", "sources", "loading"):
            import_module(module.name)


def read_checkpoint(path):
    session = ckptscope.Session(jobs=1)
    overview = inspection.inspect(path, session=session)
    json.dumps(overview.to_json(), allow_nan=False)
    print_inspection(Screen(io.StringIO()), overview, show_voice=True)
    if 0 < overview.checkpoints[0].manifest.totals.elements < 100_000:
        json.dumps(figures.stats(path, session=session).to_json(), allow_nan=False)
        soundness.check(path, session=session)


def read_text_files(path):
    with suppress(ckptscope.CkptscopeError):
        read_reference(LocalPath(str(path)))
    read_renames(path, ckptscope.Session()).apply("a.0.weight")


def seed(parser, corpus):
    corpus.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that torch stays out of this one.
        subprocess.run(
            [sys.executable, "-c", MAKE_SPECIMENS, folder], cwd=ROOT / "tests", check=True
        )
        for name in SEEDS[parser]:
            shutil.copy(Path(folder, name), corpus)
    for number, text in enumerate(TEXT_SEEDS if parser == "text" else ()):
        (corpus / str(number)).write_text(text)


def main(parser, seconds="600"):
    work = ROOT / "fuzz/work"
    if not (work / parser).exists():
        seed(parser, work / parser)
    read = read_text_files if parser == "text" else read_checkpoint
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")

        def try_input(data):
            path.write_bytes(data)
            with suppress(ckptscope.CkptscopeError):
                read(path)

        limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=700", "-max_len=16384"]
        output = [f"-artifact_prefix={work / parser}-", str(work / parser)]
        atheris.Setup([sys.argv[0], *limits, *output], try_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
