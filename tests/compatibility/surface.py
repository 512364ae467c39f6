"""The flags and Python names that programs may rely on. Run in a laid-out folder, prints them."""

import inspect
import json
import re
import subprocess
import sys

import ckptscope

COMMANDS = [
    "inspect",
    "manifest",
    "tree",
    "meta",
    "show",
    "stats",
    "check",
    "diff",
    "convert",
    "hash",
    "verify",
    "verify-run",
]


def flags():
    def of(*command):
        line = [sys.executable, "-m", "ckptscope", *command, "--help"]
        text = subprocess.run(line, capture_output=True, text=True, check=True).stdout
        rows = re.findall(r"^  (-[\w-]+)(?:, (-[\w-]+))?", text, re.M)
        return sorted(flag for row in rows for flag in row if flag)

    return {"": of()} | {command: of(command) for command in COMMANDS}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    named = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
    return {
        "positional": [item.name for item in named if item.kind is not item.KEYWORD_ONLY],
        "defaults": {
            item.name: "function" if callable(item.default) else repr(item.default)
            for item in named
        },
    }


def attributes(value):
    return [name for name in dir(value) if name[0] != "_" and name not in dir(tuple)]


def examples():
    """One of each object that the functions give."""
    selection = {"state_key": "state_dict", "all": False, "include": ["*"], "exclude": []}
    options = selection | {"trust_config": False, "session": ckptscope.Session()}
    manifest = ckptscope.read_manifest("finetuned.ckpt", **options)
    results = {
        name: getattr(ckptscope, name)("finetuned.ckpt", **options)
        for name in ("inspect", "manifest", "tree", "meta", "stats", "check")
    }
    results |= {
        "show": ckptscope.show("finetuned.ckpt", "head.bias", **options),
        "diff": ckptscope.diff("finetuned.ckpt", "finetuned.ckpt", **options),
        "convert": ckptscope.convert("finetuned.ckpt", dry_run=True, **options),
        "hash": ckptscope.hash("llm"),
        "verify": ckptscope.verify("llm"),
    }
    return results | {
        **{
            f"{name} row": results[name].checkpoints[0] for name in ("inspect", "manifest", "check")
        },
        **{f"{name} row": results[name].files[0] for name in ("hash", "verify")},
        "diff row": results["diff"].pairs[0],
        "convert row": results["convert"].tensors[0],
        "Manifest": manifest,
        "totals": manifest.totals,
        "Tensor": manifest.tensors[0],
        "DType": manifest.tensors[0].dtype,
        "Finding": ckptscope.read_manifest("broken/cut.pt").findings[0],
        "Session": options["session"],
    }


def python_names():
    exported = {name: getattr(ckptscope, name) for name in ckptscope.__all__}
    checkpoint = ckptscope.Checkpoint
    functions = {name: item for name, item in exported.items() if inspect.isfunction(item)}
    functions |= {"Session": ckptscope.Session}
    functions |= {name: getattr(checkpoint, name) for name in ("read", "read_torch", "close")}
    objects = examples()
    return {
        "exported": list(exported),
        "signatures": {name: signature(function) for name, function in functions.items()},
        "attributes": {name: attributes(value) for name, value in objects.items()},
        "fields": {name: objects[name]._fields for name in ("Manifest", "Tensor", "Finding")},
        "bases": {
            name: [base.__name__ for base in item.__mro__]
            for name, item in exported.items()
            if name.endswith("Error")
        },
    }


if __name__ == "__main__":
    print(json.dumps({"flags": flags(), **python_names()}, indent=1))
