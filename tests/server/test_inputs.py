"""Whatever a request holds reaches the model, leaves a note, or is refused."""

import base64
import json

import pytest

from served import CHAT
from server.scripted import HELLO, call_text, in_order

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "parameters": SCHEMA}
TIDES = {"name": "tides", "description": "When the sea rises", "parameters": SCHEMA}
REFERENCE = {"type": "tool_reference", "name": "tides"}
BODY = {"messages": HELLO, "input": "Hello"}


def prompt_of(site, path, body):
    site.call(path, body)
    return site.engine.prompt


def refusal(site, path, body):
    answer = site.send(path, body)
    assert answer.status == 400
    return answer.json()["error"]["message"]


def admits(site, text):
    """Whether the last request's grammar lets a reply start so."""
    grammar = site.engine.requests[-1].grammar
    for token in site.engine.tokenizer.encode(text):
        mask = grammar.mask()
        if mask is not None and not mask[token // 32] >> token % 32 & 1:
            return False
        grammar.accept(token)
    return True


@pytest.mark.parametrize(
    ("fields", "read", "expected"),
    [
        ({"repetition_penalty": 1.5}, lambda it: it.sampling["repeat_penalty"], 1.5),
        ({"dry_multiplier": 1}, lambda it: it.sampling["dry_multiplier"], 1),
        ({"samplers": "kt"}, lambda it: it.sampling["samplers"], "kt"),
        ({"n_probs": 2, "post_sampling_probs": True}, lambda it: it.post_sampling, True),
        ({"min_tokens": 3}, lambda it: it.min_tokens, 3),
        ({"stop_token_ids": [7]}, lambda it: 7 in it.stop_ids, True),
        ({"prompt_cache_options": {"prewarm": True}}, lambda it: it.max_tokens, 0),
        ({"xtc_threshold": 0.3, "dry_base": 2, "mirostat_tau": 4}, lambda it: it.reuse, True),
    ],
)
def test_other_servers_fields_are_obeyed(site, fields, read, expected):
    site.call(CHAT, BODY | fields)
    assert read(site.engine.requests[-1]) == expected


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_json": {"type": "integer"}}, "12", "x"),
        ({"guided_json": '{"type": "integer"}'}, "12", "x"),
        ({"guided_choice": ['y"es', "nö"]}, "nö", "yes"),
        ({"guided_grammar": 'root ::= "a"+'}, "aa", "b"),
        ({"structured_outputs": {"json": {"type": "integer"}}}, "12", "x"),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes", "no"),
        ({"structured_outputs": {"json_object": True}}, "{}", "1"),
    ],
)
def test_vllms_constraints_hold(site, fields, good, bad):
    for text in (good, bad):
        site.call("/v1/completions", {"prompt": "a", **fields})
        assert admits(site, text) == (text == good)


@pytest.mark.parametrize("name", ["reasoning_budget_tokens", "thinking_token_budget"])
def test_each_name_of_the_reasoning_budget_works(site, name):
    assert prompt_of(site, CHAT, BODY | {name: 0}).endswith("<think></think>")


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"bad_words": ["a"]}, "bad_words"),
        (CHAT, {"n_indent": 2}, "n_indent"),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        (CHAT, {"guided_json": {}, "grammar": 'root ::= "a"'}, "more than one"),
        (CHAT, {"stop": "x" * 1025}, "1024 characters"),
        (CHAT, {"n": 33}, "1 to 32"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["a"]}}, "multimodal"),
        ("/v1/completions", {"prompt": [[1] * 2000] * 2, "echo": True, "logprobs": 99}, "fewer"),
        (CHAT, {"messages": [{"role": "tool", "content": [REFERENCE] * 10_001}]}, "10000 times"),
        (MESSAGES, {"n": 2}, "n has no place"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_2025"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "every tool"),
        (RESPONSES, {"input": [*HELLO, {"type": "item_reference", "id": "1"}]}, "input[1].id"),
        (RESPONSES, {"input": [*HELLO, {"id": "1"}]}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "history"),
        ("/v1/responses/input_tokens", {"previous_response_id": "1"}, "stores nothing"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(site, path, fields, cause):
    assert cause in refusal(site, path, BODY | fields)


def test_strict_refuses_a_keyword_that_cannot_be_enforced(site):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!x)a+$"}}}
    for strict, expected in ((False, 200), (True, 400)):
        form, tool = {"schema": schema, "strict": strict}, {"name": "f", "strict": strict}
        for path, fields in [
            (CHAT, {"response_format": {"type": "json_schema", "json_schema": form}}),
            ("/v1/completions", {"response_format": {"type": "json_schema", "json_schema": form}}),
            (RESPONSES, {"text": {"format": {"type": "json_schema", **form}}}),
            (CHAT, {"tools": [{"function": tool | {"parameters": schema}}]}),
            (RESPONSES, {"tools": [tool | {"parameters": schema}]}),
            (MESSAGES, {"tools": [tool | {"input_schema": schema}]}),
        ]:
            raw = {"prompt": "a"} if path == "/v1/completions" else {}
            answer = site.send(path, BODY | raw | fields)
            assert (answer.status, "pattern" in answer.text()) == (expected, strict), fields


def test_the_prompt_ends_as_the_request_says(site):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    for fields, ending in [
        ({}, "Well"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "Well"),
        ({"add_generation_prompt": False}, "Well<|im_end|>"),
        ({"add_generation_prompt": True}, "Well<|im_end|>\n<|im_start|>assistant"),
    ]:
        assert prompt_of(site, CHAT, {"messages": begun, **fields}).rstrip().endswith(ending)
    reply = site.call(CHAT, {"messages": begun, "echo": True})
    assert reply["choices"][0]["message"]["content"] == "WellHi"


def test_the_old_functions_get_the_old_reply(site):
    site.engine.says(call_text("weather", "{}"))
    body = {"messages": HELLO, "functions": [WEATHER]}
    (choice,) = site.call(CHAT, body)["choices"]
    assert choice["message"]["function_call"] == {"name": "weather", "arguments": "{}"}
    assert choice["finish_reason"] == "function_call"
    result = {"role": "function", "name": "weather", "content": "Rain"}
    prompt = prompt_of(site, CHAT, body | {"messages": [*HELLO, choice["message"], result]})
    assert in_order(prompt, "city", call_text("weather", "{}"), "tool\nRain")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools_limit_the_calls_and_keep_the_prompt(site, path):
    tools = [
        {"type": "function", **({"function": it} if path == CHAT else it)}
        for it in (WEATHER, TIDES)
    ]
    allowed = {"mode": "required", "tools": tools[1:]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if path == CHAT else allowed)}
    prompt = prompt_of(site, path, BODY | {"tools": tools})
    for name in ("weather", "tides"):
        assert prompt_of(site, path, BODY | {"tools": tools, "tool_choice": choice}) == prompt
        assert admits(site, call_text(name, "{}")) == (name == "tides")


def test_blocks_that_hold_text_are_read(site):
    text = [{"type": "text", "text": "Salt"}]
    found = {"type": "search_result", "title": "Seas", "source": "atlas", "content": text}
    paper = {"type": "document", "title": "Notes", "source": {"type": "content", "content": "Tide"}}
    blocks = [found, paper, {"type": "novel", "says": "Foam", "data": "QUJD" * 99}]
    prompt = prompt_of(site, MESSAGES, {"messages": [{"role": "user", "content": blocks}]})
    assert in_order(prompt, "Seas", "atlas", "Salt", "Notes", "Tide", "Foam", "left out")
    data = "data:text/plain;base64," + base64.b64encode(b"Kelp").decode()
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": data}}
    assert "a.txt\nKelp" in prompt_of(
        site, CHAT, {"messages": [{"role": "user", "content": [file]}]}
    )


@pytest.mark.parametrize(
    "item",
    [
        {"type": "agent_message", "author": "/root", "content": [{"text": "Kelp"}]},
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["Kelp"]}},
        {"type": "web_search_call", "action": {"type": "search", "query": "Kelp"}},
        {"type": "image_generation_call", "revised_prompt": "Kelp", "result": "QUJD" * 99},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Kelp"}]},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "Kelp"}]},
    ],
    ids=lambda item: item["type"],
)
def test_codexs_items_reach_the_model(site, item):
    history = [*HELLO, item, {"role": "assistant", "content": "So"}, *HELLO]
    prompt = prompt_of(site, RESPONSES, {"input": history})
    assert "Kelp" in prompt and "QUJD" not in prompt


def test_claude_code_loads_a_tool_and_keeps_its_prefix(site):
    search = [{"name": "ToolSearch"}]
    before = prompt_of(site, MESSAGES, {"messages": HELLO, "tools": search})
    use = {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1"}
    result["content"] = [{"type": "tool_reference", "tool_name": "tides"}]
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    late = {"name": "tides", "input_schema": SCHEMA, "defer_loading": True}
    site.engine.says(call_text("tides", '{"city": "Oslo"}'))
    reply = site.call(MESSAGES, {"messages": [*HELLO, *turns], "tools": [late, *search]})
    assert site.engine.prompt.startswith(before)
    assert json.dumps(SCHEMA) in site.engine.prompt.removeprefix(before)
    assert reply["content"][0]["input"] == {"city": "Oslo"}

    found = {"role": "tool", "content": [REFERENCE] * 2}
    tools = [{"function": WEATHER}, {"function": TIDES, "defer_loading": True}]
    prompt = prompt_of(site, CHAT, {"messages": [*HELLO, found], "tools": tools})
    assert in_order(prompt, "Hello", "the sea rises") and prompt.count("the sea rises") == 1

    provider = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    body = {"messages": HELLO, "tools": [late, provider, *search]}
    assert in_order(prompt_of(site, MESSAGES, body), "tides", "Hello")


def test_codex_searches_for_a_tool_and_keeps_its_prefix(site):
    body = {"tools": [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]}
    site.engine.says(call_text("tool_search", '{"city": "Oslo"}'))
    (call,) = site.call(RESPONSES, body | {"input": HELLO})["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    before = site.engine.prompt

    group = {"type": "namespace", "name": "sea", "description": "Of water", "tools": [TIDES]}
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [group]}
    site.engine.says(call_text("sea__tides", "{}"))
    (second,) = site.call(RESPONSES, body | {"input": [*HELLO, call, found]})["output"]
    assert (second["namespace"], second["name"]) == ("sea", "tides")
    assert in_order(site.engine.prompt.removeprefix(before), "Oslo", "Of water", "the sea rises")
    assert site.engine.prompt.startswith(before)


def test_a_tool_that_was_removed_cannot_be_called(site):
    update = {"type": "configuration_update", "tools": {"remove": [{"name": "weather"}]}}
    body = {"input": [*HELLO, update], "tools": [WEATHER, TIDES], "tool_choice": "required"}
    assert in_order(prompt_of(site, RESPONSES, body), "Hello", "no longer call the tool weather")
    assert not admits(site, call_text("weather", "{}"))


@pytest.mark.parametrize(("mode", "reasons"), [("adaptive", False), ("enabled", True)])
def test_adaptive_thinking_leaves_reasoning_off(site, monkeypatch, mode, reasons):
    monkeypatch.setitem(site.site.settings.defaults, "enable_thinking", False)
    body = {"messages": HELLO, "thinking": {"type": mode}, "output_config": {"effort": "high"}}
    assert prompt_of(site, MESSAGES, body).endswith("<think></think>") != reasons


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_input_tokens_are_those_of_the_prompt(site, path):
    body = BODY | {"tools": [WEATHER | {"function": WEATHER}]}
    site.call(path, body)
    counted = site.call(f"{path}/input_tokens", body)
    assert counted["input_tokens"] == len(site.engine.requests[-1].prompt)


def test_a_threads_summary_keeps_its_tools_in_the_prompt_and_may_call_none(site):
    history = [
        {"role": "user", "content": "Hello"},
        {"type": "function_call", "name": "tides", "call_id": "a", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "High"},
    ]
    body = {"input": history, "prompt_cache_key": "thread", "tools": []}
    with_tools = prompt_of(site, RESPONSES, body | {"tools": [{"type": "function", **TIDES}]})
    assert prompt_of(site, RESPONSES, body) == with_tools
    site.engine.says(call_text("tides", "{}"))
    assert [item["type"] for item in site.call(RESPONSES, body)["output"]] == ["message"]
    for other in ({"prompt_cache_key": "other"}, {"cache_salt": "a"}, {"input": history[:1]}):
        assert TIDES["description"] not in prompt_of(site, RESPONSES, body | other)
