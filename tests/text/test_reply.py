import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orlop.text import ReplyDecoder
from text.vocabularies import make

WORDS = ["aSTOPb", "ST", "OPb", "ab", "bab"]
TOKENIZER = make(WORDS, ["<|im_end|>"])
ID = {word: 256 + index for index, word in enumerate(WORDS)} | {c: ord(c) for c in "abSTO"}


def stream(ids, stop=()):
    decoder = ReplyDecoder(TOKENIZER, stop)
    return [*map(decoder.push, ids), decoder.finish()], decoder.stopped


def test_characters_arrive_whole_and_a_cut_one_is_replaced():
    ids = list("你🙂好".encode())[:-1]
    chunks, _ = stream(ids)
    assert chunks == ["", "", "你", "", "", "", "🙂", "", "", "\ufffd"]
    assert "".join(chunks) == TOKENIZER.decode(ids)


@pytest.mark.parametrize(
    ("words", "chunks", "stopped"),
    [
        (["aSTOPb", "a"], ["a", "", ""], True),
        (["a", "S", "T", "OPb"], ["a", "", "", "", ""], True),
        (["a", "ST"], ["a", "", "ST"], False),
        (["ST", "a"], ["", "STa", ""], False),
    ],
)
def test_a_whole_stop_never_leaks_and_a_half_is_sent(words, chunks, stopped):
    assert stream([ID[word] for word in words], ["STOP"]) == (chunks, stopped)


def test_end_tokens_spell_nothing():
    assert stream([ID["a"], *TOKENIZER.end_ids]) == (["a", "", ""], False)


@settings(deadline=None)
@given(
    st.lists(st.sampled_from([*ID.values(), *"é".encode()])),
    st.lists(st.text("abSé", min_size=1, max_size=3), max_size=3),
)
def test_streamed_equals_unstreamed(ids, stops):
    text = TOKENIZER.decode(ids)
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    chunks, stopped = stream(ids, stops)
    assert ("".join(chunks), stopped) == (text[: min(found)[1]] if found else text, bool(found))
