"""The official SDKs against the starter model. ORLOP_TEST_MODEL names another."""

import json
import os

import anthropic
import openai
import pytest

from orlop.files import STARTER_MODEL
from served import Server

KEY = "a-key-for-tests"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ERRAND = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = "It is snowing in Oslo."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    model = os.environ.get("ORLOP_TEST_MODEL", f"hf.co/{STARTER_MODEL}")
    with Server(model, "-c", 2048, "--api-key", KEY, "-rea", "off", timeout_s=600) as server:
        yield server
    assert KEY not in "".join(server.log)


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@both_ways
def test_chat(gpt, stream):
    def ask(messages, limit=12, **options):
        options |= {"messages": messages, "max_tokens": limit, **GREEDY}
        if not stream:
            return gpt.chat.completions.create(**options).choices[0]
        with gpt.chat.completions.stream(**options) as events:
            return events.until_done().current_completion_snapshot.choices[0]

    assert "Paris" in ask(QUESTION).message.content
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": "weather"}}
    first = ask(ERRAND, 64, tools=tools, tool_choice=choice)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([*ERRAND, first.message.to_dict(), result], 24, tools=tools, tool_choice="none")
    assert "snow" in second.message.content


@both_ways
def test_messages(claude, stream):
    def ask(messages, limit=12, **options):
        options |= {"messages": messages, "max_tokens": limit, **GREEDY}
        if not stream:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as events:
            return events.get_final_message()

    assert "Paris" in ask(QUESTION).content[0].text
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    first = ask(ERRAND, 64, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask([*ERRAND, *turns], 24, tools=tools, tool_choice={"type": "none"})
    assert "snow" in second.content[0].text
    known = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= known - 1


@both_ways
def test_responses(gpt, stream):
    def ask(items, limit=12, **options):
        options |= {"input": items, "max_output_tokens": limit, **GREEDY}
        reply = gpt.responses.create(**options, stream=stream)
        return list(reply)[-1].response if stream else reply

    assert "Paris" in ask(QUESTION).output_text
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    first = ask(ERRAND, 64, tools=tools, tool_choice={"type": "function", "name": "weather"})
    (call,) = first.output
    assert (first.status, call.name) == ("completed", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "snow" in ask([*ERRAND, call, result], 24, tools=tools, tool_choice="none").output_text


def test_a_schema_and_a_grammar_shape_the_reply(gpt):
    def ask(**fields):
        reply = gpt.chat.completions.create(model="any", messages=QUESTION, extra_body=fields)
        return reply.choices[0].message.content

    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    assert json.loads(ask(response_format=form)) in ({"city": "Paris"}, {"city": "Oslo"})
    assert ask(response_format={"type": "json_object"}, max_tokens=2).lstrip().startswith("{")
    assert ask(grammar='root ::= "Lyon" | "Nice"') in ("Lyon", "Nice")


def test_a_wrong_key_is_an_authentication_error(gpt, claude):
    assert gpt.models.list().data[0].owned_by == "orlop"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.count_tokens(model="any", messages=QUESTION)
