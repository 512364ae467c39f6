"""`check --like`, which holds a release against its base; and the same differences in `diff`."""

import json
import shutil

import peft
import pipelines
import pytest
import tokenizers
import torch
import transformers
from builders import FIXTURES, safetensors_file, write
from chat_models import (
    LIKE_LLAMA_2,
    TEMPLATE,
    TOKENS,
    add_bos,
    byte_level_bpe,
    chat_folder,
    chat_model,
    chat_tokenizer,
    converted,
    copy_of,
    edit_tokenizer,
    remove_key,
    sentencepiece_keys,
    sentencepiece_model,
    set_template,
)
from invariants import faults, message
from models import LLAMA, edit_json, edit_tensors, saved, trained

import ckptscope
from ckptscope.checks.registry import like_rules
from ckptscope.compare.settings.difference import Topic

CODE = "differs-from-base"


@pytest.fixture
def base(tmp_path):
    folder = chat_folder(tmp_path / "base", chat_model(rope_theta=5e5))
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, min_p=0.1)
    return folder


@pytest.fixture
def release(base):
    return copy_of(base)


def gate(release, base, **options):
    """Return the worst verdict in a release."""
    check = ckptscope.check(release, like=base, quick=True, **options)
    assert not check.failures
    return check.worst_first[0]


def differences(release, base, **options):
    """Return the setting, or else the rule, of each difference that fails the gate."""
    found = gate(release, base, **options).faults
    return {item.setting or item.rule for item in found if item.code == CODE}


def editing(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


def removing(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def with_step(**steps):
    return lambda folder: edit_json(folder / "tokenizer.json", **steps)


def swap_markers(folder):
    path = folder / "tokenizer.json"
    text = path.read_text("utf-8").replace("<|turn|>", "<|x|>").replace("<|stop|>", "<|turn|>")
    path.write_text(text.replace("<|x|>", "<|stop|>"), "utf-8")


def lose_a_rare_merge(folder):
    edit_tokenizer(folder, lambda document: document["model"]["merges"].remove(["z", "y"]))


def keep_truncation(folder):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.enable_truncation(16)
    core.enable_padding(length=16)
    core.save(str(folder / "tokenizer.json"))


def move_template_to_json(folder):
    (folder / "chat_template.jinja").unlink()
    write(folder / "chat_template.json", json.dumps({"chat_template": TEMPLATE}))


def templating(old, new):
    return lambda folder: set_template(folder, TEMPLATE.replace(old, new))


MISTAKES = {
    "rope base lost": (
        lambda folder: remove_key(folder / "config.json", "rope_parameters"),
        {"rope_theta"},
    ),
    "another activation": (editing("config.json", hidden_act="gelu"), {"hidden_act"}),
    "a setting gained": (editing("config.json", sliding_window=8), {"sliding_window"}),
    "sampling changed": (
        editing("generation_config.json", temperature=2.0),
        {"generation_config.temperature"},
    ),
    "sampling lost": (
        lambda folder: remove_key(folder / "generation_config.json", "min_p"),
        {"generation_config.min_p"},
    ),
    "stop token lost": (
        lambda folder: remove_key(folder / "generation_config.json", "eos_token_id"),
        {"generation_config.eos_token_id"},
    ),
    "generation config lost": (removing("generation_config.json"), {"generation_config.json"}),
    "template lost": (removing("chat_template.jinja"), {"chat_template"}),
    "a space in the template": (templating("}}<|turn_end|>", "}} <|turn_end|>"), {"chat_template"}),
    "a template that trims": (templating("m.content", "m.content | trim"), {"chat_template"}),
    "no system turn": (
        templating("in messages", "in messages if m.role != 'system'"),
        {"chat_template"},
    ),
    "no generation prompt": (templating("add_generation_prompt", "false"), {"chat_template"}),
    "tokenizer lost": (
        removing("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
        {"tokenizer", "tokenizer_config.json"},
    ),
    "tokens swapped": (swap_markers, {"tokens", "tokenizer.pad_token_id"}),
    "a rare merge lost": (lose_a_rare_merge, {"tokenization"}),
    "a normalizer": (with_step(normalizer={"type": "NFKC"}), {"tokenization"}),
    "no added tokens": (with_step(added_tokens=[]), {"tokenization"}),
    "an added bos": (
        lambda folder: add_bos(folder, "<|stop|>"),
        {"add_bos_token", "tokenizer.bos_token_id"},
    ),
    "a bos by the config": (
        editing("tokenizer_config.json", add_bos_token=True),
        {"add_bos_token"},
    ),
    "another end token": (
        editing("tokenizer_config.json", eos_token="<|stop|>"),
        {"tokenizer.eos_token_id"},
    ),
    "another class": (
        editing("tokenizer_config.json", tokenizer_class="T5Tokenizer"),
        {"tokenizer_class", "padding_side"},
    ),
    "special tokens split": (
        editing("tokenizer_config.json", split_special_tokens=True),
        {"split_special_tokens"},
    ),
    "padding on the left": (
        editing("tokenizer_config.json", padding_side="left"),
        {"padding_side"},
    ),
    "a short limit": (editing("tokenizer_config.json", model_max_length=16), {"model_max_length"}),
    "a token for images": (
        editing("tokenizer_config.json", image_token="<|stop|>"),
        {"image_token"},
    ),
    "no decoder": (with_step(decoder=None), {"decoding"}),
    "dropout": (
        lambda folder: edit_tokenizer(folder, lambda own: own["model"].update(dropout=0.1)),
        {"bpe_dropout"},
    ),
    "a marker is not special": (
        lambda folder: edit_tokenizer(
            folder, lambda own: own["added_tokens"][1].update(special=False)
        ),
        {"special_tokens"},
    ),
    "only the last turns": (templating("in messages", "in messages[-6:]"), {"chat_template"}),
    "texts are cut": (templating("m.content", "m.content[:512]"), {"chat_template"}),
    "a template only for processors": (move_template_to_json, {"chat_template"}),
    "no dictionary": (editing("config.json", return_dict=False), {"return_dict"}),
    "code is gained": (editing("config.json", auto_map={"AutoProcessor": "a--b.C"}), {"auto_map"}),
    "truncation": (keep_truncation, {"truncation", "padding"}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_the_gate_and_diff_until_it_is_allowed(base, release, mistake):
    plant, names = MISTAKES[mistake]
    plant(release)
    assert differences(release, base) == names
    assert not differences(release, base, allow=sorted(names))
    comparison = ckptscope.diff(base, release, structure=True, expect_same_settings=True)
    assert {row.name for row in comparison.settings} == names
    assert not comparison.ok


def test_a_copy_passes_with_what_was_compared(base, release):
    result = gate(release, base)
    assert result.verdict == "pass"
    assert result.checked[-1].endswith("settings, token ids, chat template, tensors")


def test_an_id_that_three_files_state_is_told_once(base, release):
    for name in ("config.json", "generation_config.json"):
        edit_json(release / name, eos_token_id=0)
    edit_json(release / "tokenizer_config.json", eos_token="<|stop|>")
    assert differences(release, base) == {"eos_token_id"}
    assert "is 2 in the base, and 0 here, in 3 files" in message(gate(release, base).manifest, CODE)


@pytest.mark.parametrize(
    "branch",
    [
        "{% if tools %}{{ tools | tojson }}{% endif %}",
        "{% if messages[0].content[0].type == 'image' %}<i>{% endif %}",
    ],
)
def test_a_template_that_has_lost_its_tools_or_images(base, release, branch):
    set_template(base, branch + TEMPLATE)
    assert differences(release, base) == {"chat_template"}
    assert gate(set_template(release, "{# ours #}" + branch + TEMPLATE), base).verdict == "pass"


def test_generation_by_the_config_alone(base, release):
    for folder in (base, release):
        (folder / "generation_config.json").unlink()
    edit_json(base / "config.json", eos_token_id=[2, 0])
    edit_json(release / "config.json", repetition_penalty=5.0, num_beams=1, min_length=0)
    assert differences(release, base) == {"eos_token_id", "repetition_penalty"}


def test_an_adapter_with_only_a_template(base, tmp_path):
    adapter = saved(trained(chat_model()), tmp_path / "lora")
    assert not differences(set_template(adapter, TEMPLATE), base)
    assert differences(set_template(adapter, TEMPLATE + "!"), base) == {"chat_template"}


def test_each_topic_is_a_rule():
    assert set(Topic) <= {rule.id for rule in like_rules()}


class TestExamples:
    def example(self, release, base):
        [row] = ckptscope.diff(base, release, structure=True).settings
        return row

    def test_the_shortest_text_is_shown_with_its_real_ids(self, base, release):
        lose_a_rare_merge(release)
        row = self.example(release, base)
        assert row.example.given == "'zy'"
        assert [row.a, row.b] == [
            transformers.AutoTokenizer.from_pretrained(own)("zy").input_ids
            for own in (base, release)
        ]

    def test_a_prompt_is_shown_where_it_parts(self, base, release):
        templating("assistant\n", "bot\n")(release)
        assert "<|turn|>assistant\\n' in the base, and " in message(
            gate(release, base).manifest, CODE
        )


class TestWhatIsExpected:
    def listed(self, release, base):
        result = gate(release, base)
        assert result.verdict == "pass"
        return message(result.manifest, "expected-change")

    def test_two_templates_that_render_alike(self, base, release):
        set_template(release, "{# ours #}\n" + TEMPLATE.replace("m.role", "m['role']"))
        assert self.listed(release, base) == ""
        assert ckptscope.diff(base, release, expect_same_settings=True).ok

    def test_a_template_in_another_file(self, base, release):
        (release / "chat_template.jinja").unlink()
        edit_json(release / "tokenizer_config.json", chat_template=TEMPLATE)
        assert self.listed(release, base) == ""

    @pytest.mark.parametrize("tied", [False, True])
    @pytest.mark.filterwarnings("ignore:.*(tie|resized)")
    def test_each_step_of_a_lora_that_adds_tokens(self, tmp_path, tied):
        base = chat_folder(tmp_path / "base", chat_model(tie_word_embeddings=tied))
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
        tokenizer.add_tokens(["orld", "<tool>"])
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(len(tokenizer))
        model = trained(model, task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
        adapter = chat_folder(tmp_path / "lora", model, tokenizer)
        merged = chat_folder(tmp_path / "merged", model.merge_and_unload(), tokenizer)

        peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
        assert gate(adapter, base).loads
        assert "it adds '<|pad|>'" in self.listed(adapter, base)
        assert "it adds '<|pad|>'" in self.listed(merged, base)
        path = converted(merged, {"padding_token_id": TOKENS})
        assert "it adds '<|pad|>'" in self.listed(path, base)
        assert self.listed(path, merged) == ""

    def test_tokens_added_without_rows(self, base, release, tmp_path):
        tokenizer = chat_tokenizer()
        tokenizer.add_tokens(["<tool>"])
        tokenizer.save_pretrained(release)
        assert faults(release, like=base) == {("token-ids", "tokenizer-mismatch")}
        adapter = chat_folder(tmp_path / "lora", trained(chat_model()), tokenizer)
        assert differences(adapter, base) == {"like-tensors"}

    @pytest.mark.parametrize("token", ["<image_soft_token>", "<mask>"])
    def test_an_adapter_inherits_a_token_that_needs_no_row(self, tmp_path, token):
        tokenizer = chat_tokenizer()
        tokenizer.add_tokens([token])
        base = chat_folder(tmp_path / "base", chat_model(), tokenizer)
        assert not faults(base)
        adapter = chat_folder(tmp_path / "lora", trained(chat_model()), tokenizer)
        assert not differences(adapter, base)

    def test_another_dtype_in_shards(self, base, release):
        (release / "model.safetensors").unlink()
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        saved(model, release, max_shard_size="40KB")
        assert "are bfloat16, and the base's are float32" in self.listed(release, base)

    def test_a_quantization(self, tmp_path):
        base = chat_folder(tmp_path / "base", chat_model(hidden_size=64, intermediate_size=64))
        config = transformers.BitsAndBytesConfig(load_in_4bit=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base, quantization_config=config, device_map="cpu"
        )
        assert "quantization_config" in self.listed(chat_folder(tmp_path / "nf4", model), base)

    def test_older_names_and_a_head_that_the_class_ignores(self, tmp_path):
        model = transformers.BertModel(transformers.BertConfig(**LLAMA))
        base, release = saved(model, tmp_path / "base"), saved(model, tmp_path / "release")

        def as_published(tensors):
            tensors["embeddings.LayerNorm.gamma"] = tensors.pop("embeddings.LayerNorm.weight")
            tensors["cls.seq_relationship.weight"] = torch.ones(2, 32)

        edit_tensors(base / "model.safetensors", as_published)
        assert "cls.seq_relationship.weight, for which BertModel has no use" in self.listed(
            release, base
        )

    def test_the_ids_that_a_trainer_makes_agree(self, base, release):
        edit_json(base / "config.json", bos_token_id=5)
        edit_json(release / "config.json", pad_token_id=0)
        assert "a Trainer makes the configs agree" in self.listed(release, base)


class TestAFileThatTransformers5Rewrites:
    @pytest.fixture
    def base(self, tmp_path):
        """Like SmolLM2, it splits digits off by a step that its class lacks."""
        core = byte_level_bpe(splits_digits=True)
        folder = chat_folder(tmp_path / "base", tokenizer=chat_tokenizer(tokenizer_object=core))
        edit_json(
            folder / "tokenizer_config.json",
            tokenizer_class="GPT2Tokenizer",
            bos_token=None,
            unk_token=None,
        )
        remove_key(folder / "tokenizer_config.json", "backend")
        return folder

    @pytest.fixture
    def release(self, base):
        folder = copy_of(base)
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        return folder

    def test_is_listed(self, base, release):
        assert not differences(release, base)
        assert "transformers 5 rewrote" in message(gate(release, base).manifest, "expected-change")

    def test_excuses_no_other_change(self, base, release):
        with_step(normalizer={"type": "Lowercase"})(release)
        assert differences(release, base) == {"tokenization"}

    def test_does_not_excuse_a_gguf_that_splits_as_the_class_does(self, base):
        assert differences(converted(base, {"pre": "gpt-2"}), base) == {"tokenization"}
        assert not differences(converted(base, {"pre": "smollm"}), base)

    def test_lets_a_gguf_split_as_the_vocabulary_was_made(self, release):
        assert not differences(converted(release, {"pre": "smollm"}), release)
        assert differences(converted(release, {"pre": "qwen2"}), release) == {"tokenization"}


class TestAGguf:
    @pytest.mark.parametrize(
        ("changes", "names"),
        [
            ({}, set()),
            (
                {"llama.rope.freq_base": None, "tokenizer.chat_template": None},
                {"rope_theta", "chat_template"},
            ),
            ({"pre": None}, {"tokenization"}),
            ({"pre": "smollm"}, {"tokenization"}),
            ({"token_type": [1] * TOKENS}, {"tokenization"}),
            ({"eos_token_id": 0}, {"eos_token_id"}),
            ({"eos_token_id": None}, {"eos_token_id"}),
            ({"add_bos_token": True}, {"add_bos_token"}),
            ({"llama.rope.scaling.factor": 4.0}, {"rope_type"}),
            ({"llama.attention.causal": False}, {"attention.causal"}),
            ({"eot_token_id": 201}, {"generation_config.eos_token_id"}),
            ({"token_type": [3] * 3 + [1] * (TOKENS - 4) + [3]}, {"tokenization"}),
            ({"llama.context_length": 32}, {"max_position_embeddings"}),
        ],
        ids=lambda value: "+".join(sorted(value)),
    )
    def test_against_its_source(self, base, changes, names):
        assert differences(converted(base, changes), base) == names

    def test_a_key_of_the_wrong_type(self, base):
        assert gate(converted(base, {"llama.rope.scaling.type": ["yarn"]}), base).verdict == "fail"

    def test_against_another(self, base, tmp_path):
        original = shutil.move(converted(base), tmp_path / "original.gguf")
        assert not differences(converted(base, {"general.name": "Q4"}), original)
        assert differences(converted(base, {"pre": "smollm"}), original) == {
            "tokenizer.ggml.pre",
            "tokenization",
        }

    def test_a_second_stop_token_that_is_lost(self, base):
        edit_json(base / "generation_config.json", eos_token_id=[2, 0])
        assert differences(converted(base), base) == {"generation_config.eos_token_id"}
        assert not differences(converted(base, {"eot_token_id": 0}), base)

    def test_rope_scaling_whose_tensor_is_lost(self, base):
        scaling = {
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
        edit_json(
            base / "config.json",
            rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **scaling},
        )
        assert differences(converted(base), base) == {"rope_type"}

    def test_a_tensor_that_llama_cpp_does_not_miss(self, base):
        path = converted(base, without=["output.weight"])
        assert ckptscope.check(path).checkpoints[0].loads
        assert differences(path, base) == {"like-tensors"}

    def test_a_sentencepiece_tokenizer(self, tmp_path):
        """llama.cpp marks a space after each special token, and merges by score."""
        base = set_template(
            saved(chat_model(vocab_size=900), tmp_path / "base"), "{{ messages[0].content }}</s>"
        )
        stored = sentencepiece_model("bpe", **LIKE_LLAMA_2)
        write(base / "tokenizer.model", stored)
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        write(base / "tokenizer_config.json", json.dumps(config))
        keys = {"model": "llama", "padding_token_id": None, **sentencepiece_keys(stored)}
        assert gate(converted(base, keys, is_bpe=False), base).verdict == "pass"
        without_prefix = converted(base, keys | {"add_space_prefix": False}, is_bpe=False)
        assert differences(without_prefix, base) == {"tokenization"}

    def test_a_normalizer_that_llama_cpp_lacks_is_listed(self, base):
        with_step(normalizer={"type": "NFC"})(base)
        result = gate(converted(base), base)
        assert result.verdict == "pass"
        assert "llama.cpp has no way" in message(result.manifest, "expected-change")

    @pytest.mark.parametrize("pair", sorted(FIXTURES.glob("pairs/*")), ids=lambda path: path.name)
    def test_real_conversions(self, pair):
        # That converter wrote no RoPE base for Mixtral.
        lost = {"rope_theta"} if pair.name == "mixtral" else set()
        for path in pair.glob("*.gguf"):
            assert differences(path, pair / "hf") == lost
            assert gate(path, pair / "hf", allow=["rope_theta"]).verdict in ("pass", "warn")


class TestWhatCannotBeAnswered:
    def test_a_tokenizer_that_is_not_rebuilt(self, base, run):
        path = converted(base, {"pre": "kimi-k2"})
        assert gate(path, base).verdict == "unverified"
        assert run("check", path, "--like", base).code == 1
        assert run("check", path, "--like", base, "--allow", "tokenization").code == 0

    def test_one_that_is_the_same_need_not_be(self, base, tmp_path):
        path = converted(base, {"pre": "kimi-k2"})
        assert gate(shutil.copy(path, tmp_path / "copy.gguf"), path).verdict == "pass"

    def test_a_template_that_is_not_rendered(self, base, release):
        set_template(release, TEMPLATE + "{{ 'a'.no_such_method() }}")
        assert gate(release, base).verdict == "unverified"

    def test_a_base_whose_file_is_damaged(self, base, release):
        write(base / "tokenizer.json", "{")
        assert gate(release, base).verdict == "unverified"

    def test_a_base_of_bare_weights(self, base, release, tmp_path):
        bare = shutil.copy(base / "model.safetensors", tmp_path / "bare.safetensors")
        assert gate(release, bare).verdict == "unverified"

    def test_an_adapter_is_no_base(self, release):
        with pytest.raises(ckptscope.UsageError, match="needs a whole model"):
            ckptscope.check(release, like=FIXTURES / "tuning/lora")


class TestOtherKindsOfModel:
    def embedder(self, folder, pooling):
        saved(transformers.BertModel(transformers.BertConfig(**LLAMA)), folder)
        kinds = {"Transformer": "", "Pooling": "1_Pooling"}
        modules = [
            {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in kinds.items()
        ]
        write(folder / "modules.json", json.dumps(modules))
        write(folder / "1_Pooling/config.json", json.dumps({"embedding_dimension": 32, **pooling}))
        return folder

    def test_pooling(self, tmp_path):
        base = self.embedder(
            tmp_path / "base", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        )
        assert not differences(self.embedder(tmp_path / "same", {"pooling_mode": "cls"}), base)
        release = self.embedder(tmp_path / "mean", {"pooling_mode": "mean"})
        assert differences(release, base) == {"pooling"}
        (release / "modules.json").unlink()
        assert differences(release, base) == {"modules.json"}

    def test_a_processor(self, base, release):
        write(base / "preprocessor_config.json", json.dumps({"size": 224, "image_mean": [0.5]}))
        assert differences(release, base) == {"preprocessor_config.json"}
        newer = {"size": {"height": 224, "width": 224}, "image_mean": [0.4], "do_resize": True}
        write(release / "processor_config.json", json.dumps({"image_processor": newer}))
        assert differences(release, base) == {"processor.image_mean"}
        assert "processor.do_resize" in message(gate(release, base).manifest, "not-checked")
        write(
            base / "preprocessor_config.json",
            json.dumps(newer | {"size": {"shortest_edge": 224}, "do_rescale": False}),
        )
        assert differences(release, base) == {"processor.size", "processor.do_rescale"}

    @pytest.mark.parametrize(("named", "verdict"), [("Llama", "pass"), ("CLIP", "unverified")])
    def test_a_processors_class_where_the_base_names_none(self, base, release, named, verdict):
        write(base / "preprocessor_config.json", json.dumps({"size": 224}))
        stated = {"size": 224, "image_processor_type": f"{named}ImageProcessor"}
        write(release / "preprocessor_config.json", json.dumps(stated))
        assert gate(release, base).verdict == verdict
        assert gate(release, base, allow=["processor.class"]).verdict == "pass"

    def test_a_very_long_token_is_probed_whole(self, base):
        def add_token(document):
            first = document["added_tokens"][0]
            document["added_tokens"].append(first | {"id": TOKENS, "content": "ab " * 3000})

        edit_tokenizer(base, add_token)
        release = copy_of(base)
        edit_tokenizer(release, lambda document: document["added_tokens"][-1].update(lstrip=True))
        assert differences(release, base) == {"tokenization"}

    def test_a_pipeline_is_one_release(self, tmp_path):
        base = saved(pipelines.stable_diffusion(), tmp_path / "base")
        release = copy_of(base)
        assert ckptscope.check(release, like=base, quick=True).ok
        edit_json(release / "scheduler/scheduler_config.json", prediction_type="v_prediction")
        assert differences(release, base) == {"scheduler_config.prediction_type"}
        assert ckptscope.check(release, like=base, quick=True).pipelines[0].verdict == "fail"

    @pytest.mark.parametrize(
        "spoil",
        [
            lambda folder: shutil.rmtree(folder / "unet"),
            lambda folder: [shutil.rmtree(own) for own in folder.iterdir() if own.is_dir()],
            lambda folder: next(folder.glob("vae/*.safetensors")).write_bytes(b"cut short"),
            lambda folder: (folder / "unet/config.json").write_text("{"),
        ],
    )
    def test_a_broken_pipeline_gets_its_verdict(self, tmp_path, spoil):
        base = saved(pipelines.stable_diffusion(), tmp_path / "base")
        release = copy_of(base)
        spoil(release)
        assert ckptscope.check(release, like=base, quick=True).pipelines[0].verdict == "fail"

    def test_a_lost_template_that_had_no_tokenizer_beside_it(self, tmp_path):
        base = saved(chat_model(), tmp_path / "base")
        release = copy_of(base)
        (base / "chat_template.jinja").write_text(TEMPLATE)
        assert differences(release, base) == {"chat_template"}

    def test_a_setting_that_is_named_like_a_tokenizers_limit(self, base, release):
        edit_json(base / "config.json", padding="same")
        edit_json(release / "config.json", padding="valid")
        [fault] = gate(release, base).faults
        assert fault.message.endswith('padding is "same" in the base, and "valid" here')

    def test_a_pipelines_scheduler(self, tmp_path):
        base = saved(pipelines.stable_diffusion(), tmp_path / "base")
        release = copy_of(base)
        remove_key(base / "scheduler/scheduler_config.json", "timestep_spacing")
        edit_json(base / "scheduler/scheduler_config.json", _diffusers_version="0.6.0")
        assert ckptscope.check(release, like=base, quick=True).ok
        edit_json(release / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
        assert differences(release, base) == {"pipeline_config.scheduler"}

    def test_bare_weights(self, tmp_path):
        base = safetensors_file(
            tmp_path / "base.safetensors", {"a": torch.ones(2), "b": torch.ones(2)}
        )
        for tensors in ({"a": 2}, {"a": 2, "b": 3}, {"a": 2, "b": 2, "c": 2}):
            path = safetensors_file(
                tmp_path / "release.safetensors",
                {name: torch.ones(size) for name, size in tensors.items()},
            )
            assert differences(path, base) == {"like-tensors"}

    def test_what_accompanies_a_model_is_not_held_against_the_base(self, base, release):
        torch.save(
            {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}, release / "optimizer.pt"
        )
        safetensors_file(release / "extras/probe.safetensors", {"w": torch.ones(2)})
        assert ckptscope.check(release, like=base).ok
        with pytest.raises(ckptscope.UsageError, match="only what accompanies"):
            ckptscope.check(release / "optimizer.pt", like=base)

    def test_a_remote_base(self, base, release, server):
        shutil.copytree(base, server.root / "base")
        url = f"{server.url}/base/model.safetensors"
        assert gate(release, url).verdict == "pass"
        (release / "chat_template.jinja").unlink()
        assert differences(release, url) == {"chat_template"}


class TestAllow:
    @pytest.mark.parametrize(
        "name",
        [
            "temperature",
            "generation_config.temperature",
            "generation_config",
            "like-settings",
            CODE,
        ],
    )
    def test_what_it_allows_is_still_shown(self, base, release, run, name):
        edit_json(release / "generation_config.json", temperature=0.9)
        outcome = run("check", release, "--like", base, "--allow", name)
        assert outcome.code == 0
        assert (
            "note: generation_config.temperature is 0.6 in the base, and 0.9 here (allowed)"
            in outcome.out
        )
        compared = run("diff", base, release, "--expect-same-settings", "--allow", name)
        assert compared.code == 0
        assert "allowed" in compared.out

    def test_it_allows_nothing_else(self, base, release, run):
        edit_json(release / "generation_config.json", temperature=0.9, min_p=0.2)
        outcome = run("check", release, "--like", base, "--allow", "temperature", "--allow", "minp")
        assert outcome.code == 1
        assert "--allow minp matches no finding" in outcome.err

    def test_it_takes_any_rules_finding_and_leaves_loads_alone(self, release):
        edit_tensors(
            release / "model.safetensors", lambda tensors: tensors.pop("model.norm.weight")
        )
        [result] = ckptscope.check(release, allow=["missing-weights"]).checkpoints
        assert (result.verdict, result.loads) == ("pass", False)


def test_markdown_shows_no_secret_setting(base, release, run):
    edit_json(release / "config.json", api_key="plain words")
    outcome = run("check", release, "--like", base, "--markdown")
    assert "key differs" in outcome.out
    assert "plain words" not in outcome.out
