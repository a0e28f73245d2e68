"""Time parking and restoring a sequence whose pages are scattered over the pool.

    python bench/synth_gguf qwen3-8b qwen3-8b.gguf
    python bench/parking.py qwen3-8b.gguf

Two sequences grow in turns, so that their pages are mixed. One is saved to the host and emptied,
the other grows into the holes, and the first is restored into another slot. Its next logits must
equal, bit for bit, those from before it was parked.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from orlop import _core
from orlop._core import PAGE_TOKENS
from orlop.loading import Job, Model, make_job_plan
from orlop.loading.start import start
from orlop.planner import Constraints, Workload
from orlop.progress import silent
from orlop.runtime import Settings

T = TypeVar("T")
NEIGHBOUR_PAGES = 32


def timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def tokens_for(model: Model, size_bytes: float) -> int:
    """Not a whole number of pages."""
    costs = model.dry_run.layer_costs(Settings(PAGE_TOKENS))
    page_bytes = sum(cost.kv_bytes for cost in costs if not cost.window)
    if not page_bytes:
        sys.exit("the model's KV does not grow with the context; use another model")
    return max(round(size_bytes / page_bytes), 2) * PAGE_TOKENS - 27


def scatter(runtime: _core.Runtime, tokens: list[int], chunk: int) -> None:
    """Sequence 1 takes a page after each piece of sequence 0, and starts afresh when it is full."""
    piece = chunk - PAGE_TOKENS
    for first in range(0, len(tokens), piece):
        if runtime.length(1) == NEIGHBOUR_PAGES * PAGE_TOKENS:
            runtime.truncate(1, 0)
        runtime.submit([(0, tokens[first : first + piece], 0), (1, tokens[:PAGE_TOKENS], 0)])


def next_logits(runtime: _core.Runtime, sequence: int) -> bytes:
    runtime.submit([(sequence, [7], 1)])
    return runtime.logits().tobytes()


def park(runtime: _core.Runtime, sequence: int) -> tuple[_core.Saved, _core.Saved]:
    pages, state = runtime.save_pages(sequence), runtime.save_state(sequence)
    assert pages is not None and state is not None
    runtime.truncate(sequence, 0)
    return pages, state


def measure(runtime: _core.Runtime, tokens: list[int], runs: int, cold: bool) -> dict[str, Any]:
    size_bytes = sum(runtime.saved_bytes(len(tokens)))
    runtime.open_store(2 * size_bytes + (64 << 20))
    began = time.perf_counter()
    while not cold and runtime.prepare_store(size_bytes + (8 << 20)):
        pass
    prepare_s = time.perf_counter() - began

    _, share_s = timed(lambda: runtime.share(0, 2, len(tokens), None))
    expected = next_logits(runtime, 2)
    runtime.truncate(2, 0)
    parks, restores, sequence = [], [], 0
    for _ in range(runs):
        (pages, state), seconds = timed(partial(park, runtime, sequence))
        parks.append(seconds)
        # Overwrite some of what it left, so that a restore that copies nothing cannot pass.
        runtime.truncate(1, 0)
        for _ in range(NEIGHBOUR_PAGES):
            runtime.submit([(1, tokens[-PAGE_TOKENS:], 0)])
        sequence = 2 - sequence
        restores.append(timed(partial(runtime.restore, sequence, tokens, pages, state))[1])
        del pages, state
    return {
        "tokens": len(tokens),
        "size_bytes": size_bytes,
        "prepare_s": prepare_s,
        "share_s": share_s,
        "park_s": parks,
        "restore_s": restores,
        "park_gbs": size_bytes / statistics.median(parks) / 1e9,
        "restore_gbs": size_bytes / statistics.median(restores) / 1e9,
        "equal_logits": next_logits(runtime, sequence) == expected,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--gb", type=float, default=2.8, help="the sequence's size")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="do not prepare the host memory")
    parser.add_argument("--inexact", action="store_true", help="fill the pool faster")
    arguments = parser.parse_args()

    model = Model.open(arguments.model)
    count = tokens_for(model, arguments.gb * 1e9)
    context = count + (NEIGHBOUR_PAGES + 2) * PAGE_TOKENS
    context += max(cache.window for cache in model.dry_run.program.caches)
    job = Job(Workload(context, sequences=3, exact=not arguments.inexact), Constraints(chunk=256))
    runtime, plan = start(model, job, make_job_plan(model, job), silent)
    try:
        chunk = plan.layout.settings.chunk
        if chunk <= PAGE_TOKENS:
            sys.exit(f"the plan's chunk is only {chunk} tokens; use a smaller --gb")
        vocabulary = model.dry_run.program.vocabulary
        tokens = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
        _, fill_s = timed(lambda: scatter(runtime, tokens, chunk))
        result = {"fill_s": fill_s, **measure(runtime, tokens, arguments.runs, arguments.cold)}
    finally:
        runtime.close()
    devices = [part.stage.device.kind for part in plan.layout.parts]
    print(json.dumps({"devices": devices, **result}))
    sys.exit(not result["equal_logits"])


if __name__ == "__main__":
    main()
