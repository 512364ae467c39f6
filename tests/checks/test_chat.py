"""A chat template, against the tokenizer, the embedding and the stop tokens."""

import pytest
import torch
import transformers
from builders import write
from chat_models import (
    TEMPLATE,
    TOKENS,
    TURN,
    add_bos,
    chat_folder,
    chat_model,
    chat_tokenizer,
    converted,
    remove_key,
    set_template,
)
from invariants import faults, message, rules
from models import edit_json, edit_tensors, trained

import ckptscope

NEVER_STOPS = ("turn-end-stops", "never-stops")
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    return chat_folder(tmp_path / "model")


def checked(target, **options):
    return ckptscope.check(target, **options).checkpoints[0].manifest


def with_turns(opening, closing, prompt=None):
    prompt = opening.replace("{{ m.role }}", "assistant") if prompt is None else prompt
    turns = f"{{% for m in messages %}}{opening}{{{{ m.content }}}}{closing}{{% endfor %}}"
    return f"{turns}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


def test_a_sound_model(folder):
    for target in (folder, converted(folder)):
        [result] = ckptscope.check(target).checkpoints
        assert not result.faults
        assert (
            "its chat template: markers, generation prompt, BOS, end of turn, trained markers"
            in result.checked
        )


class TestSyntax:
    @pytest.mark.parametrize("quick", [False, True])
    def test_a_template_that_does_not_parse(self, folder, quick):
        set_template(folder, TEMPLATE.replace("{% endfor %}", ""))
        for target in (folder, converted(folder)):
            assert faults(target, quick=quick) == {("template-syntax", "template-error")}

    def test_a_file_that_is_not_utf_8(self, folder):
        (folder / "chat_template.jinja").write_bytes(f"é{TEMPLATE}".encode("latin-1"))
        with pytest.raises(UnicodeDecodeError):
            transformers.AutoTokenizer.from_pretrained(folder)
        assert faults(folder) == {("template-encoding", "template-error")}

    def test_a_further_template(self, folder):
        write(folder / "additional_chat_templates/tool_use.jinja", "{{ a")
        assert "'tool_use' doesn't parse" in message(checked(folder), "template-error")

    def test_the_file_outranks_the_config(self, folder):
        edit_json(folder / "tokenizer_config.json", chat_template="{{ a")
        assert not faults(folder)
        (folder / "chat_template.jinja").unlink()
        assert faults(folder) == {("template-syntax", "template-error")}

    def test_an_adapters_template(self, tmp_path):
        trained(chat_model()).save_pretrained(tmp_path)
        chat_tokenizer(chat_template="{{ a").save_pretrained(tmp_path)
        assert faults(tmp_path) == {("template-syntax", "template-error")}

    @pytest.mark.parametrize(
        "template",
        [
            "{{ 'a b'.no_such_method() }}",
            "{{ raise_exception('no') }}",
            "{{ 'x' * 10 ** 10 }}",
            "{% print 1 %}",
            "{{ messages[0].content | split(' ') | join(' ') }}",  # only minijinja has that filter
        ],
    )
    def test_a_failure_to_render_is_no_finding(self, folder, template):
        assert not faults(set_template(folder, template))
        assert ("template-renders", "not-checked") in rules(checked(folder))


class TestStopping:
    @pytest.mark.parametrize(
        ("in_config", "in_generation"),
        [
            (2, 2),
            (0, 2),
            (2, 0),
            (0, [0, 2]),
            (0, 2.0),
            (2, "absent"),
            (2, "no file"),
            (0, "no file"),
            ([0, 2], "no file"),
        ],
    )
    def test_the_stop_tokens_are_those_that_generate_takes(self, folder, in_config, in_generation):
        edit_json(folder / "config.json", eos_token_id=in_config)
        edit_json(folder / "generation_config.json", eos_token_id=in_generation)
        if in_generation == "absent":
            remove_key(folder / "generation_config.json", "eos_token_id")
        elif in_generation == "no file":
            (folder / "generation_config.json").unlink()

        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        output = model.generate(torch.tensor([[5]]), sequence_bias=[[[2], 99.0]], max_new_tokens=3)
        has_stopped = output.tolist() == [[5, 2]]
        assert bool(message(checked(folder), "never-stops")) is not has_stopped

    def test_a_base_model_with_an_unused_template_does_not_fail(self, tmp_path):
        chat_folder(tmp_path, chat_model(eos_token_id=0), chat_tokenizer(eos_token="<|stop|>"))
        check = ckptscope.check(tmp_path)
        assert check.ok
        assert "ends a turn with <|turn_end|> (id 2)" in message(
            check.checkpoints[0].manifest, "never-stops"
        )

    def test_a_stop_string(self, folder):
        edit_json(folder / "generation_config.json", eos_token_id=0, stop_strings=["<|turn_end|>"])
        assert NEVER_STOPS not in faults(folder)

    @pytest.mark.parametrize(("stop", "stops"), [(1, True), (0, False)])
    def test_a_turn_that_only_the_next_one_ends(self, folder, stop, stops):
        set_template(folder, with_turns("<|turn|>{{ m.role }}\n", ""))
        edit_json(folder / "generation_config.json", eos_token_id=stop)
        assert (NEVER_STOPS not in faults(folder)) is stops

    def test_a_template_of_plain_text_is_not_checked(self, folder):
        assert not faults(set_template(folder, with_turns("{{ m.role }}: ", "\n")))
        assert ("turn-end-stops", "not-checked") in rules(checked(folder))

    def test_a_gguf(self, folder):
        assert faults(converted(folder, {"eos_token_id": 0})) == {NEVER_STOPS}
        assert not faults(converted(folder, {"eos_token_id": 0, "eot_token_id": 2}))


class TestMarkers:
    def test_another_models_template(self, folder):
        set_template(folder, with_turns("<start_of_turn>{{ m.role }}\n", "<end_of_turn>\n"))
        assert faults(folder) == {("whole-markers", "template-mismatch"), NEVER_STOPS}

    def test_one_marker_that_is_no_token(self, folder):
        set_template(folder, TEMPLATE.replace(TURN, "<|im_start|>"))
        assert "writes <|im_start|>, which the vocabulary lacks" in message(
            checked(folder), "template-mismatch"
        )

    @pytest.mark.parametrize("opening", ["<|{{ m.role }}|>\n", "[INST] ", "<<SYS>><think>"])
    def test_markers_that_published_models_read_as_text(self, folder, opening):
        assert not faults(set_template(folder, with_turns(opening, "{{ eos_token }}")))

    def test_wrong_token_types(self, folder):
        path = converted(folder, {"token_type": [1] * TOKENS})
        assert faults(path) == {("whole-markers", "template-mismatch")}

    @pytest.mark.parametrize("tensor", [EMBEDDING, "lm_head.weight"])
    @pytest.mark.parametrize("scale", [0, 1e-20])
    def test_rows_of_zeros(self, folder, tensor, scale):
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors[tensor][1:3].mul_(scale))
        for target in (folder, converted(folder)):
            assert faults(target) == {("trained-markers", "template-mismatch")}
        assert not faults(folder, quick=True)

    def test_rows_as_resizing_leaves_them(self, tmp_path):
        tokenizer, model = chat_tokenizer(), chat_model(eos_token_id=TOKENS + 1)
        tokenizer.add_special_tokens({"bos_token": "<|a|>", "eos_token": "<|b|>"})
        tokenizer.chat_template = with_turns("<|a|>{{ m.role }}", "<|b|>")
        model.model.embed_tokens.weight.data += 0.01  # a trained embedding's mean is not zero
        model.resize_token_embeddings(len(tokenizer))
        assert "their rows are almost equal" in message(
            checked(chat_folder(tmp_path, model, tokenizer)), "template-mismatch"
        )

    def test_one_row_that_is_the_mean(self, folder):
        def average(tensors):
            tensors[EMBEDDING] += 0.01
            tensors[EMBEDDING][2] = tensors[EMBEDDING].mean(0)

        edit_tensors(folder / "model.safetensors", average)
        assert "its row is the mean of the others" in message(checked(folder), "template-mismatch")

    def test_special_tokens_that_the_config_splits(self, folder):
        edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
        assert faults(folder) == {("whole-markers", "template-mismatch")}

    def test_the_row_for_padding_is_zero_by_design(self, tmp_path):
        assert not faults(
            chat_folder(
                tmp_path, chat_model(pad_token_id=2), chat_tokenizer(pad_token="<|turn_end|>")
            )
        )


class TestTheStartOfAnAnswer:
    def test_no_generation_prompt(self, folder):
        set_template(folder, with_turns("<|turn|>{{ m.role }}\n", "<|turn_end|>", prompt=""))
        assert faults(folder) == {("generation-prompt", "template-mismatch")}

    def test_a_marker_that_the_model_writes_itself(self, folder):
        asking = "{% if m.role == 'user' %}{{ m.content }}<|turn|>assistant"
        answering = "{% else %}<response>{{ m.content }}{{ eos_token }}{% endif %}"
        template = f"{{% for m in messages %}}{asking}{answering}{{% endfor %}}"
        assert not faults(set_template(folder, template))

    def test_a_template_that_needs_none(self, folder):
        asking = "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        answering = "{% else %} {{ m.content }}{{ eos_token }}{% endif %}"
        assert not faults(
            set_template(folder, f"{{% for m in messages %}}{asking}{answering}{{% endfor %}}")
        )


class TestBos:
    def test_the_template_writes_two(self, folder):
        edit_json(folder / "tokenizer_config.json", bos_token=TURN)
        assert faults(set_template(folder, "{{ bos_token }}" + TEMPLATE)) == {
            ("single-bos", "template-mismatch")
        }

    def test_the_tokenizer_adds_the_token_that_opens_each_turn(self, folder):
        assert faults(add_bos(folder, TURN)) == {("single-bos", "template-mismatch")}

    def test_a_bos_that_both_know_of_as_in_llama_3(self, folder):
        assert not faults(set_template(add_bos(folder, "<|stop|>"), "{{ bos_token }}" + TEMPLATE))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolLM2-135M"])
def test_published_models(published, name):
    assert not faults(published(f"HuggingFaceTB/{name}").parent)
