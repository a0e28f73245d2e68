"""The starter model, from its download to its answers. ORLOP_TEST_MODEL names another."""

import os

import pytest

import orlop
from orlop.files import STARTER_MODEL


@pytest.fixture(scope="module")
def llm():
    with orlop.load(os.environ.get("ORLOP_TEST_MODEL", STARTER_MODEL), context=1024) as loaded:
        yield loaded


def ask(llm, question):
    return llm.chat([{"role": "user", "content": question}], max_tokens=40, temperature=0).text


def test_it_knows_a_fact(llm):
    assert "Paris" in ask(llm, "What is the capital of France?")


def test_it_reads_back_over_several_pages(llm):
    story = "The cat is called Marmalade. " + "It was a quiet day in the village. " * 30
    assert (
        "Marmalade" in llm.generate(story + "The cat is called", max_tokens=6, temperature=0).text
    )
