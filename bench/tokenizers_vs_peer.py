"""Compare orlop's token ids with llama.cpp's, and time loading and worst-case texts.

Usage: tokenizers_vs_peer.py LLAMA_TOKENIZE GGUF [GGUF ...] [--speed] [--every-pre]
"""

import argparse
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf

from orlop.errors import UnsupportedError
from orlop.files import open_model
from orlop.text import Tokenizer
from orlop.text.pretokenizers import PRE_TOKENIZERS

MILLION = 1_000_000
PHRASES = [
    "Hello, world!", "I'm sure they'LL say it's DON'T", "naïve café, Äpfel, ÉCOLE, éBook",
    "e\u0301", "你好世界。", "こんにちは、カタカナ", "한국어 문장", "Привет, мир",
    "مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดี", "🙂", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "1",
    "1234567", "3.14", "½²", " ", "  ", " " * 9, " " * 70, "\t", "\n", "\n\n", "\r\n", "\n" * 40,
    " \n ", "\u00a0", "\u3000", "\u2581", "\x04", "'", "camelCaseHTTPServer",
    "def f(x):\n    return x**2", "<b>a</b> </s>", "https://a.b/c?d=1", "...", "$+~^|`", "<|",
    "|>",
]  # fmt: skip


def sample(tokenizer: Tokenizer) -> str:
    """The phrases one to a line, then mixed at random with the vocabulary's own tokens."""
    rng = random.Random(0)
    controls = list(tokenizer.controls)[:200] or [""]
    pieces = [phrase + "\n" for phrase in PHRASES]
    for _ in range(2000):
        pieces += rng.choices(PHRASES, k=3)
        pieces.append(tokenizer.decode([rng.randrange(len(tokenizer))]).replace("\0", ""))
        if rng.random() < 0.1:
            pieces.append(rng.choice(controls))
    return "".join(pieces)


def compare(peer: Path, model: Path, tokenizer: Tokenizer) -> bool:
    text = sample(tokenizer)
    command = [peer, "-m", model, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    result = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True)
    if result.returncode:
        print(f"{model.name}: the peer cannot tokenize with it")
        return True
    theirs, ours = json.loads(result.stdout), tokenizer.encode(text)
    if ours == theirs:
        print(f"{model.name}: all {len(ours)} ids are equal")
        return True
    at = next(i for i, (a, b) in enumerate(zip([*ours, -1], [*theirs, -2], strict=False)) if a != b)
    print(f"{model.name}: the ids differ at {at}")
    for name, ids in (("orlop", ours), ("peer", theirs)):
        print(f"  {name}: {[tokenizer.token_bytes(token) for token in ids[max(at - 3, 0) :][:8]]}")
    return False


def worst_cases(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    for unit in ("a", "A", " ", "\n", " \n", "\t ", "7", "<", "!", "漢", "🙂", "\u0301", "ab "):
        yield f"only {unit!r}", (unit * MILLION)[: MILLION - 1] + "x"
    yield "one random word", "".join(rng.choices(string.ascii_lowercase, k=MILLION))
    yield "random ASCII", "".join(rng.choices(string.printable, k=MILLION))
    yield "random Unicode", "".join(map(chr, rng.choices(range(0x20, 0xD800), k=MILLION)))
    tokens = tokenizer.decode(rng.choices(range(len(tokenizer)), k=MILLION // 2))
    yield "random tokens", tokens[:MILLION]
    yield "random tokens as one word", "".join(tokens.split())[:MILLION]
    yield "control tokens", ((next(iter(tokenizer.controls), "") + "a") * MILLION)[:MILLION]


def time_worst_cases(tokenizer: Tokenizer) -> None:
    seconds = {}
    for name, text in worst_cases(tokenizer):
        start = time.process_time()
        tokenizer.encode(text)
        seconds[name] = time.process_time() - start
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:3]
    print("  a million characters:", ", ".join(f"{seconds[n]:.2f} s ({n})" for n in slowest))


def relabelled(model: Path, folder: Path) -> Iterator[Path]:
    """Copy a byte-level vocabulary under one name of each pre-tokenizer family."""
    metadata = open_model(model).metadata
    names = {family: name for name, family in reversed(PRE_TOKENIZERS.items())}
    for name in names.values():
        path = folder / f"{model.stem}-as-{name}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        for key in ("tokens", "token_type", "merges"):
            writer.add_array(f"tokenizer.ggml.{key}", metadata[f"tokenizer.ggml.{key}"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        yield path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", type=Path, help="llama.cpp's llama-tokenize program")
    parser.add_argument("models", type=Path, nargs="+", metavar="gguf")
    parser.add_argument("--speed", action="store_true", help="print processor times too")
    parser.add_argument(
        "--every-pre", action="store_true", help="try each vocabulary with every pre-tokenizer"
    )
    args = parser.parse_args()
    equal = True
    with tempfile.TemporaryDirectory() as folder:
        for given in args.models:
            for model in relabelled(given, Path(folder)) if args.every_pre else [given]:
                start = time.process_time()
                try:
                    tokenizer = Tokenizer.load(model)
                except UnsupportedError as error:
                    print(error)
                    continue
                load_s = time.process_time() - start
                equal &= compare(args.peer, model, tokenizer)
                if args.speed:
                    print(f"  {len(tokenizer)} tokens load in {load_s:.2f} s")
                    time_worst_cases(tokenizer)
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
