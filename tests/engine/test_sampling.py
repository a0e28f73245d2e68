import pytest

from orlop.engine.sampling import resolve_sampling
from orlop.errors import UsageError
from orlop.options.sampling import SETTINGS, Sampling


def test_the_argument_wins_then_the_file_then_the_default():
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    values = resolve_sampling({"temperature": 0, "top_k": None}, metadata, 512)
    assert (values["temperature"], values["top_k"], values["top_p"]) == (0, 20, 0.95)


def test_nonsense_in_the_file_is_passed_over():
    metadata = {"general.sampling.temp": "hot", "general.sampling.top_p": 7.0}
    values = resolve_sampling({}, metadata, 512)
    assert (values["temperature"], values["top_p"]) == (0.8, 0.95)


def test_minus_one_means_what_it_does_in_llama_cpp():
    given = {"top_k": -1, "repeat_last_n": -1, "seed": -1}
    first, second = (resolve_sampling(given, {}, 512) for _ in range(2))
    assert (first["top_k"], first["repeat_last_n"]) == (0, 512)
    assert first["seed"] != second["seed"]


@pytest.mark.parametrize(
    "order", ["top_k;typ_p;temperature", "kyt", ["Top-K", "typical_p", "temp", "adaptive_p"]]
)
def test_the_order_may_be_spelled_as_for_llama_cpp(order):
    for given, metadata in ({"samplers": order}, {}), ({}, {"general.sampling.sequence": order}):
        assert resolve_sampling(given, metadata, 9)["samplers"] == ["top_k", "typ_p", "temperature"]


def test_every_setting_has_a_type_for_callers():
    assert Sampling.__optional_keys__ == set(SETTINGS)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"top_k": 2.5}, "whole number"),
        ({"samplers": "top_k;luck"}, "some of penalties, dry"),
        ({"dry_sequence_breakers": "a"}, "a list of up to 64 strings"),
        ({"temprature": 1}, "did you mean temperature"),
    ],
)
def test_bad_settings_are_named(given, said):
    with pytest.raises(UsageError, match=said):
        resolve_sampling(given, {}, 512)
