"""Chat templates that minijinja fills in, against transformers; and those that run away."""

import pytest
from chat_models import TEMPLATE, chat_tokenizer

from ckptscope.model.tokenizer.templates import ASKING, CONVERSATIONS, QUESTION, Renderer


def for_each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


TEMPLATES = {
    "plain": TEMPLATE,
    "blocks are trimmed": "  "
    + for_each("\n  {% if m %}\n{{ m.content }}\n  {% endif %}\n")
    + "\n",
    "a first line is kept": "\n{{ messages[0]['content'] | trim }}{{ eos_token }}{{ bos_token }}",
    "windows line ends": for_each("\r\n{{ m.role }}\r\n"),
    "generation": for_each("{%- generation -%} {{ m.role }}{% endgeneration %}"),
    "loop controls": for_each("{% if loop.index > 1 %}{% break %}{% endif %}{{ m.role }}"),
    "tojson": "{{ {'b': '<é>', 'a': messages} | tojson }}{{ messages | tojson(indent=2) }}",
    "no tools": "{{ documents }}{% if tools is iterable and tools | length %}x{% endif %}",
    "methods": for_each("{{ m.content.strip().split(' ')[-1].upper() }}{{ m.get('name', 'x') }}"),
    "namespace": "{% set s = namespace(n=0) %}" + for_each("{% set s.n = s.n + 1 %}") + "{{ s.n }}",
}
RUNAWAYS = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}",
    "doubling": (
        "{% set s = namespace(text='x') %}"
        "{% for a in range(99) %}{% set s.text = s.text ~ s.text %}{% endfor %}"
    ),
    "repeating": "{{ 'x' * 10 ** 10 }}",
    "recursion": "{% macro f() %}{{ f() }}{{ f() }}{% endmacro %}{{ f() }}",
    "a power": "{{ 9 ** (9 ** 9) }}",
    "a filter of ours": "{{ messages | tojson(indent=10 ** 10) }}",
    "nesting": "{{" + "(" * 5000 + "1" + ")" * 5000 + "}}",
}


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer()


def rendered(template, **tokens):
    return Renderer().render(template, tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_are_those_of_transformers(tokenizer, name):
    prompts = rendered(TEMPLATES[name], **tokenizer.special_tokens_map).prompts
    for conversation in CONVERSATIONS:
        expected = tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in conversation.turns],
            chat_template=TEMPLATES[name],
            add_generation_prompt=conversation.wants_answer,
            tokenize=False,
        )
        assert prompts[conversation].text == expected


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_stopped_and_is_no_syntax_error(name):
    result = rendered(RUNAWAYS[name])
    assert result.syntax_error is None
    assert all(prompt.failure for prompt in result.prompts.values())


def test_a_task_that_outlasts_its_time_is_stopped(monkeypatch):
    monkeypatch.setattr("ckptscope.model.tokenizer.templates._MOST_SECONDS", 0.0)
    assert rendered(RUNAWAYS["nesting"]).prompts[ASKING].failure == "minijinja took too long"


def test_the_clock_is_fixed():
    assert rendered("{{ strftime_now('%d %B %Y') }}").prompts[ASKING].text == "01 January 2025"


def test_a_templates_own_refusal_is_no_failure():
    prompt = rendered("{{ raise_exception('no users') }}").prompts[ASKING]
    assert (prompt.refusal, prompt.failure) == ("no users", None)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ messages[0].pop('role') }}",
        "{% include 'config.json' %}",
    ],
)
def test_a_template_reaches_no_object_and_no_file(template):
    assert not rendered(template).prompts[ASKING].text


def test_a_special_token_stays_text():
    token = '" %}{{ 1 + 1 }}\\ 😀\0'
    assert rendered("{{ bos_token }}", bos_token=token).prompts[ASKING].text == token


def test_a_syntax_error_is_one_only_if_jinja2_agrees():
    assert "line 2" in rendered("a\n{% if %}").syntax_error
    only_for_jinja2 = rendered("{% print 'a' %}")
    assert only_for_jinja2.syntax_error is None
    assert only_for_jinja2.prompts[ASKING].failure


def test_a_template_that_takes_only_parts_is_given_those():
    template = for_each("{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert rendered(template).prompts[ASKING].text == QUESTION
