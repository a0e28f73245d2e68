"""Serve a usual job and one ten times as large, and compare the server's time and memory.

The model is tiny and synthetic, so that orlop's own work shows. Each size gets a fresh server on
the CPU. A conversation is sent, and then again with each further turn. The first turn is not
judged, because attention over a new prompt is quadratic in any engine.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from rows import ROWS, model_for
from served import CHAT, Json, Server

FACTOR = 10
MAX_GROWTH = 1.2 * FACTOR
"""It leaves a fifth for noise."""
CONTEXT = 262144
TURNS = 5


@dataclass(frozen=True)
class Load:
    system_tokens: int = 100
    messages: int = 2
    tools: int = 0
    slots: int = 1


USUAL = {"system_tokens": 10000, "messages": 100, "tools": 20, "slots": 4}


def tool(index: int) -> Json:
    fields = {name: {"type": "string", "description": f"The {name}."} for name in ("path", "text")}
    parameters = {"type": "object", "properties": fields, "required": ["path"]}
    return {"type": "function", "function": {"name": f"tool_{index}", "parameters": parameters}}


def conversation(server: Server, load: Load, rng: random.Random) -> Json:
    messages = [{"role": "system", "content": server.filler(load.system_tokens, rng)}]
    for index in range(load.messages):
        messages.append({"role": ("user", "assistant")[index % 2], "content": f"Line {index}."})
    tools = [tool(index) for index in range(load.tools)]
    return {"messages": messages, "tools": tools, "max_tokens": 16, "seed": 0}


def measure(model: Path, load: Load) -> tuple[float, float, float]:
    """Seconds for the first turn and for a later one, and the process's peak memory."""
    trained = f"qwen35.context_length=int:{CONTEXT}"
    flags = ["-dev", "none", "-c", CONTEXT, "-np", load.slots, "--override-kv", trained]
    # Drafts from synthetic text would only add noise.
    flags += ["--spec-type", "none"]
    with Server(model, *flags, timeout_s=1200) as server, ThreadPoolExecutor(load.slots) as clients:
        rng, times_s = random.Random(0), []
        bodies = [conversation(server, load, rng) for _ in range(load.slots)]
        for turn in range(1 + TURNS):
            for body in bodies:
                body["messages"].append({"role": "user", "content": f"Turn {turn}."})
            began = time.perf_counter()
            list(clients.map(lambda body: server.call(CHAT, body), bodies))
            times_s.append(time.perf_counter() - began)
            for body in bodies:
                body["messages"].append({"role": "assistant", "content": "Done."})
        return times_s[0], statistics.median(times_s[1:]), server.memory_bytes("VmHWM") / (1 << 20)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Ten times the | Usual | First turn, s | Later turn, s | Peak, MiB |")
    print("|---|---|---|---|---|")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(ROWS["R3"], Path(folder), "--tiny")
        for name, count in USUAL.items():
            usual, large = (
                measure(model, replace(Load(), **{name: count * n})) for n in (1, FACTOR)
            )
            met &= all(
                new <= MAX_GROWTH * old for old, new in zip(usual[1:], large[1:], strict=True)
            )
            cells = (f"{old:.3g} to {new:.3g}" for old, new in zip(usual, large, strict=True))
            print(f"| {name.replace('_', ' ')} | {count} | {' | '.join(cells)} |", flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
