"""Measures the time and the memory that it takes to refuse a GGUF header that lies.

Each lie is told by a hollow synthetic model whose header is otherwise sound and close to every
limit, so the reader has done all the work that it can be made to do. `orlop.load` is called in a
fresh process. Time is the call's, after imports, and memory is the whole process's peak.
"""

import argparse
import json
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orlop.files import header as limits
from orlop.files.model import MAX_PARTS
from orlop.models.graph import MAX_LAYERS
from synth_gguf.families import tables
from synth_gguf.raw import ARRAY, STRING, RawHeader, string, write_hollow
from synth_gguf.write import write_table

MAX_S, MAX_MIB = 1.0, 200
TOKENS, TYPES, MERGES = (f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges"))
INT32, FLOAT64 = 5, 12
MEASURE = """
import json, re, sys, time
import orlop, orlop.engine
began, cause = (time.perf_counter(), time.process_time()), None
try:
    orlop.load(sys.argv[1], context=256, emulate=sys.argv[2]).close()
except orlop.Error as error:
    cause = str(error)
spent = time.perf_counter() - began[0], time.process_time() - began[1]
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([cause, *spent, peak_kib / 1024]))
"""
RIG = "[host]\nfree_gib = 64\ncores = 2\nbandwidth_gbs = 40\n"


class Size(NamedTuple):
    tokens: int
    layers: int
    tensors: int
    keys: int
    parts: int


LARGEST = Size(
    limits.MAX_STRINGS // 2 - 64, MAX_LAYERS, limits.MAX_TENSORS, limits.MAX_KEYS, MAX_PARTS
)


class Lie(NamedTuple):
    name: str
    cause: str
    """What the refusal must say."""
    write: Callable[[], Path]


def array(kind: int, count: int, items: bytes = b"") -> bytes:
    return struct.pack("<IIQ", ARRAY, kind, count) + items


def sound_header(folder: Path, size: Size) -> RawHeader:
    write_table(folder / "tiny.gguf", "liar", tables()["granitemoe"], seed=0, hollow=True)
    tiny = RawHeader.read(folder / "tiny.gguf")
    tensors = {name: each for name, each in tiny.tensors.items() if not name.startswith("blk.")}
    tensors["token_embd.weight"] = ("F16", (size.tokens, 128))
    for layer in range(size.layers):
        tensors |= {
            name.replace("blk.0.", f"blk.{layer}."): each
            for name, each in tiny.tensors.items()
            if name.startswith("blk.0.")
        }
    # An encoder's tensors are read and then skipped.
    tensors |= {f"v.{n}": ("F32", (8,)) for n in range(size.tensors - len(tensors))}
    # One such character makes Python store all of a string in four bytes each.
    words = array(STRING, size.tokens, string("\U0001f600" + "a" * 16) * size.tokens)
    metadata = tiny.metadata | {"granitemoe.block_count": size.layers, TOKENS: words, MERGES: words}
    metadata[TYPES] = array(INT32, size.tokens, struct.pack("<i", 1) * size.tokens)
    spare_keys = size.keys - len(metadata) - 2 * size.parts - 1
    return RawHeader(metadata | {f"general.{n}": "a" * 100 for n in range(spare_keys)}, tensors)


def lies(folder: Path, size: Size) -> Iterator[Lie]:
    sound, path = sound_header(folder, size), folder / "liar.gguf"
    last = f"blk.{size.layers - 1}."

    def encode(keys: dict[str, Any], tensors: dict[str, Any]) -> bytes:
        return RawHeader(sound.metadata | keys, sound.tensors | tensors).encode()

    def key(name: str, value: Any) -> Callable[[], Path]:
        return lambda: write_hollow(path, encode({name: value}, {}))

    def shape(name: str, *sizes: int) -> Callable[[], Path]:
        return lambda: write_hollow(path, encode({}, {name: ("F32", sizes)}))

    def number(at: int, value: int) -> Callable[[], Path]:
        def write() -> Path:
            data = bytearray(sound.encode())
            struct.pack_into("<Q", data, at, value)
            return write_hollow(path, bytes(data))

        return write

    def cut() -> Path:
        return write_hollow(path, data := sound.encode(), len(data) + 4096)

    def parts() -> Path:
        names = [folder / f"liar-{n + 1:05}-of-{size.parts:05}.gguf" for n in range(size.parts)]
        for index, name in enumerate(names):
            keys = {"split.no": index, "split.count": size.parts}
            first = {**keys, "split.tensors.count": 1}
            write_hollow(name, RawHeader(keys, {}).encode() if index else encode(first, {}))
        return names[0]

    def each_layer(usual: int, false: int) -> list[int]:
        return [usual] * (size.layers - 1) + [false]

    long_text = struct.pack("<I", STRING) + string("\U0001f600" + "a" * limits.MAX_PLAIN_BYTES)
    floats = array(FLOAT64, size.tokens, bytes(8 * size.tokens))
    yield from (
        Lie("count of tensors", "claims", number(8, 1 << 60)),
        Lie("count of keys", "claims", number(16, 1 << 60)),
        Lie("length of a name", "claims", number(24, 1 << 32)),
        Lie("length of a string", "claims", key("last", struct.pack("<IQ", STRING, 1 << 32))),
        Lie("count of strings", "claims", key("last", array(STRING, limits.MAX_STRINGS))),
        Lie("count of numbers", "claims", key("last", array(FLOAT64, 1 << 32))),
        Lie("a very long value", "claim over", key("last", long_text)),
        Lie("alignment", "not aligned", key("general.alignment", 1 << 31)),
        Lie("an offset inside a tensor", "overlap", number(-8, 0)),
        Lie("an offset past the end", "cut short", number(-8, 1 << 62)),
        Lie("a cut file", "cut short", cut),
        Lie("count of parts", "99999 parts", key("split.count", 99999)),
        Lie("count of tensors in all parts", "do not add up", parts),
        Lie("a shape that overflows", "overlap", shape("v.0", 1 << 47, 1 << 47)),
        Lie("the last layer's shape", "has the shape", shape(last + "attn_q.weight", 128, 160)),
        Lie("the last layer's rows", "disagree", shape(last + "attn_k.weight", 96, 128)),
        Lie("rows of embeddings", "lists", shape("token_embd.weight", 512, 128)),
        Lie("count of layers", "block_count", key("granitemoe.block_count", (1 << 31) - 1)),
        Lie("width", "has the shape", key("granitemoe.embedding_length", 1 << 30)),
        Lie("size of a head", "rope", key("granitemoe.attention.key_length", 1 << 30)),
        Lie(
            "count of heads",
            "disagree",
            key("granitemoe.attention.head_count_kv", each_layer(1, 3)),
        ),
        Lie("count of experts", "experts", key("granitemoe.expert_used_count", each_layer(3, 9))),
        Lie("count of token types", "shorter", key(TYPES, [1])),
        Lie("type of merges", "wrong type", key(MERGES, floats)),
    )


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| False | Wall s | CPU s | Peak MiB | |\n|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory(prefix="orlop-lies-") as name:
        (rig := Path(name, "rig.toml")).write_text(RIG)
        for lie in lies(Path(name), LARGEST):
            command = [sys.executable, "-c", MEASURE, str(lie.write()), str(rig)]
            output = subprocess.check_output(command, env=os.environ | {"ORLOP_CACHE": name})
            cause, wall_s, cpu_s, peak_mib = json.loads(output)
            # CPU time decides, so that a busy machine gives no false alarm.
            verdict = "refused" if cpu_s < MAX_S and peak_mib < MAX_MIB else "OVER THE TARGET"
            verdict = verdict if lie.cause in (cause or "") else f"WRONG ANSWER: {cause}"
            missed |= verdict != "refused"
            figures = f"{wall_s:.2f} | {cpu_s:.2f} | {peak_mib:.0f}"
            print(f"| {lie.name} | {figures} | {verdict} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
