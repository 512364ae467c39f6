"""Whether a GGUF loads in llama.cpp. Where that program is installed, it confirms each case."""

import shutil
import subprocess
from copy import deepcopy

import gguf
import numpy as np
import pytest
from builders import FIXTURES, gguf_file, write
from invariants import faults, rules

import ckptscope
from ckptscope.architectures.llama_cpp.tables import common_table, covered_architectures

PAIRS = FIXTURES / "pairs"
TYPES = gguf.GGUFValueType
BUILD = f"llama.cpp {common_table().build}"
TOKENS = "tokenizer.ggml.tokens"


class Draft:
    """A file from llama.cpp's converter, to be changed and written again."""

    def __init__(self, name):
        reader = gguf.GGUFReader(PAIRS / name / "BF16.gguf")
        fields = {key: it for key, it in reader.fields.items() if not key.startswith("GGUF.")}
        self.values = {key: field.contents() for key, field in fields.items()}
        self.types = {key: field.types for key, field in fields.items()}
        self.tensors = {it.name: (it.data, it.tensor_type) for it in reader.tensors}

    def set(self, key, value, *types):
        self.values[key] = value
        self.types[key] = types or self.types.get(key) or [TYPES.get_type(value)]
        return self

    def unset(self, key):
        del self.values[key]
        return self

    def put(self, name, *shape, dtype=np.float32):
        self.tensors[name] = (np.ones(shape, dtype), None)
        return self

    def drop(self, text):
        self.tensors = {name: it for name, it in self.tensors.items() if text not in name}
        return self

    def with_bpe(self, pre_tokenizer="llama-bpe"):
        self.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", pre_tokenizer)
        return self.set("tokenizer.ggml.merges", ["a b"], TYPES.ARRAY, TYPES.STRING)

    def with_last_tokens(self, *tokens):
        return self.set(TOKENS, [*self.values[TOKENS][: -len(tokens)], *tokens])

    def deepened(self, layers):
        first = {name: it for name, it in self.tensors.items() if name.startswith("blk.0.")}
        for number in range(layers):
            self.tensors |= {name.replace("0", str(number), 1): it for name, it in first.items()}
        return self.set("llama.block_count", layers)

    def write(self, folder):
        values = dict(self.values)
        writer = gguf.GGUFWriter(folder / "model.gguf", values.pop("general.architecture"))
        for key, value in values.items():
            writer.add_key_value(key, value, *self.types[key])
        for name, (data, stored_type) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return folder / "model.gguf"


def llama():
    return Draft("llama")


def with_vocabulary(name):
    """These samples were converted without a tokenizer."""
    draft = Draft(name).set("tokenizer.ggml.model", "llama")
    rows = len(draft.tensors["token_embd.weight"][0])
    return draft.set(TOKENS, [f"t{number}" for number in range(rows)], TYPES.ARRAY, TYPES.STRING)


SOUND = {
    "llama": llama,
    "mixtral": lambda: Draft("mixtral"),
    "gemma2": lambda: Draft("gemma2"),
    "gpt2": lambda: with_vocabulary("gpt2"),
    "bloom": lambda: with_vocabulary("bloom"),
    "mamba": lambda: with_vocabulary("mamba"),
    "an optional bias": lambda: llama().put("blk.0.attn_q.bias", 256).put("blk.1.attn_q.bias", 256),
    "a norm with a leading 1": lambda: llama().put("output_norm.weight", 1, 256),
    "a key that is not read": lambda: llama().set("llama.ssm.state_size", "any"),
    "a BPE": lambda: llama().with_bpe(),
    "no pre-tokenizer": lambda: llama().with_bpe().unset("tokenizer.ggml.pre"),
    "a pre-tokenizer that is not used": lambda: llama().set("tokenizer.ggml.pre", "unheard-of"),
}

# A change, the one finding that it must give, and words from its message.
BROKEN = {
    "a role lost from every layer": (
        lambda: llama().drop("ffn_up"), "missing-weights", "blk.{0..1}.ffn_up.weight",
    ),
    "a lost last norm": (lambda: llama().drop("output_norm"), "missing-weights", "output_norm"),
    "lost experts": (lambda: Draft("mixtral").drop("down_exps"), "missing-weights", "down_exps"),
    "more layers than it has": (
        lambda: llama().set("llama.block_count", 3), "missing-weights",
        "llama.block_count = 3, but its tensors fit 2",
    ),
    "fewer layers than it has": (
        lambda: llama().set("llama.block_count", 1), "config-mismatch",
        "llama.block_count = 1, but its tensors fit 2",
    ),
    "another feed-forward length": (
        lambda: llama().set("llama.feed_forward_length", 64), "config-mismatch",
        "llama.feed_forward_length = 64, but its tensors fit",
    ),
    "no count of key-value heads": (
        lambda: llama().unset("llama.attention.head_count_kv"), "config-mismatch",
        "llama.attention.head_count_kv is absent, but its tensors fit",
    ),
    "another number of experts": (
        lambda: Draft("mixtral").set("llama.expert_count", 7), "config-mismatch",
        "llama.expert_count = 7, but its tensors fit",
    ),
    "one misshapen tensor": (
        lambda: llama().put("blk.1.ffn_norm.weight", 255), "config-mismatch",
        "blk.1.ffn_norm.weight is 255, not 256 (llama.embedding_length = 256)",
    ),
    "a token too many": (
        lambda: llama().set(TOKENS, [*llama().values[TOKENS], "<new>"])
        .unset("tokenizer.ggml.scores").unset("tokenizer.ggml.token_type"),
        "tokenizer-mismatch", "tokens against",
    ),
    "another architecture's tensor": (
        lambda: llama().put("blk.0.attn_q_norm.weight", 64).put("blk.1.attn_q_norm.weight", 64),
        "unused-weights", "blk.{0..1}.attn_q_norm.weight",
    ),
    "no norm epsilon": (
        lambda: llama().unset("llama.attention.layer_norm_rms_epsilon"), "invalid-config",
        "lacks the key llama.attention.layer_norm_rms_epsilon",
    ),
    "a count of another type": (
        lambda: llama().set("llama.context_length", 64, TYPES.UINT64), "invalid-config",
        "llama.context_length must be stored as uint32, not as uint64",
    ),
    "an array of the wrong length": (
        lambda: llama().set("llama.attention.head_count", [4] * 40, TYPES.ARRAY, TYPES.INT32),
        "invalid-config", "has 40 items, but llama.block_count calls for 2",
    ),
    "a wrong RoPE dimension": (
        lambda: llama().set("llama.rope.dimension_count", 6), "invalid-config",
        "llama.rope.dimension_count = 6",
    ),
    "an unknown RoPE scaling": (
        lambda: llama().set("llama.rope.scaling.type", "dynamic"), "invalid-config", "dynamic",
    ),
    "a hybrid without attention": (
        lambda: with_vocabulary("lfm2"), "invalid-config", "no layer has key-value heads",
    ),
    "no kind of tokenizer": (
        lambda: llama().unset("tokenizer.ggml.model"), "invalid-config",
        "lacks the key tokenizer.ggml.model",
    ),
    "no count of heads": (
        lambda: llama().unset("llama.attention.head_count"), "invalid-config",
        "lacks the key llama.attention.head_count",
    ),
    "a key without a name": (lambda: llama().set("", 1), "invalid-config", "an empty name"),
    "an array of arrays": (
        lambda: llama().set("general.pairs", [[1, 2], [3, 4]]), "invalid-config", "general.pairs",
    ),
    "no merges": (
        lambda: llama().with_bpe().unset("tokenizer.ggml.merges"), "invalid-config", "no merges",
    ),
    "an unknown pre-tokenizer": (
        lambda: llama().with_bpe("unheard-of"), "invalid-config",
        f"{BUILD} knows no pre-tokenizer named 'unheard-of'",
    ),
    "too few scores": (
        lambda: llama().set("tokenizer.ggml.scores", [0.0]), "invalid-config", "scores has 1 item",
    ),
    "a repeated token": (
        lambda: llama().with_last_tokens("<a>", "<a>"), "invalid-config", "repeats 1 token: '<a>'",
    ),
    "Phi-3's name without its tokens": (
        lambda: llama().set("general.name", "Phi-3 tuned"), "invalid-config", "<|endoftext|>",
    ),
}  # fmt: skip

NOT_KNOWN = {
    "a newer architecture": (
        lambda: llama().set("general.architecture", "llama9"), "no architecture 'llama9'",
    ),
    "a path for an architecture": (
        lambda: llama().set("general.architecture", "../llama_cpp/llama"), "no architecture",
    ),
    "an architecture without a table": (lambda: with_vocabulary("mamba2"), "no table"),
    "a newer pre-tokenizer": (lambda: llama().with_bpe("minicpm5"), "needs a later llama.cpp"),
    "newer prediction layers": (
        lambda: llama().set("llama.nextn_predict_layers", 1).put("blk.1.nextn.enorm.weight", 256),
        "nextn_predict_layers, for a later build",
    ),
    "a norm in float16": (
        lambda: llama().put("output_norm.weight", 256, dtype=np.float16), "as float16",
    ),
    "a vast number of layers": (lambda: llama().set("llama.block_count", 2**31), "over 256 layers"),
    "a vocabulary": (lambda: llama().drop("."), "a vocabulary"),
    "an adapter": (lambda: llama().drop("ffn").set("general.type", "adapter"), "an adapter"),
    "a projector": (lambda: llama().set("general.architecture", "clip"), "projector"),
    "an importance matrix": (lambda: llama().set("general.type", "imatrix"), "importance matrix"),
    "Ollama's": (
        lambda: llama().set("llama.vision.block_count", 1).put("v.blk.0.attn_q.weight", 8, 8),
        "Ollama",
    ),
    "other names": (lambda: llama().drop(".").put("model.norm.weight", 8), "llama.cpp's names"),
    "no tokenizer": (lambda: Draft("gpt2"), "describes no tokenizer"),
}  # fmt: skip


def answer(target, **options):
    """Return the JSON of the one checkpoint, and the findings that stop llama.cpp."""
    check = ckptscope.check(target, quick=True, **options)
    (checked,), (document,) = check.checkpoints, check.to_json()["checkpoints"]
    return document, [item for item in checked.manifest.findings if item.stops_loading]


def runs_in(llama_cpp, path):
    two_tokens_once = ["-p", "2", "-n", "0", "-r", "1", "-t", "1"]
    command = [llama_cpp / "bin/llama-bench", "-m", path, *two_tokens_once]
    outcome = subprocess.run(command, capture_output=True, env={"GGML_NO_BACKTRACE": "1"})
    return outcome.returncode == 0


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_model_loads(case, tmp_path):
    document, errors = answer(SOUND[case]().write(tmp_path))
    assert errors == []
    assert document["loads"] is True
    assert document["loader_release"] == BUILD


@pytest.mark.parametrize(
    "name", ["Q2_K.gguf", "IQ4_XS.gguf", "Q8_0.gguf", "split/Q4_K_M-00002-of-00003.gguf"]
)
def test_what_llama_cpp_quantized_or_split_loads(name):
    document, _ = answer(PAIRS / "llama" / name)
    assert document["loads"] is True


@pytest.mark.parametrize("case", BROKEN)
def test_a_fault_is_named_once(case, tmp_path):
    draft, code, words = BROKEN[case]
    document, errors = answer(draft().write(tmp_path))
    assert document["loads"] is False
    assert [error.code for error in errors] == [code]
    assert words in errors[0].message


@pytest.mark.parametrize("case", NOT_KNOWN)
def test_what_the_tables_dont_cover_is_not_known(case, tmp_path):
    draft, words = NOT_KNOWN[case]
    document, errors = answer(draft().write(tmp_path))
    assert [error for error in errors if error.rule == "llama-cpp-model"] == []
    assert document["loads"] is None
    assert words in document["why_not_known"]


@pytest.mark.parametrize("case", SOUND)
def test_llama_cpp_runs_the_sound_models(case, tmp_path, llama_cpp):
    assert runs_in(llama_cpp, SOUND[case]().write(tmp_path))


@pytest.mark.parametrize("case", BROKEN)
def test_llama_cpp_refuses_the_broken_models(case, tmp_path, llama_cpp):
    draft, _, _ = BROKEN[case]
    assert not runs_in(llama_cpp, draft().write(tmp_path))


def test_another_programs_model_is_judged_when_asked(tmp_path):
    draft, _ = NOT_KNOWN["Ollama's"]
    document, errors = answer(draft().write(tmp_path), loader="llama.cpp")
    assert document["loads"] is False
    assert [error.code for error in errors] == ["unused-weights"]


def test_a_model_without_a_tokenizer_is_refused_when_asked(tmp_path):
    document, errors = answer(Draft("gpt2").write(tmp_path), loader="llama.cpp")
    assert document["loads"] is False
    assert [error.code for error in errors] == ["invalid-config"]


def test_another_programs_model_names_no_loader(tmp_path):
    tensors = {"double_blocks.0." + "long_name." * 6 + "weight": np.ones((2, 2), np.float32)}
    document, errors = answer(gguf_file(tmp_path / "flux.gguf", tensors, "flux"))
    assert document["loader"] is None
    assert document["verdict"] == "warn"  # of ggml's limit on names, which a fork may raise
    assert errors == []


def test_another_programs_vocabulary_need_not_fit_the_embedding(tmp_path):
    draft, _ = NOT_KNOWN["Ollama's"]
    path = draft().set(TOKENS, [*llama().values[TOKENS], "<image>"]).write(tmp_path)
    assert faults(path) == set()


def test_a_question_on_a_folder_leaves_its_projector_out(tmp_path):
    llama().write(tmp_path)
    tensors = {"v.blk.0.attn_q.weight": np.ones((2, 2), np.float32)}
    projector = gguf_file(tmp_path / "mmproj-F16.gguf", tensors, "clip")
    assert ckptscope.check(tmp_path, loader="llama.cpp").ok
    assert not ckptscope.check(projector, loader="llama.cpp").ok


def test_an_architecture_without_a_table_is_unverified_when_asked(tmp_path):
    document, _ = answer(with_vocabulary("mamba2").write(tmp_path), loader="llama.cpp")
    assert document["verdict"] == "unverified"


def test_a_lost_split_is_the_only_fault(tmp_path):
    for source in sorted((PAIRS / "llama/split").glob("*.gguf"))[:2]:
        shutil.copy(source, tmp_path)
    document, errors = answer(tmp_path)
    assert document["loads"] is False
    assert [error.code for error in errors] == ["missing-shard"]


@pytest.mark.parametrize("kept_bytes", [100, 5_000, 1_000_000])
def test_a_cut_is_the_only_fault(kept_bytes, tmp_path):
    data = (PAIRS / "llama/BF16.gguf").read_bytes()
    document, errors = answer(write(tmp_path / "model.gguf", data[:kept_bytes]))
    assert document["loads"] is False
    assert [error.code for error in errors] == ["truncated"]


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (0, [TYPES.UINT32]),
        (2**32 - 1, [TYPES.UINT32]),
        (-1, [TYPES.INT32]),
        (float("nan"), [TYPES.FLOAT32]),
        ("text", [TYPES.STRING]),
        ([1] * 40, [TYPES.ARRAY, TYPES.INT32]),
        (["a", "b"], [TYPES.ARRAY, TYPES.STRING]),
    ],
)
def test_any_value_of_any_key_gets_an_answer(value, types, tmp_path):
    sound = Draft("gemma2")
    for key in sound.values.keys() - {"general.architecture"}:
        path = deepcopy(sound).set(key, value, *types).write(tmp_path)
        assert ckptscope.check(path, quick=True).failures == []


def test_a_gguf_against_its_own_metadata(tmp_path):
    path = llama().set("llama.block_count", 3).write(tmp_path)
    (checked,) = ckptscope.check(path).checkpoints
    assert ("llama-cpp-model", "missing-weights") in rules(checked.manifest, "error")


def test_a_tensor_that_one_layer_lost_is_reported_once(tmp_path):
    path = llama().deepened(5).drop("blk.2.ffn_up").write(tmp_path)
    assert faults(path) == {("llama-cpp-model", "missing-weights")}


def test_an_optional_tensor_that_one_layer_lost_is_a_fault_though_it_loads(tmp_path):
    draft = llama().put("blk.0.attn_q.bias", 256).deepened(5).drop("blk.2.attn_q.bias")
    path = draft.write(tmp_path)
    document, _ = answer(path)
    assert document["loads"] is True
    assert faults(path) == {("layers-alike", "missing-weights")}


def test_splits_in_the_wrong_order(tmp_path):
    first, second, third = sorted((PAIRS / "llama/split").glob("*.gguf"))
    for source, name in ((first, first.name), (second, third.name), (third, second.name)):
        shutil.copy(source, tmp_path / name)
    document, _ = answer(tmp_path)
    assert document["loads"] is False


def test_a_withdrawn_type_is_refused(tmp_path):
    path = llama().drop(".").put("blk.0.ffn_up.weight", 1, 32).write(tmp_path)
    data = bytearray(path.read_bytes())
    type_id = data.index(b"blk.0.ffn_up.weight") + len("blk.0.ffn_up.weight") + 4 + 2 * 8
    data[type_id] = 31
    path.write_bytes(data)
    _, errors = answer(path)
    assert "no longer reads Q4_0_4_4" in errors[0].message


def test_a_big_endian_file_is_not_said_to_load(tmp_path):
    tensors = {"token_embd.weight": np.ones((4, 8), np.float32)}
    path = gguf_file(tmp_path / "model.gguf", tensors, "grok", big_endian=True)
    document, _ = answer(path, loader="llama.cpp")
    assert "big-endian" in document["why_not_known"]


def test_a_remote_file_is_judged_by_its_header(server):
    server.root.mkdir(exist_ok=True)
    llama().write(server.root)
    document, _ = answer(f"{server.url}/model.gguf")
    assert document["loads"] is True


def test_the_common_architectures_are_covered():
    common = {
        "llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3", "gemma4",
        "phi2", "phi3", "gpt2", "gpt-oss", "starcoder2", "granite", "deepseek2", "command-r",
        "bert", "nomic-bert", "t5",
    }  # fmt: skip
    assert common <= set(covered_architectures())
