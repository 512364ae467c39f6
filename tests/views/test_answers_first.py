"""What `diff`, `inspect`, `meta` and `history` print first, and what they leave out."""

import json
import shutil

import pytest
import torch
import transformers
from builders import FIXTURES, safetensors_file, torch_file
from pipelines import stable_diffusion

import ckptscope


def stack(scale_of=lambda layer: 1.0, count=1):
    state = {f"h.{n}.fc.weight": torch.full((4, 4), scale_of(n)) for n in range(4)}
    return state | {"bn.num_batches_tracked": torch.tensor(count)}


@pytest.fixture
def diff_text(tmp_path, run):
    def diff_text(changed, original=None):
        a = safetensors_file(tmp_path / "a.safetensors", original or stack())
        return run("diff", a, safetensors_file(tmp_path / "b.safetensors", changed)).out

    return diff_text


def test_a_counter_is_a_footnote_and_still_a_change(diff_text):
    text = diff_text(stack(lambda layer: 1.25, count=50))
    assert "different: 5 changed" in text
    assert text.count("num_batches_tracked") == 1
    assert text.endswith("Counters that differ: bn.num_batches_tracked\n")


def test_a_heat_map_is_shown_only_if_layers_differ(diff_text):
    assert "{layer}" not in diff_text(stack(lambda layer: 1.25 + layer / 100))
    assert "{layer}" in diff_text(stack(lambda layer: 1 + layer / 4))


def test_ignored_tensors_are_one_line(diff_text):
    masks = {f"h.{n}.{part}.causal_mask": torch.ones(2, 2) for n in range(4) for part in "ab"}
    lines = [line for line in diff_text(stack() | masks).splitlines() if "mask" in line]
    assert lines == ["Ignored, since they need no partner: h.{0..3}.{a,b}.causal_mask"]


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (transformers.WhisperConfig(encoder_layers=3, decoder_layers=2), "3 + 2 layers"),
        (transformers.BartConfig(encoder_layers=2, decoder_layers=1), "2 + 1 layers"),
        (transformers.T5Config(num_layers=4, num_decoder_layers=2), "4 + 2 layers"),
        (transformers.BertConfig(num_hidden_layers=2), "  2 layers"),
    ],
)
def test_an_encoder_and_a_decoder_are_counted_apart(config, text, tmp_path, run):
    config.save_pretrained(tmp_path)
    assert text in run("inspect", tmp_path / "config.json").out


def test_a_pipeline_has_its_class_and_counts_each_component_once(tmp_path, run):
    pipeline = stable_diffusion()
    pipeline.save_pretrained(tmp_path)
    pipeline.unet.save_pretrained(tmp_path / "unet", variant="fp16")
    models = (pipeline.unet, pipeline.vae, pipeline.text_encoder)
    parameters = sum(model.num_parameters() for model in models)
    headline = run("inspect", tmp_path).out.splitlines()[0]
    assert headline.startswith(f"StableDiffusionPipeline · {parameters:,} parameters · ")
    found = json.loads(run("inspect", tmp_path, "--json").out)
    assert found["pipeline_parameters"] == parameters
    assert found["checkpoints"][0]["model"]["pipeline_class"] == "StableDiffusionPipeline"
    shutil.rmtree(tmp_path / "vae")
    assert " · at least " in run("inspect", tmp_path).out.splitlines()[0]


def test_lightnings_callbacks_go_by_their_classes(tmp_path, run):
    keys = [f"ModelCheckpoint{{'monitor': '{name}', 'mode': 'min'}}" for name in ("loss", "wer")]
    callbacks = {keys[0]: {"monitor": "loss"}, keys[1]: {"monitor": "wer"}}
    path = torch_file(tmp_path / "a.ckpt", {"state_dict": stack(), "callbacks": callbacks})
    assert "'mode'" not in run("meta", path).out
    assert ckptscope.meta(path, "callbacks.ModelCheckpoint#2.monitor").value == "wer"
    assert ckptscope.meta(path, f"callbacks.{keys[1]}.monitor").value == "wer"


def test_history_starts_with_its_verdict(tmp_path, run):
    for step, scale in ((1, 1.0), (2, 1.01), (3, torch.nan)):
        torch_file(
            tmp_path / f"step-{step}.pt",
            {"state_dict": stack(lambda layer, scale=scale: scale), "global_step": step},
        )
    assert run("history", tmp_path).out.startswith(
        "FAIL  1 of 3 saves, first at step 3: NaN or Inf"
    )
    assert run("history", FIXTURES / "run/step-20.pt").out.startswith("PASS  1 save")


def test_a_learned_scalar_is_no_counter(diff):
    a, b = ({"ssm.log_step": torch.tensor(x), "step": torch.tensor(x)} for x in (-3.0, 5.0))
    assert diff(a, b).changed_counters == ["step"]


def test_a_pipelines_text_encoder_is_not_said_to_lack_a_tokenizer(tmp_path, run):
    stable_diffusion().save_pretrained(tmp_path)
    assert "its tokenizer" not in run("check", tmp_path).out


def experts(layers=(4, 4, 4)):
    return {
        f"h.{layer}.experts.{expert}.w": torch.full((2, 2), 1.0 + layer + expert / 8)
        for layer, count in enumerate(layers)
        for expert in range(count)
    }


def rows_of_experts(text):
    lines = text.splitlines()
    return sorted(line.split()[0] for line in lines if ".experts." in line and line[0] == "h")


@pytest.mark.parametrize("fault", ["changed", "lost"])
def test_a_row_of_a_diff_covers_no_tensor_that_is_equal(diff_text, fault):
    names = ["h.0.experts.1.w", "h.2.experts.3.w"]
    other = {name: value for name, value in experts().items() if name not in names}
    if fault == "changed":
        other |= {name: torch.rand(2, 2) for name in names}
    assert rows_of_experts(diff_text(other, experts())) == names


def test_a_role_with_scattered_losses_is_one_row_that_crowds_out_no_other(diff_text):
    state = experts(layers=[30] * 30) | {"norm.weight": torch.ones(2)}
    lost = {"norm.weight", *(f"h.{number}.experts.{number}.w" for number in range(30))}
    text = diff_text({name: state[name] for name in state.keys() - lost}, state)
    assert [line.split() for line in text.splitlines()[-2:]] == [
        ["some", "of", "h.{0..29}.experts.{0..29}.w", "×30", "2", "×", "2"],
        ["norm.weight", "2"],
    ]


def test_a_role_that_changed_everywhere_is_one_row_however_deep_its_stages(diff_text):
    state = experts(layers=(2, 4, 3))
    tuned = {name: value + torch.rand(2, 2) for name, value in state.items()}
    assert rows_of_experts(diff_text(tuned, state)) == ["h.{0..2}.experts.{0..3}.w"]


def test_a_diff_counts_the_tensors_that_have_nan(diff_text):
    text = diff_text(stack(lambda layer: torch.nan if layer else 1.0))
    assert "B has 48 NaN and 0 Inf, in 3 tensors: h.{1..3}.fc.weight" in text


def test_layers_that_drift_alike_share_a_row(tmp_path, run):
    for step in (1, 2, 3):
        state = stack(lambda layer, step=step: 1 + step * (0.1 if layer == 3 else 0.01))
        torch_file(tmp_path / f"step-{step}.pt", {"state_dict": state, "global_step": step})
    lines = run("history", tmp_path).out.splitlines()
    assert [line.split()[0] for line in lines if line.startswith("h.")] == ["h.{0..2}", "h.3"]


def test_a_fault_comes_before_a_harmless_cast(diff):
    a = {"cast": torch.ones(4), "spoiled": torch.ones(4)}
    b = {"cast": torch.ones(4).half(), "spoiled": torch.full((4,), torch.nan)}
    assert diff(a, b).cause_codes == ["non-finite", "cast"]


def test_a_deep_models_map_blames_only_the_layers_that_went_bad(tmp_path, run):
    for step in (1, 2):
        state = {f"h.{n}.fc.weight": torch.full((4, 4), 1 + step / 100) for n in range(40)}
        if step == 2:
            state["h.5.fc.weight"] *= torch.nan
        torch_file(tmp_path / f"step-{step}.pt", {"state_dict": state, "global_step": step})
    rows = [line.split() for line in run("history", tmp_path).out.splitlines() if line[:2] == "h."]
    assert rows == [["h.{0..4}", "░░"], ["h.5", "!!"], ["h.{6..39}", "░░"]]


def test_a_heat_map_has_no_row_or_legend_that_says_nothing(diff_text):
    norms = {f"h.{n}.norm.weight": torch.ones(4) for n in range(4)}
    spoiled = stack(lambda layer: torch.nan if layer == 2 else 1.0)
    assert diff_text(spoiled | norms, stack() | norms).splitlines()[-2:] == [
        "fc.weight  ·· ·· !! ··",
        "· equal   ! not measurable",
    ]
