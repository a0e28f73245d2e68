"""Record what llama.cpp's samplers make of fixed logits, as the cases of test_sampler.py.

    PYTHONPATH=tests python tests/runtime/record_samplers.py /path/to/llama.cpp

The recording is of llama.cpp f5e6915.
"""

import ctypes
import sys
import tempfile
from ctypes import c_char_p, c_float, c_size_t, c_void_p
from pathlib import Path

import gguf
import numpy as np

from models.record import LlamaCpp, Params
from orlop.engine.sampling import resolve_sampling
from orlop.text.byte_level import ALPHABET
from text.vocabularies import make

RECORDED = Path(__file__).parent / "samplers.npz"
VOCAB_ONLY_BYTE = 72
WORDS, END = ["ab", "abc", "x:y", "q-"], "<|im_end|>"
TOKENIZER = make(WORDS, [END], eos_token_id=256 + len(WORDS))
SIZE = len(TOKENIZER)

PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
DRY = PLAIN | {"dry_multiplier": 0.8}
ALL_ON = {
    "repeat_penalty": 1.3,
    "dry_multiplier": 0.5,
    "top_n_sigma": 2.5,
    "typical_p": 0.9,
    "xtc_probability": 1.0,
    "dynatemp_range": 0.4,
}
CASES = {
    "default": {},
    "penalties": {"repeat_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.1},
    "typical": PLAIN | {"typical_p": 0.5},
    "typical, kept": PLAIN | {"typical_p": 0.05, "min_keep": 9},
    "sigma": PLAIN | {"top_n_sigma": 1.5},
    "sigma, default rest": {"top_n_sigma": 1.0},
    "xtc": PLAIN | {"xtc_probability": 1.0, "xtc_threshold": 0.03},
    "xtc, kept": {"xtc_probability": 1.0, "xtc_threshold": 0.05, "top_k": 6, "min_keep": 4},
    "xtc, greedy": {"xtc_probability": 1.0, "temperature": 0.0},
    "dynamic": {"dynatemp_range": 0.5},
    "dynamic from 0": PLAIN | {"temperature": 0.3, "dynatemp_range": 1.0, "dynatemp_exponent": 2.0},
    "top-p, kept": PLAIN | {"top_p": 0.1, "min_keep": 5},
    "min-p, kept": PLAIN | {"top_p": 0.99, "min_p": 0.5, "min_keep": 7},
    "dry": DRY,
    "dry, strict": DRY | {"dry_allowed_length": 0, "dry_base": 1.2},
    "dry, short": DRY | {"dry_penalty_last_n": 9, "dry_allowed_length": 1},
    "dry, no breakers": DRY | {"dry_sequence_breakers": [], "dry_base": 1.1},
    "dry, long breaker": DRY | {"dry_sequence_breakers": ["->", "the"]},
    "all": ALL_ON,
    "all, backwards": ALL_ON | {"samplers": "txmpykde", "temperature": 1.5},
    "temperature first": {"samplers": "temperature;top_p;top_k", "temperature": 2.0, "top_p": 0.5},
    "top-k only": {"samplers": ["top_k"], "top_k": 3, "temperature": 0.0},
    "infill": {"samplers": ["top_k", "top_p", "infill"], "top_p": 0.9},
}
A, COLON, DASH = 256, 258, 259
HISTORIES = [
    [*b"one two three one two four one two"],
    [*b"aaaaaaaaaaaaabababababab"],
    [*b"key", COLON, *b"value\nkey", COLON, *b"value key", COLON, *b"val"],
    [*b"go", DASH, *b">home go", DASH, *b">ho"],
    [*b"see the cat, see the"],
    [*b"mn:mn", A, *b"mn"],
    [],
    [*b"xyz" * 40],
]


def make_logits():
    """One row for each history, from flat to sharp, and with cases for each rule of infill."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (len(HISTORIES), SIZE)) * np.linspace(1, 4, len(HISTORIES))[:, None]
    logits[:, -1] = -5
    logits[1, [ord("a"), 256, 257, ord("z"), ord("y")]] = [9, 9.2, 8.5, 9.9, 8.4]
    logits[2, [ord("u"), ord("v"), ord("w")]] = [12, 11.9, 11.3]
    logits[3, -1] = logits[3].max() - 1
    return logits.astype(np.float32)


class Candidates(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def load_vocabulary(llama, path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*ALPHABET, *WORDS, END])
    writer.add_token_types([gguf.TokenType.NORMAL] * (SIZE - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(SIZE - 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    params = llama.call("model_default_params", Params)
    memoryview(params).cast("B")[VOCAB_ONLY_BYTE] = True
    model = llama.call("model_load_from_file", c_void_p, bytes(path), params)
    return llama.call("model_get_vocab", c_void_p, model)


def stages(values, vocabulary):
    """Each stage's name in llama.cpp's interface, and its arguments."""
    v = {name: c_float(x) if isinstance(x, float) else x for name, x in values.items()}
    keep, texts = c_size_t(v["min_keep"]), [text.encode() for text in v["dry_sequence_breakers"]]
    penalties = v["repeat_penalty"], v["frequency_penalty"], v["presence_penalty"]
    dry = v["dry_multiplier"], v["dry_base"], v["dry_allowed_length"], v["dry_penalty_last_n"]
    return {
        "penalties": ("penalties", SIZE, v["repeat_last_n"], *penalties),
        "dry": ("dry", vocabulary, *dry, (c_char_p * len(texts))(*texts), c_size_t(len(texts))),
        "top_n_sigma": ("top_n_sigma", v["top_n_sigma"]),
        "top_k": ("top_k", v["top_k"]),
        "typ_p": ("typical", v["typical_p"], keep),
        "top_p": ("top_p", v["top_p"], keep),
        "min_p": ("min_p", v["min_p"], keep),
        "xtc": ("xtc", v["xtc_probability"], v["xtc_threshold"], keep, 0),
        "temperature": ("temp_ext", v["temperature"], v["dynatemp_range"], v["dynatemp_exponent"]),
        "infill": ("infill", vocabulary),
    }


def probabilities(llama, vocabulary, settings, history, logits):
    values = resolve_sampling(settings, {}, 4096)
    rows = np.zeros(SIZE, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    rows["id"], rows["logit"] = range(SIZE), logits
    candidates = Candidates(rows.ctypes.data, SIZE, -1, False)
    chain = map(stages(values, vocabulary).get, values["samplers"])
    for name, *arguments in [*chain, ("dist", 0)]:
        sampler = llama.call(f"sampler_init_{name}", c_void_p, *arguments)
        for token in history:
            llama.call("sampler_accept", None, sampler, token)
        llama.call("sampler_apply", None, sampler, ctypes.byref(candidates))
        llama.call("sampler_free", None, sampler)
    kept = rows[(candidates.data - rows.ctypes.data) // rows.itemsize :][: candidates.size]
    result = np.zeros(SIZE, np.float32)
    result[kept["id"]] = kept["p"]
    return result


def main():
    llama, logits = LlamaCpp(Path(sys.argv[1])), make_logits()
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = load_vocabulary(llama, Path(folder, "vocabulary.gguf"))
    found = {
        name: [
            probabilities(llama, vocabulary, case, *row)
            for row in zip(HISTORIES, logits, strict=True)
        ]
        for name, case in CASES.items()
    }
    np.savez_compressed(RECORDED, logits=logits, **found)


if __name__ == "__main__":
    main()
