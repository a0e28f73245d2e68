"""GGUF headers, on through the Program, the dry run and the tokenizer. Some are loaded and run.

An input is a header. Its hash decides where the file ends, and what the weights are.
"""

import os
import random
import re
import warnings
import zlib
from functools import cache
from pathlib import Path

from fuzz.common import near, odd, refusing
from orlop import models
from orlop.engine import load_engine
from orlop.errors import Error, FileError, PlanError, UnsupportedError
from orlop.files import open_model
from orlop.loading import Job, Model, make_job_plan
from orlop.options import Serving
from orlop.planner import Constraints, Workload
from orlop.runtime import Cpu, DryRun, Settings, Stage, Virtual
from orlop.text import Tokenizer
from planner.samples import card, desktop, folder
from synth_gguf.families import tables
from synth_gguf.models import PRESETS, shrink
from synth_gguf.raw import TYPE_IDS, RawHeader, write_hollow
from synth_gguf.write import write_model, write_table

LARGEST_LOAD_BYTES = 32 << 20
TEXT = "Hi  there,\n<|im_start|>é 中 123<|im_end|>"
ARCHITECTURES = (*models.ARCHITECTURES, "gptoss", "glm4moelite", "nemotron_h_omni")
WORDS = ("llama", "gemma4", "gpt2", "yarn", "linear", "none", "qwen2", "<0x00>", " ", "\0", "</s>")
TOKENIZER_KEYS = ("scores", "unknown_token_id", "eos_token_ids", "suppress_tokens", "eot_token_id")
OTHER_KEYS = (
    *("general.alignment", "general.type", "general.sampling.temp", "general.sampling.top_k"),
    *("split.count", "split.no", "tokenizer.chat_template.tool_use"),
    *(f"tokenizer.ggml.{key}" for key in TOKENIZER_KEYS),
)


@cache
def seeds():
    path, headers = folder() / "seed.gguf", []
    for name, table in tables().items():
        write_table(path, name, table, seed=0, hollow=True)
        headers.append(RawHeader.read(path).encode())
    for name, model in PRESETS.items():
        write_model(path, name, shrink(model), skewed=False, seed=0, hollow=True)
        headers.append(RawHeader.read(path).encode())
    return headers


@cache
def names():
    """The keys and tensors that the architectures ask for, found in their source."""
    source = "".join(path.read_text() for path in sorted(Path(models.__file__).parent.glob("*.py")))
    keys = re.findall(r'(?:count|number|flag|text)\("([\w.]+)"', source)
    tensors = re.findall(r'"((?:attn|ffn|ssm|exp|output|rope|per_layer)_[\w.]+)"', source)
    return sorted(set(keys)), sorted(set(tensors))


def change_key(header, rng):
    keys = header.metadata
    own = f"{keys.get('general.architecture')}.{rng.choice(names()[0])}"
    key = rng.choice((rng.choice([*keys, own]), rng.choice([*keys, own]), own))
    key = rng.choice(OTHER_KEYS) if rng.random() < 0.1 else key
    old = keys.pop(key, 1)
    if isinstance(old, list) and old and rng.random() < 0.8:
        at = rng.randrange(len(old))
        item = rng.choice((*WORDS, "", old[0])) if isinstance(old[0], str) else near(2, rng)
        old[at : rng.choice((at, at + 1, at + 1, None))] = [item]
        keys[key] = old
    elif isinstance(old, str) and rng.random() < 0.7:
        keys[key] = rng.choice(WORDS)
    elif rng.random() < 0.9:
        keys[key] = odd(0 if isinstance(old, list) else old, rng)


def change_tensor(header, rng):
    tensors = header.tensors
    name = rng.choice([*tensors, "output.weight"])
    kind, shape = tensors.pop(name, ("F32", (32,)))
    at = rng.randrange(len(shape))
    other = f"blk.{rng.randrange(3)}.{rng.choice(names()[1])}{rng.choice(('.weight', '.bias'))}"
    resized = (*shape[:at], near(shape[at], rng), *shape[at + 1 :])
    shapes = (resized, resized, shape[1:], (1, *shape), (*shape, 1), shape[::-1])
    tensors |= rng.choice([
        {},
        {other: (kind, shape)},
        {name: (kind, shape), other: ("F32", shape[at:][:1])},
        {name: (rng.choice(list(TYPE_IDS)), shape)},
        *({name: (kind, each or (1,))} for each in shapes),
    ])  # fmt: skip


def change_size_everywhere(header, rng):
    """The model may well stay consistent, so that kernels meet sizes that no real one has."""
    sizes = sorted({size for _, shape in header.tensors.values() for size in shape} | {1})
    old = rng.choice(sizes)
    new, multiples = near(old, rng), rng.random() < 0.5

    def changed(size):
        follows = type(size) is int and (size == old or (multiples and size % (old or 1) == 0))
        return size * new // (old or 1) if follows else size

    floats = rng.random() < 0.5
    for name, (kind, shape) in header.tensors.items():
        header.tensors[name] = ("F32" if floats else kind, tuple(map(changed, shape)))
    for key, each in header.metadata.items():
        header.metadata[key] = changed(each)


def change_architecture(header, rng):
    old, new = f"{header.metadata.get('general.architecture')}.", rng.choice(ARCHITECTURES)
    header.metadata = {key.replace(old, f"{new}."): each for key, each in header.metadata.items()}
    header.metadata["general.architecture"] = new


def mutate(data, rng):
    try:
        header = RawHeader.read(write_hollow(folder() / "parent.gguf", data))
    except Error:
        return mutate(rng.choice(seeds()), rng)
    changes = (change_key, change_tensor, change_size_everywhere, change_architecture)
    for change in rng.choices(changes, (10, 5, 4, 1), k=rng.choice((1, 1, 1, 2, 3))):
        change(header, rng)
    data = bytearray(header.encode())
    if rng.random() < 0.1:
        at = rng.choice((rng.randrange(600), len(data) - rng.randrange(600))) % len(data)
        data[at : at + 8] = near(0, rng).to_bytes(8, "little")
    return bytes(data)


def check(data):
    """Returns how far the file got."""
    rng, path, reached = random.Random(zlib.crc32(data)), folder() / "fuzzed.gguf", "header"
    write_hollow(path, data, rng.randrange(len(data) + 64) if rng.random() < 0.03 else 1 << 40)
    with warnings.catch_warnings(action="error"), refusing(FileError, UnsupportedError, PlanError):
        file, reached = open_model(path), "program"
        model, reached = Model(file, DryRun(models.build(file))), "dry run"
        settings, layers = Settings(256, chunk=32), (0, len(model.dry_run.program.layers))
        model.dry_run.layer_costs(settings)
        model.dry_run.sizes(settings, Stage(rng.choice((Cpu(), Virtual())), layers))
        reached = "tokenizer"
        tokenizer = Tokenizer.from_file(file)
        tokenizer.decode([*tokenizer.encode(TEXT), *range(0, len(tokenizer), 50)])
        reached = "plan"
        if rng.random() < 0.05:
            make_job_plan(model, Job(Workload(256), Constraints(), desktop(card(1)))).to_dict()
        end = max(tensor.offset + tensor.nbytes for tensor in file.tensors.values())
        if end < LARGEST_LOAD_BYTES and rng.random() < 0.4:
            reached = run(model, end, rng)
    return reached


def run(model, end, rng):
    """The file ends with its last tensor, so that reading beyond it can fault."""
    path = model.file.paths[0]
    os.truncate(path, end)
    if fill := rng.choice((b"", b"\x11", b"\xff", rng.randbytes(4099))):
        with path.open("r+b") as file:
            start = file.seek(min(tensor.offset for tensor in model.file.tensors.values()))
            file.write((fill * (end // len(fill) + 1))[: end - start])
    workload = Workload(128, exact=rng.random() < 0.3)
    job = Job(workload, Constraints(threads=1, chunk=32), desktop(host_gib=2))
    model = Model.open(path)  # a file that has changed since it was opened is not loaded
    with load_engine(model, job, serving=Serving(cache_ram_mib=0)) as llm:
        last = model.dry_run.program.vocabulary - 1
        with refusing(Error):
            llm.generate([last, 0] * rng.choice((1, 2, 20)), max_tokens=2, seed=0)
        with refusing(Error):
            llm.chat([{"role": "user", "content": TEXT}], max_tokens=1, seed=0)
        assert llm.health() is None, llm.health()
    return "step"
