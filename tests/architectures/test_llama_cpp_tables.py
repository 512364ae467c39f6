"""The tables of llama.cpp's needs are what their script makes of the real program."""

import subprocess
import sys

from builders import FIXTURES

from ckptscope.architectures.llama_cpp.tables import (
    COMMON,
    FOLDER,
    common_table,
    covered_architectures,
    entry_for,
)

ROOT = FIXTURES.parent
SLICE = ("llama",)


def test_a_slice_is_made_again_and_proved(llama_cpp, tmp_path):
    script = ROOT / "scripts/make_llama_cpp_tables.py"
    subprocess.run([sys.executable, script, llama_cpp, *SLICE, "--output", tmp_path], check=True)
    for name in (COMMON, *SLICE):
        assert (tmp_path / f"{name}.toml").read_text() == (FOLDER / f"{name}.toml").read_text()


def test_every_entry_is_of_one_build():
    for architecture in covered_architectures():
        assert "token_embd.weight" in entry_for(architecture).tensors
        heading, _, _ = (FOLDER / f"{architecture}.toml").read_text().partition("\n")
        assert common_table().build in heading


def test_ci_installs_that_build():
    version = common_table().build.removeprefix("b")
    assert f"llama.cpp={version}=" in (ROOT / ".ci/run").read_text()


def test_the_docs_list_every_architecture():
    page = (ROOT / "docs/loading.md").read_text()
    assert [name for name in covered_architectures() if f"`{name}`" not in page] == []
