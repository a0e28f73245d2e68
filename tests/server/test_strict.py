"""On every protocol, a constraint holds or the request is told which keyword does not."""

import pytest

from served import CHAT
from server.scripted import HELLO

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODY = {"messages": HELLO, "input": "Hello"}


def requests(schema, strict):
    form = {"type": "json_schema", "name": "a", "schema": schema, "strict": strict}
    function = {"name": "f", "parameters": schema, "strict": strict}
    yield CHAT, {"response_format": {"type": "json_schema", "json_schema": form}}
    yield "/v1/completions", {"prompt": "a", "response_format": form}
    yield RESPONSES, {"text": {"format": form}}
    yield CHAT, {"tools": [{"type": "function", "function": function}]}
    yield RESPONSES, {"tools": [{"type": "function", **function}]}
    yield MESSAGES, {"tools": [{"name": "f", "input_schema": schema, "strict": strict}]}
    if strict:
        yield MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("keyword", "value"), [("pattern", r"^(?!\.)[a-z]+$"), ("minimum", "3")])
def test_a_keyword_that_does_not_hold_is_named(site, caplog, strict, keyword, value):
    for at, _ in enumerate(requests({}, strict)):
        # The server mentions a set of tools once, so each request has its own property.
        schema = {"type": "object", "properties": {f"p{at}": {keyword: value}}}
        path, fields = list(requests(schema, strict))[at]
        answer, place = site.send(path, BODY | fields), f"'{keyword}' at '#/properties/p{at}'"
        if strict or (keyword == "minimum" and "tools" not in fields):
            assert answer.status == 400 and place in answer.json()["error"]["message"], path
        else:
            assert answer.status == 200 and place in caplog.text, path
