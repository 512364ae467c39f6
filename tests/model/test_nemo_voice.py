import pytest
import torch
from builders import gguf_file, nemo_bytes, onnx_file, safetensors_file, torch_file, weights, write

import ckptscope

ENCODER = {
    "context_encoder.0.weight": torch.ones(3, 4).half(),
    "context_encoder.0.bias": torch.ones(3).half(),
}
EARLY = {
    "baked_context_embedding": torch.ones(5, 4),
    "baked_context_embedding_len": torch.tensor(5),
}
TABLE = {
    "baked_context_embedding.weight": torch.ones(3, 20),
    "_baked_embedding_T": torch.tensor(5),
    "_baked_embedding_D": torch.tensor(4),
    "baked_context_embedding_len": torch.tensor([5, 2, 4]),
}


def voice(path):
    return ckptscope.inspect(path).to_json()["checkpoints"][0]["diagnostics"]["voice"]


@pytest.mark.parametrize("save", [torch_file, safetensors_file, onnx_file, gguf_file])
@pytest.mark.parametrize(
    ("keys", "verdict", "speakers", "lengths"),
    [
        ({}, "neither", 0, None),
        (ENCODER, "standard", 0, None),
        (EARLY, "baked", 1, [5]),
        (TABLE, "baked", 3, [5, 2, 4]),
        (ENCODER | TABLE, "both", 3, [5, 2, 4]),
    ],
)
def test_verdicts_in_every_format(tmp_path, run, save, keys, verdict, speakers, lengths):
    path = save(tmp_path / "model", weights() | keys)
    found = voice(path)
    assert found["verdict"] == verdict
    assert found["speakers"] == speakers
    assert found["problems"] == []
    assert (found["baked"] and found["baked"]["lengths"]) == lengths
    assert ("Voice:" in run(path).out) == (verdict in ("baked", "both"))
    assert f"Voice: {verdict}" in run("inspect", "--checkpoint", path).out


def test_the_encoder_has_its_true_size(tmp_path):
    found = voice(torch_file(tmp_path / "a.ckpt", {"state_dict": ENCODER}))
    assert found["encoder"] == {
        "tensors": 2,
        "parameters": 15,
        "bytes": 30,
        "first_keys": list(ENCODER),
    }
    assert found["wrapped_in"] == "state_dict"


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        ({"_baked_embedding_T": torch.tensor(6)}, "baked", "T·D is 6 × 4"),
        ({"baked_context_embedding_len": torch.tensor([5, 2])}, "baked", "2 stored lengths for 3"),
        ({"baked_context_embedding_len": torch.tensor([5, 0, 9])}, "baked", "outside 1..5"),
        ({"_baked_embedding_D": None}, "baked", "_baked_embedding_D is missing"),
        ({"baked_context_embedding.weight": None}, "neither", "holds None"),
        ({"baked_context_embedding.weight": torch.ones(0)}, "neither", "empty tensor"),
    ],
)
def test_inconsistencies(tmp_path, change, verdict, words):
    found = voice(torch_file(tmp_path / "a.ckpt", {"state_dict": TABLE | change}))
    assert found["verdict"] == verdict
    assert any(words in problem for problem in found["problems"])


def test_a_magpie_config_shows_the_section(tmp_path, run):
    path = write(
        tmp_path / "a.nemo", nemo_bytes(weights(), config="model_type: decoder_context_tts\n")
    )
    assert "normal for model_type" in run(path).out
    write(tmp_path / "model_config.yaml", "target: nemo.tts.MagpieTTSModel")
    assert "Voice: neither" in run(torch_file(tmp_path / "model_weights.ckpt", weights())).out
    path = write(tmp_path / "b.nemo", nemo_bytes(TABLE, speakers={"Bo": 1, "Al": 0, "Cy": 2}))
    assert "3 (Al, Bo, Cy)" in run(path).out


def test_a_context_encoder_alone_is_no_speech_model(tmp_path, run):
    assert "Voice" not in run(torch_file(tmp_path / "flow.pt", ENCODER)).out
    assert (
        "Voice: standard"
        in run(
            torch_file(
                tmp_path / "tts.pt", ENCODER | {"audio_embeddings.0.weight": torch.ones(2, 2)}
            )
        ).out
    )


def test_easy_magpie_is_no_faulty_export(tmp_path):
    config = "target: nemo.collections.tts.models.EasyMagpieTTSModel\n"
    found = voice(
        write(
            tmp_path / "a.nemo",
            nemo_bytes({"speaker_encoder.weight": torch.ones(2)}, config=config),
        )
    )
    assert found["verdict"] == "standard"
