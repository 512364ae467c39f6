"""What is made to be sent on has no secrets, and none of the folders in its metadata."""

import html
import json
import shutil
from pathlib import PureWindowsPath

import pytest
import torch
import transformers
import yaml
from builders import FIXTURES, safetensors_file, torch_file, weights
from models import edit_json

import ckptscope
from ckptscope.views.privacy.folders import FolderCensor
from ckptscope.views.privacy.metadata import censor_value
from ckptscope.views.privacy.secrets import MASK

SECRET = "Zq7plainWordsXy"
# Built from parts, so that no scanner takes them for real ones.
BY_LOOK = [
    "hf_" + "Zq7" * 11 + "a",
    "sk-" + "proj-" + "Zq7" * 12,
    "ghp_" + "Zq7" * 12,
    "AKIA" + "ZQ7" * 5 + "A",
    "wandb_v1_" + "Zq7" * 12,
    "123456789" + ":AA" + "Zq7" * 11,
    "https://api.telegram.org/bot" + "123456789" + ":AA" + "Zq7" * 11 + "/sendMessage",
    "https://acme.webhook.office.com/webhookb2/" + "Zq7" * 12,
    "eyJ" + ".".join(["Zq7" * 5] * 3),
    "-----BEGIN " + "PRIVATE KEY-----\nZq7Zq7\n-----END PRIVATE KEY-----",
]
KEYS = [
    "hf_token", "hub_token", "token", "use_auth_token", "wandb_api_key", "WANDB_API_KEY", "apiKey",
    "aws_secret_access_key", "aws_access_key_id", "db_password", "client_secret", "neptune_token",
    "wandbkey", "hftoken", "HFTOKEN", "secretkey", "accesstoken", "db_pass", "dbpass", "smtp_pw",
    "wandbapikey", "awssecretaccesskey", "dbpassword", "githubtoken", "awsaccesskeyid",
    "github_pat", "pat", "GH_PAT", "devops_pat", "githubpat", "hub_tokens", "accessTokens",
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
        f"password=b'{SECRET}'",
        f"password=SecretStr('{SECRET}')",
        f"neptune_token=SecretStr('{SECRET}')",
        f"password='{SECRET}",
        f"--password a(b),{SECRET}",
        f"password: two words {SECRET}",
        f"password: |\n  first\n  {SECRET}\nlr: 1",
        f"os.environ['HF_TOKEN'] = '{SECRET}'",
        f"train.py --hf_token \\\n  {SECRET}",
        f"train.py -hf_token {SECRET}",
        f"Authorization: Token {SECRET}",
        f"curl -u me:{SECRET} https://example.org",
        f"wandb login {SECRET}",
        f"wandb login --relogin --host https://example.org {SECRET} && python train.py",
        f"wandb.login(key='{SECRET}')",
        f"wandb.login('{SECRET}')",
        f"first line\n{BY_LOOK[0]}",
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "wrap", [lambda value: value, repr, json.dumps], ids=["as is", "repr", "json"]
)
def test_a_secret_inside_another_value(value, wrap):
    assert "Zq7" not in str(censor_value("run", wrap(value)))


STRUCTURES = [
    ["train.py", "--hf_token", SECRET, "--lr", "1"],
    ["--hf_token", SECRET],
    ["wandb", "login", SECRET],
    ["wandb", "login", "--relogin", SECRET],
    {"api_key": {"desc": None, "value": SECRET}},
    {"hf_token": {"desc": None, "value": SECRET}},
    {"token": {"value": SECRET}},
    {"wandb": {"entity": "acme", "key": SECRET}},
    {"_content": {"hf_token": {"_val": SECRET}}},
    {"api_keys": ["first", SECRET]},
    {"hub_tokens": [SECRET]},
    {"hub_tokens": [SECRET, SECRET]},
    {"hub_tokens": {"read": SECRET}},
    {"tokens": [SECRET + "0123456789"]},
    {"github": {"pat": SECRET}},
    {"password": 'a"b}' + SECRET},
    [["lr", "1"], ["hf_token", SECRET]],
    [{"name": "LR", "value": "1"}, {"name": "HF_TOKEN", "value": SECRET}],
    [{"key": "db_pass", "value": SECRET}],
]
NOTATIONS = {
    "stored": lambda value: value,
    "repr": repr,
    "json": json.dumps,
    "indented json": lambda value: json.dumps(value, indent=2),
    "json in json": lambda value: json.dumps({"config": json.dumps(value)}),
    "yaml": yaml.safe_dump,
    "flow yaml": lambda value: yaml.safe_dump(value, default_flow_style=True),
    "yaml in json": lambda value: json.dumps({"config": yaml.safe_dump(value)}),
}


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("value", STRUCTURES, ids=str)
def test_a_secret_in_any_notation(value, notation):
    assert SECRET not in str(censor_value("run", NOTATIONS[notation](value)))


@pytest.mark.parametrize("notation", NOTATIONS)
def test_what_follows_a_secret_is_shown(notation):
    value = {"api_key": {"value": SECRET}, "optimizer": {"value": "adamw"}}
    assert "adamw" in str(censor_value("run", NOTATIONS[notation](value)))


def test_no_structure_reaches_a_page_or_a_notebook(tmp_path):
    source = lightning_file(tmp_path / "a.ckpt", **{f"n{n}": s for n, s in enumerate(STRUCTURES)})
    assert SECRET not in page_of(source, tmp_path, quick=True)
    assert SECRET not in sendable(ckptscope.meta(source))


@pytest.mark.parametrize("key", ["password", "db_pass"])
def test_a_password_of_digits(key):
    assert censor_value(key, 1234) == MASK


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token", "<|im_end|>"),
        ("pad_token", "endoftext"),
        ("boi_token", "<start_of_image>"),
        ("tokenizer.ggml.add_bos_token", True),
        ("eos_token_id", 2),
        ("special_tokens", ["<s>", "endoftext", "reservedspecialtoken250"]),
        ("additional_special_tokens", "['<image>', 'endoftext']"),
        ("tokenizer.ggml.tokens", ["the", "internationalization"]),
        ("max_tokens", "4096"),
        ("config", "max_new_tokens: 512\nopenai_tokens_used: 120000\ntotal_tokens: 15T"),
        ("pat", 10),
        ("pat", r"\p{L}+|\p{N}{1,3}| ?[^\s]+"),
        ("file_pat", "train_images"),
        ("compat", "legacy"),
        ("num_key_value_heads", 8),
        ("image_key", "jpg"),
        ("hub_token", None),
        ("hub_token", "<HUB_TOKEN>"),
        ("padtoken", "endoftext"),
        ("tokenizer", "sentencepiece"),
        ("state_key", "state_dict"),
        ("passes", "constant_folding"),
        ("forward_pass", "chunked"),
        ("bypass", "residual"),
        ("pass", 2),
        ("monkey", "patched"),
        ("secretary", "problem"),
        ("target_modules", ["query", "key", "value"]),
        ("pairs", [["pad_token", "endoftext"], ["state_key", "state_dict"]]),
        ("argv", "['--tokenizer', 'sentencepiece', '--max_token', '100000', '--passes', 'every']"),
        ("config", '{"pad_token": {"value": "endoftext"}, "hf_token": {"value": null}}'),
        ("config", "Namespace(token=None,lr=0.0001,password=None)"),
        ("config", "password:\nlr: 0.0001"),
        ("revision", "0123456789abcdef0123456789abcdef01234567"),
        ("chat_template", "{% set eos_token = '</s>' %}{{ message['role'] }}: {{ token }}"),
    ],
)
def test_an_ordinary_setting_is_shown(key, value):
    assert censor_value(key, value) == value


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


@pytest.mark.parametrize(
    ("target", "title"),
    [
        ("acme/voice", "voice/onnx/model.onnx"),
        ("acme/voice/onnx/model.onnx", "onnx/model.onnx"),
        (".", "onnx/model.onnx"),
    ],
)
def test_a_folder_keeps_its_name_only_if_it_is_the_target(tmp_path, target, title):
    (tmp_path / "acme/voice/onnx").mkdir(parents=True)
    shutil.copy(FIXTURES / "model.onnx", tmp_path / "acme/voice/onnx")
    page = page_of(tmp_path / target, tmp_path)
    assert f"<h1>{title}</h1>" in page
    assert "acme" not in page


def test_a_home_that_is_the_target_keeps_no_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    shutil.copytree(FIXTURES / "tuning/base", tmp_path / "alice/model")
    assert "alice" not in page_of(tmp_path / "alice", tmp_path)


def test_a_run_keeps_its_name_beside_its_saves(tmp_path):
    run = shutil.copytree(FIXTURES / "tuning/base", tmp_path / "acme/run")
    shutil.copytree(FIXTURES / "tuning/base", run / "checkpoint-2")
    page = page_of(run, tmp_path)
    assert "<h1>run/model.safetensors</h1>" in page
    assert "acme" not in page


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
        ("home", "/Users/acme, john", "…/"),
        ("data", "/gpfs/acme corp/train.txt", "…/train.txt"),
        ("data", r"C:\Users\acme\My Data\train.txt", "…/train.txt"),
        ("data", r"\\acme\share\train.txt", "…/train.txt"),
        ("data", "../acme/train.txt", "…/train.txt"),
        ("data", "runs/acme/train.txt", "…/train.txt"),
        ("output_dir", "acme/run7", "…/run7"),
        ("resume", "out/acme/checkpoint-500", "…/checkpoint-500"),
        ("model", "out/acme/checkpoint-500", "…/checkpoint-500"),
        ("data", "acme/images/", "…/images"),
        ("data", "host:runs/acme/7", "host:…/7"),
        ("data", "PosixPath('runs/acme/7')", "PosixPath('…/7')"),
        ("monitor", "val/accuracy/top1", "val/accuracy/top1"),
        ("scores", {"val/accuracy/top1": 1}, {"val/accuracy/top1": 1}),
        ("date", "2024/05/17", "2024/05/17"),
        ("source", "github.com/owner/repo", "github.com/owner/repo"),
        ("files", ["/mnt/acme/a.txt"], ["…/a.txt"]),
        ("data", "file:/home/acme/x", "file:…/x"),
        ("data", "file:///gpfs/acme/x", "…/x"),
        ("storage", "sqlite:////home/acme/study.db", "sqlite:…/study.db"),
        ("storage", "sqlite:///runs/acme/study.db", "sqlite:…/study.db"),
        ("data", "host:/gpfs/acme/x", "host:…/x"),
        ("data", "ssh://host/gpfs/acme/x", "…/x"),
        ("PATH", "/gpfs/acme/bin:/opt/acme/lib", "…/lib"),
        ("notes", r"first\n/gpfs/acme/x\nlast", r"first\n…/x\nlast"),
        ("notes", "see runs/acme/log.txt and/or ask", "see …/log.txt and/or ask"),
        ("notes", "cc -I/home/acme/include", "cc -I…/include"),
        ("notes", "run >/gpfs/acme/log", "run >…/log"),
        ("notes", "in $SCRATCH/acme/x", "in …/x"),
        ("run", "python acme/train.py acme/set", "python …/train.py …/set"),
        ("run", "--data acme/set --out=runs/acme/7", "--data …/set --out=…/7"),
        ("run", "python a.py data=acme/set", "python a.py data=…/set"),
        ("run", "--model owner/name --split 1/2", "--model owner/name --split 1/2"),
        ("run", "python a.py --monitor val/loss", "python a.py --monitor val/loss"),
        ("run", "/acme/a.py lr=1 data=acme/set", "…/a.py lr=1 data=…/set"),
        ("run", "python a.py out=/acme/7 data=acme/set", "python a.py out=…/7 data=…/set"),
        ("overrides", ["data=acme/set.txt"], ["data=…/set.txt"]),
        ("notes", "see /acme/log.txt and/or /acme/b, /acme/c", "see …/log.txt and/or …/b, …/c"),
        ("notes", "trained on acme/set.txt", "trained on …/set.txt"),
        ("notes", "in acme/a.txt,val/loss=1", "in …/a.txt,val/loss=1"),
        ("best", "val/loss=0.5, val/top1=0.9", "val/loss=0.5, val/top1=0.9"),
        ("datasets", "owner/first,owner/second", "owner/first,owner/second"),
        ("source", "ggml-org/llama.cpp", "ggml-org/llama.cpp"),
        ("url", "https://example.org/home/a/b", "https://example.org/home/a/b"),
        ("_name_or_path", "openai-community/gpt2", "openai-community/gpt2"),
        ("monitor", "val/loss", "val/loss"),
        ("url", "https://example.org/a/b/c.txt", "https://example.org/a/b/c.txt"),
        ("template", "</s> a/b and/or </tool>", "</s> a/b and/or </tool>"),
    ],
)
def test_a_path_in_metadata(key, value, shown):
    assert censor_value(key, value) == shown


@pytest.mark.parametrize("notation", [*NOTATIONS, "escaped json"])
@pytest.mark.parametrize(
    "value",
    [
        {"data": "/gpfs/acme/kept"},
        {"notes": "first\n/gpfs/acme/kept"},
        {"output_dir": {"value": "acme/kept"}},
        {"data_dirs": ["acme/first", "acme/kept"]},
        ["train.py", "acme/first", "--data", "acme/kept"],
    ],
    ids=str,
)
def test_a_path_in_any_notation(value, notation):
    escaped = {"escaped json": lambda value: json.dumps(value).replace("/", "\\/")}
    shown = str(censor_value("run", (NOTATIONS | escaped)[notation](value)))
    assert "acme" not in shown
    assert "kept" in shown


@pytest.mark.parametrize("notation", ["repr", "json", "json in json", "yaml"])
@pytest.mark.parametrize("path", ["/gpfs/the acme corp/kept", r"C:\Users\me\acme\kept"])
def test_a_path_with_spaces_or_backslashes(path, notation):
    shown = censor_value("run", NOTATIONS[notation]({"data": path}))
    assert shown == NOTATIONS[notation]({"data": "GAP/kept"}).replace("GAP", "…")


ODD_PATHS = [
    "runs/acme/checkpoints/epoch=3-step=400.ckpt",
    "lightning_logs/acme/version_0/epoch=0-val_loss=0.12.ckpt",
    "multirun/lr=0.1,bs=4/acme/last.ckpt",
    "outputs/2024-01-01T10:11:12/acme/last.ckpt",
    "runs/acme corp/acme/a=1,b=2.ckpt",
    "/content/drive/My Drive/acme client/ck/epoch=0-step=4.ckpt",
    "/data/lr=0.1,bs=4/acme/kept",
    "/home/acme user/run (1)/acme/kept",
    "/mnt/acme - acme, Inc./acme & acme/kept",
    "/Volumes/acme's disk/acme/kept",
    "~/My Projects/acme/x, y.txt",
    r"C:\Users\acme user\My Drive\acme\epoch=0.ckpt",
]


@pytest.mark.parametrize("path", [*ODD_PATHS, "acme corp/acme/last.ckpt", "runs/acme/lr=0.1,bs=4"])
@pytest.mark.parametrize("key", ["init_from", "best_model_path"])
def test_a_path_with_punctuation_or_spaces(key, path):
    assert censor_value(key, path) == "…/" + PureWindowsPath(path).name


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("path", ODD_PATHS)
@pytest.mark.parametrize(
    "place",
    [
        lambda path: {"init_from": path},
        lambda path: {"best_k_models": {path: 1}},
        lambda path: {"notes": f"from {path} on"},
        lambda path: ["a.py", f"resume={path}"],
    ],
    ids=["value", "key", "prose", "argument"],
)
def test_such_a_path_anywhere(place, path, notation):
    assert "acme" not in str(censor_value("run", NOTATIONS[notation](place(path))))


def test_the_paths_that_lightning_records(tmp_path):
    best = "/content/drive/My Drive/acme client/ck/epoch=0-step=4.ckpt"
    callback = {"best_model_path": best, "best_k_models": {best: torch.tensor(torch.inf)}}
    source = torch_file(tmp_path / "a.ckpt", {"state_dict": weights(), "callbacks": callback})
    page = page_of(source, tmp_path, all=True)
    assert "acme" not in page
    assert "…/epoch=0-step=4.ckpt" in page


def test_a_notebook_and_markdown_lose_the_folders_in_metadata(tmp_path):
    sizes = {"/lustre/acme/data/train.txt": 3}
    source = lightning_file(tmp_path / "a.ckpt", output_dir="acme/run7", sizes=sizes)
    assert "acme" not in sendable(ckptscope.meta(source))
    assert "acme" not in sendable(ckptscope.meta(source, "hyper_parameters"))


@pytest.mark.parametrize("base", ["/gpfs/acme/base", "runs/acme/base"])
def test_an_adapters_base_loses_its_folders(run, tmp_path, base):
    lora = shutil.copytree(FIXTURES / "tuning/lora", tmp_path / "lora")
    edit_json(lora / "adapter_config.json", base_model_name_or_path=base)
    assert "…/base" in run("inspect", lora, "--markdown").out
    assert "acme" not in sendable(ckptscope.inspect(lora))
    assert "acme" not in sendable(ckptscope.check(lora))
    assert "acme" not in page_of(lora, tmp_path, quick=True)


def test_a_path_in_a_setting_that_differs(run, tmp_path):
    a, b = (shutil.copytree(FIXTURES / "tuning/base", tmp_path / name) for name in "ab")
    edit_json(a / "config.json", vision_tower="/acme/a")
    edit_json(b / "config.json", vision_tower="/acme/b")
    assert "…/b" in run("diff", a, b, "--markdown").out


def test_markdown_loses_the_folders_in_a_tensors_name(run, tmp_path):
    best = {"/gpfs/acme/epoch=1.ckpt": torch.ones(1)}
    source = torch_file(tmp_path / "a.ckpt", {"state_dict": weights(), "best_k_models": best})
    assert "…/epoch=1.ckpt" in run("inspect", source, "--all", "--markdown").out


@pytest.mark.parametrize("command", ["inspect", "check", "history"])
def test_markdown_keeps_the_path_that_was_typed(run, command):
    source = FIXTURES / "run/step-20.pt"
    assert str(source) in run(command, source, "--markdown").out.replace("\\", "")


def test_a_graphs_names_are_no_paths():
    name = "/encoder/layer.0/Constant_output_0"
    assert FolderCensor(has_graph=True).censor(name) == name


def test_metadata_of_safetensors(tmp_path):
    metadata = {"ss_dataset_dirs": json.dumps({"/mnt/acme/images": 4}), "ss_wandb_api_key": SECRET}
    page = page_of(safetensors_file(tmp_path / "a.safetensors", weights(), metadata), tmp_path)
    assert "acme" not in page
    assert SECRET not in page
