"""Benchmark a rig of one or more GPUs. Writes results.json, results.md and SVG plots to --out.

Sweeps:
  cards     each card alone against all of them, beside llama.cpp with --peer
  split     the split point between the two cards that hold most, around the planner's pick
  kv        --kv-gpu-layers, with the slowest link first and with the cards taking turns
  context   decode speed as one sequence grows, in one load
  fact      whether a real model finds a fact planted where its KV is on the host
"""

import argparse
import json
import logging
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from context_sweep import context_sweep
from orlop.cli.charts import line_chart
from orlop.engine import load_engine
from orlop.engine.benchmark import Size, benchmark
from orlop.errors import Error, PlanError
from orlop.loading import Job, Model, make_job_plan
from orlop.machine import Machine, probe, rig_tables
from orlop.options.planning import RANDOM_SKEW
from orlop.planner import Constraints, Plan, Workload, explain
from orlop.progress import silent
from orlop.runtime import Cuda
from peer import DEFAULT_FLAGS, last_words, peer_speeds

Row = dict[str, Any]

DEFAULT_SWEEPS = ("cards", "split", "kv", "fact")
FACT, QUESTION = (
    "The cat of the lighthouse keeper is called {}. ",
    "The cat of the lighthouse keeper is called",
)
NAMES = ("Marmalade", "Barnaby", "Pumpkin")
FILLER = (
    "The ferry left at dawn. ",
    "Rain fell on the harbour for a while. ",
    "The baker opened his shop. ",
    "Fishermen mended their nets by the wall. ",
    "A cart went up the hill. ",
)


def as_played(rig: Machine, player: Machine) -> Machine:
    """An emulation imitates capacities and links. All other rates are those of its player."""
    card = max(player.gpus, key=lambda gpu: gpu.free_bytes)
    gpus = (
        replace(gpu, bandwidth_gbs=card.bandwidth_gbs, tflops=card.tflops, arch=card.arch)
        for gpu in rig.gpus
    )
    host = replace(
        player.host, free_bytes=rig.host.free_bytes, pin_limit_bytes=rig.host.pin_limit_bytes
    )
    return replace(rig, host=host, gpus=tuple(gpus))


class Rig:
    """The planner is told of the very machine and request that are measured."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = Model.open(args.model)
        self.size = Size(args.prompt, args.gen).within(self.model.dry_run.program.trained_context)
        context = args.context or self.size.prompt + self.size.generated
        limits = Constraints(threads=args.threads, cpu_share=not args.no_cpu_share)
        workload = Workload(context, prompt_tokens=self.size.prompt, skew=RANDOM_SKEW)
        self.job = Job.from_files(workload, limits, emulate=args.emulate)
        if (rig := self.job.rig) and any(type(it.device) is Cuda for it in self.job.machine().gpus):
            player = probe.probe(args.threads or rig.host.cores)
            self.job = replace(self.job, rig=as_played(rig, player))
        self.pick = self.plan()
        self.machine = self.pick.layout.machine
        self.shares = args.shares or (1.0,) * len(self.machine.gpus)
        self._measured: dict[str, Row] = {}

    def job_with(self, **limits: Any) -> Job:
        return replace(self.job, constraints=replace(self.job.constraints, **limits))

    def plan(self, **limits: Any) -> Plan:
        return make_job_plan(self.model, self.job_with(**limits))

    def measure(self, setting: str, **limits: Any) -> Row:
        """Settings that come to the same placement are measured once."""
        try:
            layout = self.plan(**limits).layout
        except PlanError as error:
            return {"setting": setting, "refused": str(error)}
        key = repr((layout.settings, [replace(part.stage, slabs=0) for part in layout.parts]))
        if key not in self._measured:
            job = self.job_with(**limits)
            report = benchmark(self.model, job, self.size, self.args.runs, False, silent)
            self._measured[key] = {
                "layers": " + ".join(
                    f"{len(p.layers)} on {'CPU' if p.gpu is None else p.gpu}" for p in layout.parts
                ),
                "decode_tps": report["decode_tps"],
                "predicted_decode_tps": report["predicted"]["decode_tps"],
                "prefill_tps": report["prefill_tps"],
                "predicted_prefill_tps": report["predicted"]["prefill_tps"],
                "request_s": self.pick.workload.prompt_tokens / report["prefill_tps"]
                + self.pick.workload.generated_tokens / report["decode_tps"],
                "report": report,
            }
        return {"setting": setting, **self._measured[key]}

    def cards(self) -> Iterator[Row]:
        count = len(self.machine.gpus)
        yield {**self.measure("all cards"), "pick": True, **self.peer(range(count))}
        for gpu in range(count if count > 1 else 0):
            name = explain.card_name(self.machine, gpu)
            yield {**self.measure(f"{name} alone", gpus=(gpu,)), **self.peer([gpu])}

    def peer(self, gpus: Any) -> Row:
        """llama-bench on the same cards, with its automatic fit."""
        if self.args.peer is None:
            return {}
        command = [str(self.args.peer / "llama-bench"), "-m", str(self.model.file.paths[0])]
        command += ["-dev", "/".join(f"CUDA{n}" for n in gpus) or "none"]
        command += ["-t", str(self.pick.layout.settings.threads), "-r", str(self.args.runs)]
        command += self.args.peer_flags.split()
        try:
            speeds = peer_speeds(command, self.size.prompt, self.size.generated)
        except subprocess.CalledProcessError as failure:
            return {"peer_failed": last_words(failure)}
        return {f"peer_{name}": speed for name, speed in speeds.items()}

    def split(self) -> Iterator[Row]:
        if len(self.machine.gpus) < 2:
            return
        counts = {p.gpu: len(p.layers) for p in self.pick.layout.parts if p.gpu is not None}
        counts |= {gpu: 0 for gpu in range(len(self.machine.gpus)) if gpu not in counts}
        first, second = sorted(sorted(counts, key=lambda gpu: -counts[gpu])[:2])
        both, points = counts[first] + counts[second], self.args.splits
        yield {**self.measure("the planner's"), "pick": True, "x": counts[first]}
        for count in sorted({round(both * (n + 1) / (points + 1)) for n in range(points)}):
            shares = counts | {first: count, second: both - count}
            row = self.measure(
                f"{count} layers on GPU {first}", gpus=tuple(shares), shares=tuple(shares.values())
            )
            yield {**row, "x": count}

    def kv(self) -> Iterator[Row]:
        """On one split throughout, so that only the choice of layers differs."""
        shares = self.shares
        for count in self.args.kv_layers if self.machine.gpus else ():
            limits = {"kv_gpu_layers": count, "shares": shares}
            # Cards whose links count as alike take turns, which is the policy of other engines.
            with patch("orlop.planner.rules.ALIKE", math.inf):
                turns = self.measure(f"{count}, taking turns", **limits)
            slowest = self.measure(f"{count}, slowest link first", **limits)
            if "refused" not in turns | slowest:
                slowest["gain"] = slowest["decode_tps"] / turns["decode_tps"]
            yield {**turns, "x": count, "line": "taking turns"}
            yield {**slowest, "x": count, "line": "slowest link first"}

    def context(self) -> Iterator[Row]:
        points = context_sweep(self.model, self.job, self.args.points, self.size.generated)
        return ({"setting": str(point["depth"]), "x": point["depth"], **point} for point in points)

    def fact(self) -> Iterator[Row]:
        """Over all cards, with as much KV in VRAM as fits, and with none."""
        model = self.model if self.args.fact_model is None else Model.open(self.args.fact_model)
        context = min(self.args.fact_tokens, model.dry_run.program.trained_context)
        for layers in (None, 0):
            job = self.job_with(kv_gpu_layers=layers, shares=self.shares or None)
            job = replace(job, workload=Workload(context))
            with load_engine(model, job) as llm:
                for name in NAMES[: self.args.runs]:
                    filler = "".join(np.random.default_rng(len(name)).choice(FILLER, context // 4))
                    question = llm.tokenize("\n" + QUESTION)
                    story = llm.tokenize(FILLER[0] + FACT.format(name) + filler)
                    ids = story[: context - len(question) - 16] + question
                    reply = llm.generate(ids, max_tokens=8, temperature=0).text
                    stats = llm.stats()
                    host_bytes = sum(stats["host_kv_bytes"])
                    yield {
                        "setting": "as much as fits" if layers is None else "--kv-gpu-layers 0",
                        "prompt_tokens": len(ids),
                        "kv_on_host": host_bytes / (host_bytes + sum(stats["resident_kv_bytes"])),
                        "planted": name,
                        "reply": reply,
                        "found": name in reply,
                    }


def table(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        text = f"{value:.4g}" if isinstance(value, float) and value < 1000 else value
        text = f"{value:.0f}" if isinstance(text, float) else text
        return re.sub(r"[\x00-\x1f|]", " ", "" if text is None else str(text))

    hidden = ("report", "x", "line")
    names = [name for name in dict.fromkeys(n for row in rows for n in row) if name not in hidden]
    lines = [names, ["---"] * len(names), *([cell(row.get(n)) for n in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rig: Rig, sweep: str, rows: list[Row]) -> str | None:
    rows = sorted((row for row in rows if "x" in row and "decode_tps" in row), key=lambda r: r["x"])
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        lines.setdefault(row.get("line", "measured"), []).append((row["x"], row["decode_tps"]))
        if "line" not in row:
            lines.setdefault("predicted", []).append((row["x"], row["predicted_decode_tps"]))
    marks = dict(zip(["the planner's pick"], (r["x"] for r in rows if r.get("pick")), strict=False))
    if sweep == "context":
        marks = explain.spill_depths(rig.pick.layout)
    across = {"split": "layers on the first card", "kv": "layers with KV in VRAM"}
    label = "Decode, tokens/s" + " (emulated)" * rig.machine.emulated
    return line_chart(lines, across.get(sweep, "tokens of context"), label, marks) if rows else None


def listed(kind: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(map(kind, text.split(",")))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model")
    add("--out", type=Path, required=True, help="a folder for the results")
    add("--sweeps", type=listed(str), default=DEFAULT_SWEEPS, help=",".join(DEFAULT_SWEEPS))
    add("--emulate", help="a rig file to imitate")
    add("--prompt", type=int, default=4096)
    add("--gen", type=int, default=64, help="decode steps for each figure")
    add("--runs", type=int, default=3, help="runs to take the median of, or facts to plant")
    add("-c", "--context", type=int, help="by default, --prompt and --gen together")
    add("-t", "--threads", type=int)
    add("--no-cpu-share", action="store_true", help="send all host bytes over the link")
    add("--splits", type=int, default=5, help="split points to try")
    add("--kv-layers", type=listed(int), default=(0, 2, 4, 8, 16), help="0,2,4,8,16")
    add("--shares", type=listed(float), help="the split for kv and fact; by default even")
    add("--points", type=int, default=16, help="depths in the context sweep")
    add("--fact-model", help="a real model for the fact, if MODEL is synthetic")
    add("--fact-tokens", type=int, default=4096)
    add("--peer", type=Path, help="llama.cpp's folder of programs")
    add("--peer-flags", default=DEFAULT_FLAGS, help=f"for llama-bench; by default {DEFAULT_FLAGS}")
    args = parser.parse_args()
    if unknown := set(args.sweeps) - {*DEFAULT_SWEEPS, "context"}:
        parser.error(f"there is no sweep {min(unknown)}")
    if min(args.prompt, args.gen, args.runs, args.splits, args.points, args.fact_tokens // 128) < 1:
        parser.error("counts start at 1, and --fact-tokens at 128")
    if args.peer and args.emulate:
        parser.error("llama.cpp cannot emulate a rig; leave out --peer or --emulate")
    return args


def main() -> int:
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    rig = Rig(args)
    results: dict[str, Any] = {
        "model": rig.model.file.name,
        "machine": rig_tables(rig.machine),
        "emulated": rig.machine.emulated,
        "options": vars(args),
        "plan": rig.pick.to_dict(),
        "sweeps": {},
    }
    text = [f"# {explain.title(rig.model.file.name, rig.pick.layout)}"]
    for sweep in args.sweeps:
        rows, began = results["sweeps"].setdefault(sweep, []), time.perf_counter()
        for row in getattr(rig, sweep)():
            rows.append(row)
            # Saved as it goes, so that a run that is cut short still leaves its figures.
            (args.out / "results.json").write_text(json.dumps(results, indent=1, default=str))
            line = table([row]).splitlines()[-1]
            print(f"{time.perf_counter() - began:4.0f} s {sweep} {line}", file=sys.stderr)
        text += [f"## {sweep}", table(rows) if rows else "This machine has too few GPUs."]
        times = [row["request_s"] for row in rows if "request_s" in row]
        if picked := [row["request_s"] for row in rows if row.get("pick")]:
            text.append(
                f"The planner's pick takes {picked[0] / min(times) - 1:.1%} longer than the best."
            )
        if svg := plot(rig, sweep, rows):
            (args.out / f"{sweep}.svg").write_text(svg, encoding="utf-8")
            text.append(f"![{sweep}]({sweep}.svg)")
        (args.out / "results.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")
    print("\n\n".join(text))
    return 0 if all(row["found"] for row in results["sweeps"].get("fact", ())) else 1


class Once(logging.Filter):
    """Every load would repeat the same notices."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return new


if __name__ == "__main__":
    logging.getLogger("orlop").addFilter(Once())
    try:
        sys.exit(main())
    except (Error, OSError) as error:
        sys.exit(f"rig.py: {error}")
