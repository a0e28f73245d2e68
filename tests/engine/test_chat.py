"""Tools, schemas and reasoning, from Python and from the terminal. Replies are dictated."""

import io
import json
import sys
from dataclasses import replace

import pytest

from engine.loading import DENSE, Script, load
from orlop.cli import main
from orlop.engine.request import Request
from orlop.errors import UsageError
from orlop.text import ChatTemplate
from planner.samples import tiny
from text.conversations import CHATML, TOOLS

HELLO = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>{"name": "edit", "arguments": {"path": "a.txt"}}</tool_call>'
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


@pytest.fixture(scope="module")
def llm():
    with load(DENSE, 2048) as llm:
        llm.template = ChatTemplate(CHATML, llm.tokenizer)
        yield llm


@pytest.fixture
def dictate(llm, monkeypatch):
    """Sets the next replies, and returns a list that gets their prompts."""
    real, replies, prompts = Request.with_turn, [], []

    def with_turn(request, turn):
        prompts.append(turn.text)
        return replace(real(request, turn), grammar=Script.spelling(llm, replies.pop(0)))

    monkeypatch.setattr(Request, "with_turn", with_turn)
    return lambda *texts: replies.extend(texts) or prompts


def test_a_reply_is_read_into_its_parts_and_goes_back_into_the_conversation(llm, dictate):
    prompts = dictate(f"<think>Next: edit.</think>Editing.{CALL}", "Done.")
    reply = llm.chat(HELLO, tools=TOOLS, stop="Next:")
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.text) == ("Next: edit.", "Editing.")
    assert (call.name, call.arguments, reply.finish_reason) == (
        "edit",
        {"path": "a.txt"},
        "tool_calls",
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved."}
    assert llm.chat([*HELLO, reply.message, result], tools=TOOLS, reasoning=False).text == "Done."
    assert '{"path": "a.txt"}' in prompts[1] and "Saved." in prompts[1]
    assert [prompt.endswith("</think>") for prompt in prompts] == [False, True]


def test_a_stream_is_the_answer_and_a_cut_call_is_no_call(llm, dictate):
    dictate("<think>Stop? No.</think>Six. Stop. Seven.", CALL, "Stop. Go. Stop. On.")
    assert "".join(llm.stream(HELLO, stop="Stop")) == "Six. "
    cut = llm.chat(HELLO, tools=TOOLS, max_tokens=len(CALL) - 20)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")
    assert llm.chat(HELLO, stop="Stop", min_tokens=6).text == "Stop. Go. "


def test_random_weights_obey_schemas_grammars_and_a_forced_call(llm):
    greedy = {"temperature": 0, "max_tokens": 800}
    for reply in (
        llm.chat(HELLO, json_schema=SCHEMA, reasoning=False, **greedy),
        llm.generate("Hi", json_schema=SCHEMA, **greedy),
    ):
        assert json.loads(reply.text)["n"] in (1, 2)
    assert llm.generate("Hi", grammar='root ::= "yes" | "no"').text in ("yes", "no")
    tools = [{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
    (call,) = llm.chat(HELLO, tools=tools, **options, **greedy).tool_calls
    assert (call.name, call.arguments["n"] in (1, 2)) == ("pick", True)


@pytest.mark.parametrize(
    ("prompt", "options", "said"),
    [
        ("Hi", {"tools": TOOLS}, "needs the chat template"),
        (HELLO, {"reasoning": "lots"}, "True, False or"),
        (HELLO, {"json_schema": "{}"}, "json_schema is"),
        (HELLO, {"tool": TOOLS}, "did you mean tools"),
        ("Hi", {"json_schema": {}, "grammar": 'root ::= "a"'}, "both"),
    ],
)
def test_bad_options_are_named(llm, prompt, options, said):
    with pytest.raises(UsageError, match=said):
        llm.stream(prompt, **options)


def test_the_terminal_shows_a_call_and_takes_its_result(dictate, tmp_path, monkeypatch, capsys):
    (tmp_path / "tools").write_text(json.dumps(TOOLS))
    (tmp_path / "template").write_text(CHATML)
    prompts = dictate(f"<think>Hmm.</think>{CALL}", "Done.")
    typed = io.TextIOWrapper(io.BytesIO(b"Hi\nSaved.\n"))
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    files = ["--tools", tmp_path / "tools", "--chat-template-file", tmp_path / "template"]
    with pytest.raises(SystemExit):
        main(list(map(str, ["run", tiny(DENSE), "-c", 2048, "-t", 1, *files])))
    out, err = capsys.readouterr()
    assert out == '{"name": "edit", "arguments": {"path": "a.txt"}}\nDone.\n'
    assert "Hmm." in err
    assert "<|im_start|>tool Saved." in prompts[1]


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_what_has_another_apis_shape_is_not_dropped(llm, dictate, key):
    tools = [{"name": "pick", key: SCHEMA}]
    result = {"role": "user", "content": [{"type": "tool_result", "content": "Seven"}]}
    prompts = dictate("Yes.")
    llm.chat([result], tools=tools)
    assert "Seven" in prompts[0] and f'"parameters": {json.dumps(SCHEMA)}' in prompts[0]
    with pytest.raises(UsageError, match="type 'web_search'"):
        llm.chat(HELLO, tools=[*tools, {"type": "web_search"}])
