"""The starter model, from its download to its answers. ORLOP_TEST_MODEL names another."""

import os

import pytest

import orlop
from orlop.files import STARTER_MODEL, open_model, resolve
from orlop.models import build
from orlop.runtime import Settings, Stage
from orlop.text import Tokenizer
from served import CHAT, Server

MODEL = os.environ.get("ORLOP_TEST_MODEL", STARTER_MODEL)


@pytest.fixture(scope="module")
def llm():
    with orlop.load(MODEL, context=1024) as loaded:
        yield loaded


def ask(llm, question):
    return llm.chat([{"role": "user", "content": question}], max_tokens=40, temperature=0).text


def test_it_knows_a_fact(llm):
    assert "Paris" in ask(llm, "What is the capital of France?")


def test_it_answers_through_the_server():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Server(MODEL, "-c", 256, "-t", 1, timeout_s=300) as server:
        reply = server.call(CHAT, {"messages": messages, "max_tokens": 8, "temperature": 0})
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_it_reads_back_over_several_pages(llm):
    story = "The cat is called Marmalade. " + "It was a quiet day in the village. " * 30
    assert (
        "Marmalade" in llm.generate(story + "The cat is called", max_tokens=6, temperature=0).text
    )


def test_it_finds_a_fact_whose_kv_is_on_the_host(backend):
    if backend.simulated:
        pytest.skip("too slow for the simulator")
    file = open_model(resolve(MODEL))
    program, tokenizer = build(file), Tokenizer.from_file(file)
    filler = "It was a quiet day in the village, and nothing happened. "
    tokens = tokenizer.encode(f"The cat is called Marmalade. {filler * 50}The cat is called")
    layers = tuple(range(len(program.layers)))
    stage = Stage(backend.card, (0, len(layers)), kv_slabs=0)
    with backend.start(program, Settings(context=1024, chunk=128, threads=2), stage) as runtime:
        for start in range(0, len(tokens), 128):
            runtime.submit([(0, tokens[start : start + 128], 1)])
        answer = []
        for _ in range(5):
            answer.append(int(runtime.logits().argmax()))
            runtime.submit([(0, answer[-1:], 1)])
        stats = runtime.stats()
    assert "Marmalade" in tokenizer.decode(answer)
    assert sum(stats["host_kv_bytes"]) > 2 * sum(stats["resident_kv_bytes"])
    assert min(stats["cpu_bytes"], stats["link_bytes"]) > 0
