"""Compare what decode reads from the drive with an offline replay of the same routing.

The replay has one cache as large as VRAM and host memory together, which evicts the expert with the
lowest decayed count and never reads ahead. It starts with what memory held during the prompt.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orlop.engine.benchmark import Bench, Size
from orlop.loading import Job, Model, make_job_plan
from orlop.loading.start import start
from orlop.options import Constraints, Workload
from orlop.progress import silent

QUICK_DECAY, SLOW_DECAY, SLOW_WEIGHT = 0.93, 0.998, 0.15
"""The policy of rust/core/src/memory/expert_cache.rs."""


def replayed_reads(
    trace: list[NDArray[np.bool_]], counts: NDArray[np.float64], held: int, slots: int
) -> int:
    """`trace` has each step's picks, by layer and expert. `counts` are the slow ones before it."""
    slow, quick, cached = counts.copy(), np.zeros_like(counts), np.zeros(counts.shape, bool)
    cached.flat[np.argsort(-counts, axis=None)[:held]] = True
    reads = 0
    for picks in trace:
        quick, slow = quick * QUICK_DECAY + picks, slow * SLOW_DECAY + picks
        reads += int((picks & ~cached).sum())
        cached |= picks
        if (excess := int(cached.sum()) - slots) > 0:
            worth = np.where(cached, quick + SLOW_WEIGHT * slow, np.inf)
            cached.flat[np.argpartition(worth, excess, axis=None)[:excess]] = False
    return reads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--emulate", type=Path, help="a rig that is short of host memory")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--gen", type=int, default=256)
    args = parser.parse_args()
    model, workload = Model.open(args.model), Workload(args.prompt + args.gen)
    job = Job.from_files(workload, Constraints(threads=args.threads), emulate=args.emulate)
    runtime, plan = start(model, job, make_job_plan(model, job), silent)
    bench = Bench(model, plan, runtime, Size(args.prompt, args.gen))

    def counts() -> NDArray[np.float64]:
        return np.array([row for row in runtime.popularity() if row])

    # The first run only warms the caches up.
    bench.run()
    runtime.truncate(0, 0)
    runtime.reset_stats()
    bench.prefill(0, bench.tokens(args.prompt))
    prompt_bytes, first = runtime.stats()["disk_bytes"], counts()
    runtime.reset_stats()
    trace, before, decode_s = [], first, 0.0
    for step in bench.decode_steps(args.gen):
        began = time.perf_counter()
        runtime.submit(step)
        decode_s += time.perf_counter() - began
        # A pick adds one to its expert's count, which otherwise only decays.
        trace.append((after := counts()) > before * SLOW_DECAY + 0.5)
        before = after
    stats = runtime.stats()
    runtime.close()

    expert_bytes = sum(part.sizes.experts_bytes for part in plan.layout.parts) / first.size
    slots = (stats["arena_bytes"] + sum(stats["expert_cache_bytes"])) / expert_bytes
    held = first.size - prompt_bytes / expert_bytes
    replayed_bytes = replayed_reads(trace, first, round(held), round(slots)) * expert_bytes
    result = {
        "decode_tps": args.gen / decode_s,
        "disk_bytes_per_token": stats["disk_bytes"] / args.gen,
        "replayed_bytes_per_token": replayed_bytes / args.gen,
        "recall": stats["predicted_hits"] / max(stats["predicted_experts"], 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
