from builders import FIXTURES, gguf_file

import ckptscope


def test_meta(tmp_path, run):
    path = FIXTURES / "finetuned.ckpt"
    assert "hyper_parameters.lr" in run("meta", path).out
    assert run("meta", path, "hyper_parameters.lr").out == "0.001\n"
    assert run("meta", path, "optimizer_states.0.param_groups.0.betas", "--json").json["value"] == [
        0.9,
        0.999,
    ]
    assert "hyper_parameters.lr" in run("meta", path, "lr").err
    template = "{% if x %}\n\t" + "long " * 500 + "\n"
    path = gguf_file(
        tmp_path / "a.gguf", {}, fields={"tokenizer.chat_template": template, "nan": float("nan")}
    )
    assert run("meta", path, "tokenizer.chat_template").out == template
    assert run("meta", path, "--json").json["metadata"]["nan"] == "NaN"


def test_hyper_parameters_come_first():
    first_key, _ = ckptscope.meta(FIXTURES / "finetuned.ckpt").entries[0]
    assert first_key.startswith("hyper_parameters.")


def test_a_long_array_below_the_key_comes_whole():
    tokens = ckptscope.meta(FIXTURES / "llm.gguf", "tokenizer.ggml.tokens").value
    assert len(tokens) > 32
    assert ckptscope.meta(FIXTURES / "llm.gguf", "tokenizer.ggml").value["tokens"] == tokens
