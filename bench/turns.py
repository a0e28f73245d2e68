"""Run all T rows in one load, and time the prompts between them to find any step in the curve."""

import argparse
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from orlop.engine.benchmark import Bench, Size, measure
from orlop.loading import Job, Model, make_job_plan
from orlop.loading.start import start
from orlop.machine import read_rig
from orlop.machine.probe import probe
from orlop.planner import Constraints, Workload
from orlop.progress import silent
from rows import TINY_RIG, TURN, TURN_PROMPTS, model_for, record

RUNS = 3
LADDER = [round(4096 * 0.8**step) for step in range(23, -1, -1)]
"""Each prompt is a fifth shorter than the next."""


def run_all(path: Path, tiny: bool, out: Path | None) -> None:
    model, machine = Model.open(path), read_rig(TINY_RIG) if tiny else probe(TURN.threads)
    workload, limits = Workload(TURN.number("-c")), Constraints(threads=TURN.threads)
    job = Job(workload, limits, TURN.paced(machine), emulated=True)
    runtime, plan = start(model, job, make_job_plan(model, job), silent)

    def run(prompt: int, generated: int) -> dict[str, Any]:
        bench = Bench(model, plan, runtime, Size(prompt, generated))
        # With one seed, each prompt would find its experts cached by the one before.
        bench.random = np.random.default_rng(prompt)
        return measure(model, plan, bench, RUNS, False, silent)

    try:
        for prompt in TURN_PROMPTS[:2] if tiny else TURN_PROMPTS:
            record(f"T{prompt}", run(prompt, 4 if tiny else TURN.generated), out)
        ladder = LADDER[:2] if tiny else LADDER
        # Each point finds the cache as a slightly shorter prompt left it, the first one too.
        run(round(ladder[0] * 0.8), 8)
        times = {prompt: prompt / run(prompt, 8)["prefill_tps"] for prompt in ladder}
    finally:
        runtime.close()
    for short, long in pairwise(ladder):
        ratio = times[long] / times[short]
        print(f"{long} tokens: {times[long]:.3f} s, {ratio:.2f} times the one before")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    (TURN.tiny() if args.tiny else TURN).enter()
    run_all(model_for(TURN, args.models, *["--tiny"] * args.tiny), args.tiny, args.json)


if __name__ == "__main__":
    main()
