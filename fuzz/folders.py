"""Fuzzes what describes a model: `python fuzz/folders.py SUBJECT [SECONDS]`.

An input is a folder as JSON: each file's content, and for a safetensors file its tensors' dtypes
and shapes. Mutations mostly keep it JSON, since that is where these parsers begin. Any input must
give a result or a CkptscopeError.
"""

import copy
import json
import os
import pkgutil
import random
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from math import prod
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptscope"], enable_loader_override=False):
    import ckptscope
    from ckptscope.commands.convert.writers import CODE_BY_DTYPE
    from ckptscope.core.dtypes import DTYPES

    for module in pkgutil.walk_packages(ckptscope.__path__, "ckptscope."):
        if module.name.split(".")[1] in ("model", "checks", "loading", "commands"):
            import_module(module.name)

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
BASE, SESSION = FIXTURES / "tuning/base", {"session": ckptscope.Session(jobs=1)}
MOST_BYTES = 100_000  # of one tensor
ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    3,
    7,
    64,
    10**9,
    10**400,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "(",
    "(a*)*b",
    "\ud800",
    [],
    [0],
    [[]],
    [None],
    {},
    {"": {}},
]
TOKENIZER = {
    "tokenizer.json": {
        "model": {
            "type": "BPE",
            "vocab": {"a": 0, "<s>": 1, "</s>": 2, "b": 3, "ab": 4},
            "merges": [["a", "b"]],
        },
        "added_tokens": [{"id": 5, "content": "p"}],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "truncation": {"max_length": 9},
    },
    "tokenizer_config.json": {
        "eos_token": {"content": "</s>"},
        "pad_token": "p",
        "add_bos_token": True,
        "added_tokens_decoder": {"6": {"content": "q"}},
        "chat_template": [{"name": "default", "template": "{{ messages }}</s>"}],
        "tokenizer_class": "GPT2Tokenizer",
    },
    "special_tokens_map.json": {"bos_token": "<s>"},
    "added_tokens.json": {"r": 5},
}
RECORD = {
    "global_step": 4,
    "epoch": 0.5,
    "log_history": [{"loss": 1.5, "learning_rate": 0.1, "step": 4}, {"eval_loss": 2.0}],
}


def described(folder):
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    for path in folder.glob("*model.safetensors"):
        tensors = ckptscope.read_manifest(path).tensors
        files[path.name] = {tensor.name: [tensor.dtype, list(tensor.shape)] for tensor in tensors}
    return files


def lay_out(files, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, content in files.items():
        if name.endswith("model.safetensors") and "/" not in name:
            (folder / name).write_bytes(safetensors_of(content))
        elif name.endswith(".json") and "/" not in name:
            (folder / name).write_text(json.dumps(content))


def safetensors_of(tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = DTYPES[dtype].bytes_for(prod(int(side) for side in shape))
        if not 0 <= size <= MOST_BYTES:
            raise ValueError(name)
        header[name] = {
            "dtype": CODE_BY_DTYPE[dtype],
            "shape": shape,
            "data_offsets": [end, end := end + size],
        }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"\x01" * end


def model_calls(folder):
    yield lambda: ckptscope.inspect(folder, context=100, memory="1MiB", **SESSION)
    yield lambda: ckptscope.check(folder, quick=True, **SESSION)
    yield lambda: ckptscope.diff(FIXTURES / "llm.gguf", folder, structure=True, **SESSION)
    yield lambda: ckptscope.diff(folder, BASE, structure=True, **SESSION)
    yield lambda: ckptscope.check(folder, like=BASE, quick=True, **SESSION)


def tokenizer_calls(folder):
    sound = folder.with_name("sound")
    if not sound.exists():
        lay_out(described(BASE) | TOKENIZER, sound)
    yield lambda: ckptscope.tokens(folder, "ab p", chat=True)
    yield lambda: ckptscope.check(folder, like=sound, **SESSION)
    yield lambda: ckptscope.check(sound, like=folder, quick=True, **SESSION)
    yield lambda: ckptscope.diff(FIXTURES / "llm.gguf", folder, structure=True, **SESSION)


def adapter_calls(folder):
    yield lambda: ckptscope.inspect(folder, **SESSION)
    yield lambda: ckptscope.check(folder, base=BASE, **SESSION)
    yield lambda: ckptscope.diff(BASE, BASE, adapter=folder, include=["*.0.self_attn.*"], **SESSION)


def quantized_calls(folder):
    yield lambda: ckptscope.inspect(folder, **SESSION)
    yield lambda: ckptscope.check(folder, **SESSION)
    yield lambda: ckptscope.stats(folder, dequantize=True, **SESSION)


def run_calls(folder):
    yield lambda: ckptscope.history([folder, BASE], quick=True, **SESSION)


def configs():
    caches = json.loads((FIXTURES / "caches.json").read_text()).values()
    return [
        described(BASE),
        *(described(BASE) | {"config.json": item["config"]} for item in caches),
    ]


# For each subject: its seeds, and what is done with an input.
SUBJECTS = {
    "config": (configs, model_calls),
    "tokenizer": (lambda: [described(BASE) | TOKENIZER], tokenizer_calls),
    "adapter": (lambda: [described(FIXTURES / "tuning/lora")], adapter_calls),
    "quantization": (
        lambda: [described(path) for path in FIXTURES.glob("quantized/*/")],
        quantized_calls,
    ),
    "trainer": (lambda: [described(BASE) | {"trainer_state.json": RECORD}], run_calls),
}
FOCUS = {"config": "config.json", "tokenizer": "token|generation", "trainer": "trainer"}


def places(value):
    """Each container with each of its keys."""
    for key in (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else ()
    ):
        yield value, key
        yield from places(value[key])


def mutated(data, most, seed, focus, keys):
    rng, files = random.Random(seed), json.loads(data)
    chosen = [
        content for name, content in files.items() if re.search(focus, name) or rng.random() < 0.1
    ]
    spots = [spot for content in chosen for spot in places(content)]
    for owner, key in rng.sample(spots, min(len(spots), rng.randint(1, 3))):
        with suppress(IndexError, KeyError):
            other, other_key = rng.choice(spots)
            value = copy.deepcopy(
                rng.choice(
                    [rng.choice(ODD), rng.choice(list(DTYPES)), other[other_key], rng.choice(ODD)]
                )
            )
            action = rng.random()
            if action < 0.15:
                del owner[key]
            elif action < 0.3 and isinstance(owner, dict):
                owner[rng.choice(keys)] = value
            elif action < 0.4 and isinstance(owner, dict):
                owner[
                    atheris.Mutate(key.encode(errors="replace"), 200).decode(errors="replace")
                ] = owner.pop(key)
            else:
                owner[key] = value
    text = json.dumps(files).encode()
    return text if len(text) <= most else data


def main(subject, seconds="600"):
    os.environ["CKPTSCOPE_SECOND_OPINION"] = "0"  # each would start transformers, for seconds
    seeds, calls = SUBJECTS[subject]
    corpus = ROOT / "fuzz/work" / subject
    corpus.mkdir(parents=True, exist_ok=True)
    for number, files in enumerate(seeds()):
        (corpus / str(number)).write_text(json.dumps(files))
    # The keys that the product looks for.
    sources = (
        path.read_text("utf-8")
        for part in ("model", "checks")
        for path in (ROOT / "src/ckptscope" / part).rglob("*.py")
    )
    keys = sorted({key for text in sources for key in re.findall(r'"([a-z_0-9]{2,40})"', text)})
    folder = Path(tempfile.mkdtemp(), "model")

    def try_input(data):
        try:
            lay_out(json.loads(data), folder)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, OSError):
            return  # no folder can be made of it
        for call in calls(folder):
            with suppress(ckptscope.CkptscopeError):
                result = call()
                json.dumps(result.to_json(), allow_nan=False), str(result)

    def mutate(data, most, seed):
        return mutated(
            data if data[:1] == b"{" else (corpus / "0").read_bytes(),
            most,
            seed,
            FOCUS.get(subject, ""),
            keys,
        )

    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=1000", "-max_len=32768"]
    atheris.Setup(
        [sys.argv[0], *limits, f"-artifact_prefix={corpus}-", str(corpus)],
        try_input,
        custom_mutator=mutate,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
