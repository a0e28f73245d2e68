"""When each part of a reply is sent, and what goes out beside the text."""

import json

import pytest

from orlop.engine.request import Finished, Logprobs, Token
from orlop.server.protocols.reply import _RawInput
from served import CHAT
from server.scripted import HELLO, call_text, wait_until

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
FUNCTION = {"name": "write", "parameters": SCHEMA}
TOOLS = {
    "chat": (CHAT, {"function": FUNCTION}),
    "chat, custom": (CHAT, {"type": "custom", "custom": {"name": "write"}}),
    "messages": ("/v1/messages", {"name": "write", "input_schema": SCHEMA}),
    "responses": ("/v1/responses", FUNCTION),
    "responses, custom": ("/v1/responses", {"type": "custom", "name": "write"}),
}
FILE = 'A "line" of 🌊\n' * 30
ARGUMENTS = json.dumps({"input": FILE})


def body_with(tool, **fields):
    return {"messages": HELLO, "input": "Hello", "tools": [tool], **fields}


def argument_delta(event):
    if "choices" in event:
        call = event["choices"][0]["delta"].get("tool_calls", [{}])[0]
        return call.get("function", {}).get("arguments") or call.get("custom", {}).get("input", "")
    if event["type"].endswith(("arguments.delta", "input.delta")):
        return event["delta"]
    return event["delta"].get("partial_json", "") if event["type"] == "content_block_delta" else ""


def text_delta(event):
    if "choices" in event:
        return event["choices"][0]["delta"].get("content") or ""
    if event["type"] == "content_block_delta":
        return event["delta"].get("text", "")
    return event["delta"] if event["type"] == "response.output_text.delta" else ""


@pytest.mark.parametrize("name", TOOLS)
def test_arguments_arrive_before_the_call_ends(site, name):
    (path, tool), text = TOOLS[name], call_text("write", ARGUMENTS)
    site.engine.says(None)
    events = site.send(path, body_with(tool, stream=True)).events()
    wait_until(lambda: site.engine.listeners)
    site.engine.listeners[0](Token(0, text[:400]))
    first = next(filter(None, map(argument_delta, events)))
    site.engine.answer(text[400:])
    whole = first + "".join(map(argument_delta, events))
    assert (whole if "custom" in name else json.loads(whole)["input"]) == FILE


@pytest.mark.parametrize("text", [FILE, "\ud83c", "\ud83c\n\ud83c\u00e9", "\\u0041", ""], ids=ascii)
def test_raw_input_is_decoded_however_it_is_divided(text):
    decoder = _RawInput()
    assert "".join(map(decoder.push, json.dumps({"input": text, "more": "x"}))) == text


@pytest.mark.parametrize("name", ["chat", "messages", "responses"])
@pytest.mark.parametrize("arguments", ['{"input": oops}', '{"input": "' + "a" * 300 + '" oops}'])
@pytest.mark.parametrize("closed", [True, False])
def test_what_cannot_be_read_as_a_call_comes_back_as_text(site, name, arguments, closed):
    (path, tool), text = TOOLS[name], call_text("write", arguments)
    text = text if closed else text[: text.index("oops")].rstrip()
    site.engine.says(text)
    whole = json.dumps(site.call(path, body_with(tool)))
    assert json.dumps(text) in whole
    assert not any(word in whole for word in ('"tool_calls"', '"tool_use"', '"function_call"'))
    events = list(site.send(path, body_with(tool, stream=True)).events())
    assert "".join(map(text_delta, events)) == text
    done = [it["item"]["type"] for it in events if it.get("type") == "response.output_item.done"]
    assert "function_call" not in done


def speak(site, text):
    wait_until(lambda: site.engine.listeners)
    for character in text:
        site.engine.listeners[0](Token(ord(character), character, Logprobs(-1.0, [(7, -0.5)])))
    site.engine.listeners[0](Finished("end", "", None, 0, 9, 0, len(text), 1, 1, 0))


def test_log_probabilities_arrive_with_their_text(site):
    site.engine.says(None)
    answer = site.send(CHAT, {"messages": HELLO, "logprobs": True, "stream": True})
    speak(site, "a b<c")
    choices = [event["choices"][0] for event in answer.events()][1:-1]
    spelled = ["".join(it["token"] for it in each["logprobs"]["content"]) for each in choices]
    assert spelled == [choice["delta"]["content"] for choice in choices]
    assert "".join(spelled) == "a b<c"


def test_responses_has_log_probabilities_for_its_message(site):
    site.engine.says(None)
    answer = site.send("/v1/responses", {"input": "Hello", "top_logprobs": 1, "stream": True})
    speak(site, "ab")
    *events, last = answer.events()
    assert [it["logprobs"][0]["token"] for it in events if text_delta(it)] == ["a", "b"]
    assert len(last["response"]["output"][0]["content"][0]["logprobs"]) == 2


def test_each_choice_is_its_own_request(site):
    site.engine.says("<think>Hm</think>12")
    body = {"messages": HELLO, "n": 3, "seed": 7, "json_schema": {"type": "integer"}}
    reply, requests = site.call(CHAT, body), site.engine.requests
    assert [(it["index"], it["message"]["content"]) for it in reply["choices"]] == [
        (index, "12") for index in range(3)
    ]
    assert [request.sampling["seed"] for request in requests] == [7, 8, 9]
    assert len({id(request.grammar) for request in requests}) == 3
    assert reply["usage"]["prompt_tokens"] == len(requests[0].prompt)
    assert reply["system_fingerprint"].startswith("orlop-")
    choices = [it["choices"][0] for it in site.send(CHAT, body | {"stream": True}).events()]
    assert [it["index"] for it in choices if it["finish_reason"]] == [0, 1, 2]
    assert len(site.call("/v1/completions", {"prompt": ["a", "b"], "n": 2})["choices"]) == 4


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion", "/v1/responses"])
def test_a_stream_can_have_timings_and_progress(site, path):
    body = {"messages": HELLO, "prompt": "Hello you", "input": "Hello", "stream": True}
    events = site.send(path, body | {"timings_per_token": True}).events()
    asked = body | {"return_progress": True}
    counts = [event["timings"]["predicted_n"] for event in events if "timings" in event]
    assert counts == [1, 2, 2]
    assert sum("prompt_progress" in event for event in site.send(path, asked).events()) == 1


def test_completions_without_a_prefix_has_the_shape_of_its_client(site):
    assert site.call("/completions", {"prompt": {"prompt_string": "a"}})["content"] == "Hi"
    assert site.call("/completions", {"prompt": "a", "model": "m", "n_predict": 2})["stop"]
    assert site.call("/completions", {"prompt": "a", "model": "m"})["choices"][0]["text"] == "Hi"


def test_response_fields_choose_what_is_sent(site):
    fields = ["content", "generation_settings/n_predict", "prompt", "absent/x"]
    reply = site.call("/completion", {"prompt": "a", "n_predict": 2, "response_fields": fields})
    assert reply == {"content": "Hi", "generation_settings/n_predict": 2, "prompt": "a"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"n_indent": 2}, "a\n  b\n\n\t\t\tc\n "), ({"t_max_predict_ms": 1e-9}, "a\n")],
)
def test_an_editor_can_end_a_completion_early(site, fields, expected):
    site.engine.says("a\n  b\n\n\t\t\tc\n d\n  e", "cancelled")
    reply = site.call("/completion", {"prompt": "a", **fields})
    assert (reply["content"], reply["stop_type"]) == (expected, "limit")


def test_infill_puts_the_models_markers_around_plain_text(site, monkeypatch):
    body = {"input_prefix": "a<|im_end|>", "prompt": "b", "input_suffix": "c"}
    assert "no tokens for filling" in site.send("/infill", body).json()["error"]["message"]
    ids = {"fim_pre": 1, "fim_suf": 2, "fim_mid": 3, "fim_sep": 4}
    metadata = {f"tokenizer.ggml.{name}_token_id": id for name, id in ids.items()}
    monkeypatch.setattr(site.engine, "file", type("File", (), {"metadata": metadata}), False)
    assert site.call("/infill", body)["content"] == "Hi"
    site.call("/v1/completions", {"prompt": "a<|im_end|>b", "suffix": "c"})
    site.call("/infill", body | {"input_extra": [{"filename": "f", "text": "t"}]})
    infill, suffix, extra = (request.prompt for request in site.engine.requests)
    assert infill == suffix == [1, *b"a<|im_end|>b", 2, *b"c", 3]
    assert extra == [4, *b"f\nt", 4, *b"file\n", *infill]
    assert 4 in site.engine.requests[-1].stop_ids
