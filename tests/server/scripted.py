"""A server on loopback whose model says what the test wants, when the test wants."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

from orlop.engine.request import Finished, PromptProgress, Token
from orlop.server import run
from orlop.server.app import HttpApp
from orlop.server.config import ServerConfig
from orlop.server.service import Service
from orlop.text import ChatTemplate
from served import LOOPBACK, Client

CONTEXT = 2048
CACHED = 5
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
{%- if message.content == 'forbidden' %}{{ raise_exception('Not that word') }}{% endif %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def in_order(text, *pieces):
    places = [text.index(piece) for piece in pieces]
    return places == sorted(places)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class ScriptedEngine:
    """The real engine in all but `submit`, which answers a character at a time."""

    def __init__(self, engine):
        self._engine = engine
        self.template = ChatTemplate(TEMPLATE, engine.tokenizer)
        self.reset()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def reset(self):
        self.says("Hi")
        self.refusal = self.problem = None
        self.requests, self.listeners, self.cancelled = [], [], []

    def says(self, text, reason="end", stop_text=None):
        """None keeps requests waiting until `answer`."""
        self._script = (text, reason, stop_text)

    @property
    def prompt(self):
        return self.detokenize(self.requests[-1].prompt)

    def health(self):
        return self.problem

    def submit(self, request, listener):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        self.listeners.append(listener)
        if self._script[0] is not None:
            self.answer(*self._script)
        return SimpleNamespace(cancel=lambda log=self.cancelled: log.append(request))

    def answer(self, text, reason="end", stop_text=None):
        listener, total = self.listeners[-1], len(self.requests[-1].prompt)
        listener(PromptProgress(total, CACHED, total, 0.5, 0))
        for character in text:
            listener(Token(0, character))
        listener(Finished(reason, "", stop_text, None, total, CACHED, len(text), 0.5, 2, 0))


@contextlib.contextmanager
def hosted(engine, catalog=None, **settings):
    site = HttpApp(ServerConfig(**settings), catalog)
    site.host.service = Service(ScriptedEngine(engine), site.settings, CONTEXT)
    with socket.create_server((LOOPBACK, 0)) as listener:
        client = Client(listener.getsockname()[1])
        client.site, client.engine, client.server = site, site.host.service.engine, run.Server(site)
        client.thread = threading.Thread(target=client.server.run, args=([listener],))
        client.thread.start()
        try:
            yield client
        finally:
            client.server.should_exit = True
            client.thread.join()
