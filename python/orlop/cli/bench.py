"""`orlop bench`: measured speed, beside the prediction and the hardware's limit."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import printable
from ..options.declare import option
from .options import Json, ModelSource, Planning
from .terminal import Meter


def bench(
    source: ModelSource,
    planning: Planning,
    prompt: int = option(4096, "-p --prompt", "Prompt tokens.", min=1),
    generated: int = option(256, "-n --gen", "Decode steps.", min=1),
    runs: int = option(3, "-r --runs", "Runs to take the median of.", min=1),
    profile: bool = option(
        False, "--profile", "Split a step into GPU, link, CPU, drive and waiting."
    ),
    as_json: Json = False,
) -> None:
    """Measure prefill and decode, beside the prediction and the hardware's limit."""
    from ..engine.benchmark import Size, benchmark

    job = planning.job()
    with Meter() as meter:
        model = source.open(meter, drafting=job.drafting)
        report = benchmark(model, job, Size(prompt, generated), runs, profile, meter)
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    from ..engine.time_split import PARTS
    from ..planner.explain import size

    yield (
        "{model}: {sequences} x ({prompt} in, {gen} out), {threads} threads, ".format(**report)
        + f"median of {len(report['runs'])}{', emulated' * report['emulated']}"
    )
    yield ""
    yield f"{'tokens/s':8}{'measured':>11}{'predicted':>11}{'error':>9}{'limit':>11}"
    for phase in ("prefill", "decode"):
        key = f"{phase}_tps"
        yield (
            f"{phase:8}{report[key]:11.1f}{report['predicted'][key]:11.1f}"
            f"{report['prediction_error'][key]:+9.0%}{report['limit'][key]:11.1f}"
        )
    yield ""
    if any(layer["experts_cached"] for layer in report["plan"]["layers"]):
        host_bytes = size(report["host_bytes_per_token"])
        yield f"Experts: {report['expert_hit_rate']:.1%} hits, {host_bytes} from the host per token"
    elif report["host_bytes_per_token"]:
        yield f"Weights and KV: {size(report['host_bytes_per_token'])} from the host per token"
    if disk := report["plan"]["disk"]:
        yield (
            f"Drive: {size(report['disk_bytes_per_token'])} per token in decode, and "
            f"{size(report['prefill_disk_bytes'])} for the prefill, at "
            f"{'an assumed ' * disk['assumed']}{disk['read_gbs']:.2g} GB/s"
        )
    peak, planned = size(report["peak_rss_bytes"]), size(report["plan"]["host"]["peak_bytes"])
    yield f"Loaded in {report['load_s']:.1f} s; peak memory {peak}, of {planned} planned"
    yield (
        "Host: {cores} cores, {free_gib:.1f} GiB free, reads {bandwidth_gbs:.1f} GB/s, "
        "weights {matvec_gbs:.1f} GB/s, {matmul_gflops:.0f} GFLOPS"
    ).format(**report["machine"]["host"])
    for gpu in report["machine"]["gpu"]:
        yield (
            "{name}: {free_gib:.1f} GiB free, reads {bandwidth_gbs:.0f} GB/s, "
            "link {link_gbs:.1f} GB/s, {tflops:.0f} TFLOPS"
        ).format(**gpu)
    for phase, split in report.get("time_split", {}).items():
        kernels = sorted(report["profile"][phase].items(), key=lambda item: -item[1])
        yield ""
        yield f"One {phase} step: {sum(split.values()) * 1e3:.3f} ms"
        parts = (part for part in split if part != "disk_s" or disk)
        yield from _shares({PARTS[part]: split[part] for part in parts})
        yield "Its kernels, each timed by itself:"
        yield from _shares(dict(kernels))


def _shares(times_s: dict[str, float]) -> Iterator[str]:
    total_s = sum(times_s.values())
    for name, seconds in times_s.items():
        yield f"  {name:40}{seconds * 1e3:10.3f} ms{seconds / (total_s or 1):7.1%}"
