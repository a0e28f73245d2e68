import datetime
from pathlib import Path

import pytest

from orlop.errors import TemplateError, UsageError
from orlop.files import STARTER_MODEL, ModelFile, open_model, resolve
from orlop.text import ChatTemplate, Tokenizer, sandbox
from orlop.text.masking import map_strings
from orlop.text.turn import prepare_turn
from text.vocabularies import make

START, END = 256, 257
TOKENIZER = make([], ["<s>", "<|end|>"], ["<think>"], bos_token_id=START, eos_token_id=END)
HELLO = [{"role": "user", "content": "Hi"}]


def render(source, messages=HELLO, **options):
    return ChatTemplate(source, TOKENIZER).render(messages, **options)


def test_the_starter_model_s_template():
    file = open_model(resolve(STARTER_MODEL))
    tokenizer = Tokenizer.from_file(file)
    template = ChatTemplate.from_file(file, tokenizer)
    text = template.render(HELLO)
    assert text.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert template.render(HELLO, add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    assert template.encode(HELLO) == prepare_turn(template, HELLO).ids == tokenizer.encode(text)


@pytest.mark.parametrize("source", ["x", "{{ bos_token }}x"])
def test_the_start_token_comes_exactly_once(source):
    tokenizer = make([], ["<s>"], bos_token_id=START, add_bos_token=True)
    assert prepare_turn(ChatTemplate(source, tokenizer), HELLO).ids == [START, ord("x")]


@pytest.mark.parametrize(
    ("expression", "content"),
    [
        ("content", "a<|end|><s> \U00020000 \\ud840\\udc01"),
        ("content | trim | upper | lower", " <<|end|>|end|> "),
        ("content | join", ["a<|e", "nd|>"]),
        ("content | tojson", {"<s>": ["<|end|>"]}),
        ("content | tojson(ensure_ascii=true)", ["é<|end|>"]),
        ("content | string", {"a": "<|end|>"}),
    ],
)
def test_control_text_in_a_message_stays_text(expression, content):
    template = ChatTemplate("{{ messages[0]." + expression + " }}<|end|>", TOKENIZER)
    messages = [{"role": "user", "content": content}]
    text = template.render(messages).removesuffix("<|end|>")
    mask = template.mask(messages)
    masked = template.render(map_strings(messages, mask.hide))
    assert template.encode_masked(masked, mask) == [*text.encode(), END]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'b': 'é<', 'a': [1] | map('string')} | tojson }}", '{"b": "é<", "a": ["1"]}'),
        ("{% for i in range(5) %}{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% for i in 'ab' %}{{ loop.length ~ loop.last }}{% endfor %}", "2False2True"),
        ("{% generation %}x{% endgeneration %}", "x"),
        ("  {% if true %}\nx{% endif %}", "x"),
        ("{{ eos_token }}{{ thinking }}{{ tools is defined }}", "<|end|>1False"),
        ("{{ strftime_now('%Y')[:2] }}", str(datetime.date.today().year)[:2]),
        ("{{ messages.pop().content }}", "Hi"),
    ],
)
def test_helpers(source, text):
    assert render(source, thinking=1) == text
    assert HELLO == [{"role": "user", "content": "Hi"}]


def test_templates_that_take_their_input_in_a_form_of_their_own():
    assert render("{{ ('' + functions) | from_json }}", tools=[{"name": "f"}]) == "[{'name': 'f'}]"
    source = (
        "{% set p = messages[0].content[0] %}{{ p.source_lang_code + p.target_lang_code + p.text }}"
    )
    assert render(source, target_lang_code="de") == "endeHi"


def test_tools_choose_the_second_template():
    template = ChatTemplate("plain", TOKENIZER, "{{ tools[0].name }}")
    assert (template.render(HELLO), template.render(HELLO, tools=[{"name": "f"}])) == ("plain", "f")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must\nalternate.') }}", "Roles must alternate;"),
        ("{% if %}", "is broken"),
        ("{{ 1 / 0 }}", "failed"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10**12 }}", "builds more"),
        ("{{ 9**(9**9) }}", "builds more"),
        ("{{ 'x' | center(10**12) }}", "builds more"),
        ("{{ 'x'.ljust(10**12) }}", "builds more"),
        ("{{ '%999999999999d' % 1 }}", "builds more"),
        ("{% set s = 'x' * 10**6 %}{{ s | replace('x', s) }}", "builds more"),
        ("{% set s = 'x' * 10**6 %}{% for _ in s %}{{ s }}{% endfor %}", "builds more"),
        (
            "{% set n = namespace(s='x') %}{% for _ in range(64) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "builds more",
        ),
    ],
)
def test_faults_of_the_template_are_one_line(source, message):
    with pytest.raises(TemplateError, match=f"^[^\n]*{message}[^\n]*$"):
        render(source)


def test_an_endless_template_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(TemplateError, match="ran for over"):
        render("{% set s = 'x' * 10**6 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}")


def test_no_template_points_at_raw():
    with pytest.raises(TemplateError, match="--raw"):
        ChatTemplate.from_file(ModelFile([Path("m")], {}, {}, "llama", "m", 0), TOKENIZER)


@pytest.mark.parametrize("messages", [[], "Hi", [{"content": "Hi"}], None])
def test_malformed_messages(messages):
    with pytest.raises(UsageError):
        render("x", messages)
