"""Slot files. An input is two bytes of choices, and a file up to the end of its tokens.

The pages, the states and the checksum are made to suit whatever the header claims, so that a
mutation gets past those checks. What is restored is then computed on, and saved again.
"""

import hashlib
import random
import struct
import zlib
from array import array

from fuzz.common import near, refusing, tiny_file
from orlop.engine import load_engine
from orlop.engine.slot_file import HEADER
from orlop.errors import Error, FileError
from orlop.loading import Job, Model
from orlop.options import Serving
from orlop.planner import Constraints, Workload
from planner.samples import desktop, folder

KINDS = (("granitemoe", "q8_0"), ("gemma4-e", "f16"), ("falcon-h1", "f16"))
KINDS += (("qwen4exp-merged", "f16"),)
CONTEXT = 192
LARGEST_BODY_BYTES = 16 << 20
ENGINES = {}


def engine(index):
    if index not in ENGINES:
        preset, kv_type = KINDS[index]
        workload, model = Workload(CONTEXT, 2, kv_type, kv_type), Model.open(tiny_file(preset))
        job = Job(workload, Constraints(threads=1, chunk=64), desktop())
        ENGINES[index] = load_engine(model, job, serving=Serving(cache_ram_mib=16))
    return ENGINES[index]


def close():
    while ENGINES:
        ENGINES.popitem()[1].close()


def seeds():
    inputs, path = [], folder() / "seed.slot"
    for index in range(len(KINDS)):
        for length in (3, 70):
            engine(index).generate(range(length), max_tokens=2, temperature=0)
            for slot in (0, 1):
                engine(index).save_slot(slot, path).result()
                saved = path.read_bytes()
                *_, tokens, _, checkpoints = HEADER.unpack_from(saved)
                inputs.append(bytes([index, 0]) + saved[: HEADER.size + 4 * (tokens + checkpoints)])
    return inputs


def split(front):
    """The header's fields, the checkpoints' lengths and the tokens."""
    fields = list(HEADER.unpack_from(front.ljust(HEADER.size)))
    numbers = array("I", front[HEADER.size : len(front) // 4 * 4]).tolist()
    return fields, numbers[: fields[-1]], numbers[fields[-1] :]


def mutate(data, rng):
    fields, lengths, tokens = split(data[2:])
    match rng.randrange(5):
        case 0:
            tokens = [*tokens, *range(2 * CONTEXT)][: rng.randrange(CONTEXT + 3)]
        case 1:
            lengths = sorted({*lengths[rng.randrange(2) :], rng.randrange(len(tokens) + 2)})
        case 2:
            numbers = rng.choice((lengths, tokens))
            at = rng.randrange(len(numbers) + 1)
            numbers[at : at + 1] = [near(511, rng) % 2**32]
    fields[-3], fields[-1] = len(tokens), len(lengths)
    if rng.random() < 0.4:
        at = rng.choice((1, -3, -2, -2, -2, -1))
        fields[at] = near(fields[at], rng) % 2**32
    numbers = struct.pack(f"<{len(lengths) + len(tokens)}I", *lengths, *tokens)
    return data[:1].ljust(1) + rng.randbytes(1) + HEADER.pack(*fields) + numbers


def whole_file(llm, front, rng):
    fields, lengths, _ = split(front)
    sizes = llm._files.saved_bytes
    size_bytes = sum(sizes(fields[-3])) + sum(sizes(length)[1] for length in lengths)
    size_bytes = min(size_bytes, LARGEST_BODY_BYTES)
    fill = rng.choice((b"\0", b"\x2c", b"\xff", b"\0\x7c", rng.randbytes(4099)))
    content = front + (fill * (size_bytes // len(fill) + 1))[:size_bytes]
    content += hashlib.sha256(content).digest()
    return content[: rng.randrange(len(content))] if rng.random() < 0.03 else content


def check(data):
    """Returns whether the file was restored."""
    rng, llm = random.Random(zlib.crc32(data)), engine(data.ljust(1)[0] % len(KINDS))
    path, slot = folder() / "fuzzed.slot", rng.randrange(2)
    path.write_bytes(whole_file(llm, data[2:], rng))
    restored = None
    with refusing(FileError):
        restored = llm.restore_slot(slot, path).result()
    if restored is None:
        return False
    _, lengths, tokens = split(data[2:])
    assert restored.tokens == len(tokens)
    with refusing(Error):
        kept = rng.choice((len(tokens), *lengths, rng.randrange(len(tokens) + 1)))
        llm.generate([*tokens[:kept], 5], max_tokens=2, seed=0)
    if rng.random() < 0.2:
        llm.save_slot(slot, path).result()
        llm.restore_slot(1 - slot, path).result()
    assert llm.health() is None, llm.health()
    return True
