"""Decode speed at evenly spaced depths of one sequence, which grows to fill the context."""

import time
from collections.abc import Iterator

from orlop.engine.benchmark import Bench, Size
from orlop.engine.engine import with_ratios
from orlop.loading import Job, Model, make_job_plan
from orlop.loading.start import start
from orlop.options.planning import RANDOM_SKEW
from orlop.planner.cost import CostModel
from orlop.progress import silent

WARM_UP_STEPS = 4
"""The first steps win back the slabs that a prompt borrowed."""


def context_sweep(model: Model, job: Job, points: int, steps: int) -> Iterator[dict[str, float]]:
    runtime, plan = start(model, job, make_job_plan(model, job), silent)
    try:
        context = min(plan.layout.settings.context, model.dry_run.program.trained_context)
        bench = Bench(model, plan, runtime, Size(0, steps))
        costs = CostModel(plan.layout, RANDOM_SKEW)
        for point in range(points + 1):
            decoded = runtime.length(0) + steps + WARM_UP_STEPS
            end = max(context * point // points, decoded + 1)
            if end > context:
                return
            prompt, began = bench.tokens(end - decoded), time.perf_counter()
            bench.prefill(0, prompt)
            prefill_s = time.perf_counter() - began
            bench.decode_s(list(bench.decode_steps(WARM_UP_STEPS)))
            decode_s = bench.decode_s(list(bench.decode_steps(steps)))
            stats = with_ratios(runtime.stats())
            yield {
                "depth": end,
                "decode_tps": steps / decode_s,
                "prefill_tps": len(prompt) / prefill_s,
                "host_bytes_per_token": stats["host_bytes_per_token"],
                "host_kv_bytes": sum(stats["host_kv_bytes"]),
                "predicted_decode_tps": 1 / sum(costs.decode(end - steps / 2).values()),
            }
    finally:
        runtime.close()
