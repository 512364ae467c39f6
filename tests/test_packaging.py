"""The declared dependencies are those that the code imports, and the pre-commit hooks work."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from builders import FIXTURES
from chat_models import edit_json
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ckptscope

ROOT = FIXTURES.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
BROUGHT_BY = {"google": "onnx", "distributed": "dask"}  # protobuf, and Dask's own extra


def names_of(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported_distributions():
    modules = set()
    for file in Path(ckptscope.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    packages -= {"ckptscope", *sys.stdlib_module_names}
    installed = packages_distributions()
    return names_of(BROUGHT_BY.get(name) or installed.get(name, [name])[0] for name in packages)


def test_each_dependency_is_imported_and_each_import_is_declared():
    required = names_of(PROJECT["dependencies"])
    extras = PROJECT["optional-dependencies"]
    optional = names_of(text for name in extras.keys() - {"dev"} for text in extras[name])
    imported = imported_distributions()
    assert required - imported == set()
    assert imported - required - optional == set()


def test_the_changelog_starts_with_this_version():
    headings = [
        line
        for line in (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines()
        if line[:3] == "## "
    ]
    assert headings[0] in (f"## {ckptscope.__version__}", "## Unreleased")


@pytest.fixture
def pre_commit(tmp_path):
    """Stages a repository's files, and runs a hook there with this environment's ckptscope."""
    repository = tmp_path / "repository"
    shutil.copytree(FIXTURES / "chat/base", repository / "model")
    subprocess.run(["git", "init", "--quiet"], cwd=repository, check=True)
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text("utf-8"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "PRE_COMMIT_HOME": str(tmp_path / "cache")}

    def run(hook_id, changed, args=()):
        (hook,) = [hook for hook in hooks if hook["id"] == hook_id]
        own = hook | {"language": "system", "args": list(args), "verbose": True}
        config = tmp_path / "config.yaml"
        config.write_text(yaml.safe_dump({"repos": [{"repo": "local", "hooks": [own]}]}))
        command = [sys.executable, "-m", "pre_commit", "run", "-c", config, "--files", *changed]
        return subprocess.run(
            command, cwd=repository, env=variables, capture_output=True, encoding="utf-8"
        )

    run.repository = repository
    return run


def test_the_hook_checks_weights_and_no_other_file(pre_commit):
    (pre_commit.repository / "firmware.bin").write_bytes(b"not a model")
    sound = ["model/model.safetensors", "model/tokenizer.json", "firmware.bin"]
    done = pre_commit("ckptscope-check", sound)
    assert done.returncode == 0, done.stdout
    assert "PASS  model/model.safetensors" in done.stdout

    shutil.copy(FIXTURES / "broken/cut.pt", pre_commit.repository)
    done = pre_commit("ckptscope-check", [*sound, "cut.pt"])
    assert done.returncode == 1
    assert "[truncated]" in done.stdout


def test_the_hook_checks_the_shards_of_a_model_once(pre_commit):
    folder = pre_commit.repository / "shards"
    ckptscope.convert(FIXTURES / "chat/base", f"{folder}/", max_shard_size="50KB")
    shards = [f"shards/{file.name}" for file in folder.glob("*.safetensors")]
    done = pre_commit("ckptscope-check", shards)
    assert len(shards) > 1
    assert done.stdout.count("PASS") == 1


def test_the_folder_hook_runs_when_only_a_config_changes(pre_commit):
    args = ["model", "--like", str(FIXTURES / "chat/base")]
    assert pre_commit("ckptscope-check-folder", ["model/config.json"], args).returncode == 0
    edit_json(pre_commit.repository / "model/config.json", rms_norm_eps=0.1)
    done = pre_commit("ckptscope-check-folder", ["model/config.json"], args)
    assert done.returncode == 1
    assert "[differs-from-base]" in done.stdout
