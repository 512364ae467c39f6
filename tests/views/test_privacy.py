"""What is made to be sent on has no secrets, and a page has no local folders either."""

import html
import json
import shutil

import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file, torch_file, weights
from models import edit_json

import ckptscope
from ckptscope.views.html.privacy import FolderCensor
from ckptscope.views.secrets import MASK, masked

SECRET = "Zq7plainWordsXy"
# Built from parts, so that no scanner takes them for real ones.
BY_LOOK = [
    "hf_" + "Zq7" * 11 + "a",
    "sk-" + "proj-" + "Zq7" * 12,
    "ghp_" + "Zq7" * 12,
    "AKIA" + "ZQ7" * 5 + "A",
    "wandb_v1_" + "Zq7" * 12,
    "eyJ" + ".".join(["Zq7" * 5] * 3),
    "-----BEGIN " + "PRIVATE KEY-----\nZq7Zq7\n-----END PRIVATE KEY-----",
]
KEYS = [
    "hf_token", "hub_token", "token", "use_auth_token", "wandb_api_key", "WANDB_API_KEY", "apiKey",
    "aws_secret_access_key", "aws_access_key_id", "db_password", "client_secret", "neptune_token",
]  # fmt: skip


def sendable(result):
    return (
        html.unescape(result._repr_html_()) + result.to_markdown().replace("\\", "") + repr(result)
    )


def page_of(target, folder, **options):
    ckptscope.report(target, folder / "page.html", force=True, **options)
    return html.unescape((folder / "page.html").read_text("utf-8"))


def lightning_file(path, **hyper_parameters):
    return torch_file(path, {"state_dict": weights(), "hyper_parameters": hyper_parameters})


@pytest.mark.parametrize("key", KEYS)
def test_a_secret_is_known_by_its_key(tmp_path, key):
    source = lightning_file(tmp_path / "a.ckpt", **{key: SECRET})
    assert SECRET not in page_of(source, tmp_path, quick=True)
    assert SECRET not in sendable(ckptscope.meta(source))
    assert SECRET not in sendable(ckptscope.meta(source, f"hyper_parameters.{key}"))
    assert SECRET not in sendable(ckptscope.meta(source, "hyper_parameters"))


@pytest.mark.parametrize("secret", BY_LOOK, ids=lambda secret: secret[:4])
def test_a_secret_is_known_by_its_look(tmp_path, secret):
    source = lightning_file(tmp_path / "a.ckpt", notes=f"logged in with {secret} today")
    assert "zq7" not in page_of(source, tmp_path, quick=True).lower()
    assert "zq7" not in sendable(ckptscope.meta(source)).lower()


@pytest.mark.parametrize(
    "value",
    [
        {"wandb": {"key": SECRET}},
        {"credentials": {"user": SECRET}},
        json.dumps({"lr": 1, "hub_token": SECRET}),
        json.dumps({"args": json.dumps({"hub_token": SECRET})}),
        f"Namespace(lr=1, hf_token='{SECRET}')",
        f"python train.py --hf-token {SECRET} --lr 1",
        f"HF_TOKEN={SECRET} python train.py",
        f"logger:\n  api_key: {SECRET}\n",
        ["train.py", "--wandb_api_key", SECRET],
        f"https://user:{SECRET}@example.org/repo",
        f"https://example.org/data?signature={SECRET}",
    ],
    ids=str,
)
def test_a_secret_inside_another_value(value):
    assert SECRET not in str(masked("run", value))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token", "<|im_end|>"),
        ("pad_token", "endoftext"),
        ("boi_token", "<start_of_image>"),
        ("tokenizer.ggml.add_bos_token", True),
        ("eos_token_id", 2),
        ("num_key_value_heads", 8),
        ("image_key", "jpg"),
        ("hub_token", None),
        ("revision", "0123456789abcdef0123456789abcdef01234567"),
        ("chat_template", "{% set eos_token = '</s>' %}{{ message['role'] }}: {{ token }}"),
    ],
)
def test_an_ordinary_setting_is_shown(key, value):
    assert masked(key, value) == value


def test_the_arguments_of_a_trainer(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path / "out", hub_token=SECRET)
    source = torch_file(tmp_path / "training_args.bin", arguments)
    page = page_of(source, tmp_path)
    assert f"<td>hub_token</td><td>{MASK}</td>" in page
    assert SECRET not in page


def test_a_setting_that_differs(run, tmp_path):
    a, b = (shutil.copytree(FIXTURES / "tuning/base", tmp_path / name) for name in "ab")
    edit_json(a / "config.json", hf_token=SECRET, note=BY_LOOK[0])
    edit_json(b / "config.json", hf_token=SECRET + "2", note="none")
    assert "Zq7" not in page_of(b, tmp_path, against=a)
    assert "Zq7" not in sendable(ckptscope.diff(a, b))
    assert "Zq7" not in run("diff", a, b, "--markdown").out


def test_the_terminal_and_json_show_what_is_stored(run, tmp_path):
    source = lightning_file(tmp_path / "a.ckpt", hf_token=SECRET)
    assert run("meta", source, "hyper_parameters.hf_token").out == SECRET
    assert run("meta", source, "--json").json["metadata"]["hyper_parameters"]["hf_token"] == SECRET


@pytest.mark.parametrize("start", ["", "./", "../here/"])
def test_a_relative_target_keeps_only_its_last_folder(tmp_path, monkeypatch, start):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name in ("model", "base"):
        shutil.copytree(FIXTURES / "tuning/base", f"clients/acme/{name}")
    page = page_of(f"{start}clients/acme/model", tmp_path, against=f"{start}clients/acme/base")
    assert "acme" not in page
    assert "clients" not in page
    assert "<h1>model/model.safetensors</h1>" in page


def test_a_path_in_a_key_or_a_tensors_name(tmp_path):
    best = {f"/gpfs/acme/run7/epoch={n}.ckpt": torch.tensor(torch.inf) for n in range(5)}
    callback = {"best_k_models": best, "sizes": {"/lustre/acme/data/train.txt": 3}}
    source = torch_file(tmp_path / "a.ckpt", {"state_dict": weights(), "callbacks": callback})
    assert "acme" not in page_of(source, tmp_path, all=True)


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("data", "~/acme/data/train.txt", "…/train.txt"),
        ("command", "train.py --data ~/acme/data/train.txt", "train.py --data …/train.txt"),
        ("command", "train.py --data=~acme/data/train.txt -v", "train.py --data=…/train.txt -v"),
        ("home", "/home/acme", "…/"),
        ("data", "/gpfs/acme corp/train.txt", "…/train.txt"),
        ("data", r"C:\Users\acme\My Data\train.txt", "…/train.txt"),
        ("data", r"\\acme\share\train.txt", "…/train.txt"),
        ("data", "../acme/train.txt", "…/train.txt"),
        ("data", "runs/acme/train.txt", "…/train.txt"),
        ("output_dir", "acme/run7", "…/run7"),
        ("files", ["/mnt/acme/a.txt"], ["…/a.txt"]),
        ("_name_or_path", "openai-community/gpt2", "openai-community/gpt2"),
        ("monitor", "val/loss", "val/loss"),
        ("url", "https://example.org/a/b/c.txt", "https://example.org/a/b/c.txt"),
        ("template", "</s> a/b and/or </tool>", "</s> a/b and/or </tool>"),
    ],
)
def test_a_path_in_metadata(key, value, shown):
    assert FolderCensor([], has_graph=False).value(key, value) == shown


def test_a_graphs_names_are_no_paths():
    name = "/encoder/layer.0/Constant_output_0"
    assert FolderCensor([], has_graph=True).text(name) == name


def test_metadata_of_safetensors(tmp_path):
    metadata = {"ss_dataset_dirs": json.dumps({"/mnt/acme/images": 4}), "ss_wandb_api_key": SECRET}
    page = page_of(safetensors_file(tmp_path / "a.safetensors", weights(), metadata), tmp_path)
    assert "acme" not in page
    assert SECRET not in page
