"""The shipped tables: that the script makes them, and that they stay small."""

import gzip
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from builders import FIXTURES

from ckptscope.architectures import tables

SCRIPT = FIXTURES.parent / "scripts/make_architectures.py"
SLICES = {
    "transformers": ["llama", "gemma3", "gemma3_text", "qwen3_moe", "t5", "resnet"],
    "diffusers": ["AutoencoderKL", "FluxTransformer2DModel"],
}


@pytest.mark.parametrize("library", SLICES)
def test_a_slice_is_what_the_script_makes(tmp_path, library):
    assert tables.common(library)["version"] == metadata.version(library)
    command = [sys.executable, SCRIPT, library, *SLICES[library], "--output", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    for name in [tables.COMMON, *SLICES[library]]:
        made, shipped = (
            gzip.decompress(Path(folder, library, f"{name}.json.gz").read_bytes())
            for folder in (tmp_path, tables.FOLDER)
        )
        assert made == shipped, f"run `python scripts/make_architectures.py {library}`"


def test_they_come_to_a_few_megabytes():
    files = [file for file in Path(tables.FOLDER).rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 3_000_000


@pytest.mark.parametrize("name", ["../diffusers/AutoencoderKL", "LLAMA", "", "a" * 5000, "a\0"])
def test_a_name_from_a_config_finds_only_its_own_entry(name):
    assert tables.entry("transformers", name) is None
