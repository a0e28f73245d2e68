"""Benchmark a rig of one or more GPUs. Writes results.md, results.json and SVG plots to --out.

results.md is the whole report, and the one file to send. It names no folder.

Sweeps:
  roles     each card alone, with the others holding only experts, and the likeliest layer splits
  cards     each card alone against all of them, beside llama.cpp with --peer
  split     the split point between the two cards that hold most, around the planner's pick
  kv        --kv-gpu-layers, with the slowest link first and with the cards taking turns
  context   decode speed as one sequence grows, in one load
  fact      whether a real model finds a fact planted where its KV is on the host
"""

import argparse
import logging
import math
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
from orlop.engine import load_engine
from orlop.engine.benchmark import Size, benchmark, speeds
from orlop.errors import Error, PlanError, UsageError
from orlop.loading import Job, Model, make_job_plan
from orlop.loading.job import plan_quietly
from orlop.machine import Machine, probe
from orlop.options.planning import RANDOM_SKEW
from orlop.planner import Constraints, Plan, Workload, explain
from orlop.planner.cost import CostModel
from orlop.progress import silent
from orlop.runtime import Cuda, Stage
from peer import DEFAULT_FLAGS, last_words, peer_speeds
from rig_report import ALONE, EXPERTS, SPLIT, Report, Row, table

DEFAULT_SWEEPS = ("roles", "cards", "split", "kv", "fact")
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
    """An emulation imitates capacities and links. The host's rates are those of its player.

    So are a card's, unless it plays on a slice, whose kernels the probe times.
    """
    card = max(player.gpus, key=lambda gpu: gpu.free_bytes)
    gpus = (
        replace(gpu, arch=card.arch)
        if gpu.multiprocessors
        else replace(gpu, bandwidth_gbs=card.bandwidth_gbs, tflops=card.tflops, arch=card.arch)
        for gpu in rig.gpus
    )
    host = replace(
        player.host, free_bytes=rig.host.free_bytes, pin_limit_bytes=rig.host.pin_limit_bytes
    )
    return replace(rig, host=host, gpus=tuple(gpus))


def _unsized(stage: Stage) -> Stage:
    """Free memory differs a little from one plan to the next."""
    cards = tuple(replace(card, cache_bytes=0) for card in stage.expert_cards)
    return replace(stage, slabs=0, expert_cards=cards)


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
        machine = self.job.machine_for(self.model)
        self.pick = make_job_plan(self.model, self.job, machine)
        self.machine = self.pick.layout.machine
        self.shares = args.shares or (1.0,) * len(self.machine.gpus)
        self._plans = {repr({}): self.pick}
        self._measured: dict[str, Row] = {}

    def job_with(self, **limits: Any) -> Job:
        return replace(self.job, constraints=replace(self.job.constraints, **limits))

    def plan(self, **limits: Any) -> Plan:
        key = repr(limits)
        if key not in self._plans:
            self._plans[key] = plan_quietly(self.model, self.job_with(**limits), self.machine)
        return self._plans[key]

    def predict(self, **limits: Any) -> Row:
        """What a run is expected to show. It has no speeds if there is no such plan."""
        try:
            layout = self.plan(**limits).layout
        except (PlanError, UsageError) as error:
            return {"refused": str(error)}
        places = [f"{len(p.layers)} on {'CPU' if p.gpu is None else p.gpu}" for p in layout.parts]
        cards = {part.gpu for part in layout.parts if part.gpu is not None}
        expected = speeds(CostModel(layout, RANDOM_SKEW), self.size)
        return {
            "role": EXPERTS if layout.expert_gpus else SPLIT if len(cards) > 1 else ALONE,
            "layers": " + ".join([*places, *(f"experts on {gpu}" for gpu in layout.expert_gpus)]),
            **{f"predicted_{name}": speed for name, speed in expected.items()},
        }

    def measure(self, setting: str, within: float = math.inf, **limits: Any) -> Row:
        """Settings that come to the same placement are measured once.

        One that is predicted to decode `within` times slower than the planner's pick is not.
        """
        row = {"setting": setting, **self.predict(**limits)}
        if "refused" in row:
            return row
        if row["predicted_decode_tps"] * within < self.predict()["predicted_decode_tps"]:
            return {**row, "skipped": "predicted to be far slower"}
        layout = self.plan(**limits).layout
        key = repr((layout.settings, [_unsized(part.stage) for part in layout.parts]))
        if key not in self._measured:
            print(f"Predicted: {table([row]).splitlines()[-1]}", file=sys.stderr)
            self._measured[key] = self._run(self.job_with(**limits))
        return row | self._measured[key]

    def _run(self, job: Job) -> Row:
        """A placement that fails is worth reporting, and the others are still worth measuring."""
        try:
            report = benchmark(self.model, job, self.size, self.args.runs, False, silent)
        except Error as error:
            return {"failed": str(error)}
        return {
            **{name: report[name] for name in ("decode_tps", "prefill_tps", "expert_hit_rate")},
            "request_s": self.pick.workload.prompt_tokens / report["prefill_tps"]
            + self.pick.workload.generated_tokens / report["decode_tps"],
            "report": report,
        }

    def roles(self) -> Iterator[Row]:
        """The layer splits are the one that is predicted to decode fastest, and those near it."""
        gpus, within = tuple(range(len(self.machine.gpus))), self.args.within
        if len(gpus) < 2:
            return
        yield {**self.measure("the planner's"), "pick": True}
        for gpu in gpus:
            name, others = explain.card_name(self.machine, gpu), gpus[:gpu] + gpus[gpu + 1 :]
            yield self.measure(f"{name} alone", within, gpus=(gpu,))
            if any(cost.experts for cost in self.pick.layout.costs):
                yield self.measure(f"only {name} has layers", within, expert_gpus=others)
        layers = sum(list(self._pair().values())[-2:])
        best, stride = self._fastest_split(layers), max(layers // 12, 1)
        near = sorted(range(best % stride or stride, layers, stride), key=lambda n: abs(n - best))
        for count in near[: self.args.splits]:
            yield self.measure("a layer split", **self._split(count))

    def _fastest_split(self, layers: int) -> int:
        """By predicted decode, which has one peak. Plans take a while, so it tries only a few."""

        def speed(count: int) -> float:
            row = self.predict(**self._split(count)) if 0 < count < layers else {}
            return float(row.get("predicted_decode_tps", 0))

        best, stride = layers // 2, layers // 4
        while stride:
            best, stride = max(best, best - stride, best + stride, key=speed), stride // 2
        return best

    def _pair(self) -> dict[int, int]:
        """The layers of each card in the planner's pick. The two that have most come last."""
        counts = dict.fromkeys(range(len(self.machine.gpus)), 0)
        counts |= {p.gpu: len(p.layers) for p in self.pick.layout.parts if p.gpu is not None}
        ranked = sorted(counts, key=lambda gpu: -counts[gpu])
        return {gpu: counts[gpu] for gpu in [*ranked[2:], *sorted(ranked[:2])]}

    def _split(self, count: int) -> dict[str, Any]:
        """Constraints that give the first of that pair `count` of its layers.

        The output layer stays on the card that has it in the planner's pick.
        """
        *others, (first, some), (second, rest) = self._pair().items()
        pair = [(first, count), (second, some + rest - count)]
        swapped = self.pick.layout.parts[-1].gpu == first
        gpus, shares = zip(*others, *(pair[::-1] if swapped else pair), strict=True)
        return {"gpus": gpus, "shares": shares, "expert_gpus": ()}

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
            found = peer_speeds(command, self.size.prompt, self.size.generated)
        except subprocess.CalledProcessError as failure:
            return {"peer_failed": last_words(failure)}
        return {f"peer_{name}": speed for name, speed in found.items()}

    def split(self) -> Iterator[Row]:
        if len(self.machine.gpus) < 2:
            return
        *_, (first, some), (_, rest) = self._pair().items()
        both, points = some + rest, self.args.splits
        yield {**self.measure("the planner's"), "pick": True, "x": some}
        for count in sorted({round(both * (n + 1) / (points + 1)) for n in range(points)}):
            yield {
                **self.measure(f"{count} layers on GPU {first}", **self._split(count)),
                "x": count,
            }

    def kv(self) -> Iterator[Row]:
        """On one split throughout, so that only the choice of layers differs."""
        shares = self.shares
        for count in self.args.kv_layers if self.machine.gpus else ():
            limits = {"kv_gpu_layers": count, "shares": shares}
            # Cards whose links count as alike take turns, which is the policy of other engines.
            with patch("orlop.planner.rules.ALIKE", math.inf), patch.object(self, "_plans", {}):
                turns = self.measure(f"{count}, taking turns", **limits)
            slowest = self.measure(f"{count}, slowest link first", **limits)
            if "decode_tps" in turns.keys() & slowest.keys():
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


def listed(kind: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    def comma_separated(text: str) -> tuple[Any, ...]:
        return tuple(map(kind, text.split(",")))

    return comma_separated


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
    add("--within", type=float, default=2, help="roles predicted this much slower are skipped")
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
    if (
        min(
            args.prompt,
            args.gen,
            args.runs,
            args.splits,
            args.points,
            args.within,
            args.fact_tokens // 128,
        )
        < 1
    ):
        parser.error("counts start at 1, and --fact-tokens at 128")
    if args.peer and args.emulate:
        parser.error("llama.cpp cannot emulate a rig; leave out --peer or --emulate")
    return args


def public_options(args: argparse.Namespace) -> dict[str, Any]:
    """Without folders, whose names may be their owner's."""
    paths = {name: getattr(args, name) for name in ("model", "emulate", "fact_model", "peer")}
    names = {name: path and Path(path).name for name, path in paths.items()}
    return {name: value for name, value in (vars(args) | names).items() if name != "out"}


def main() -> int:
    args = arguments()
    rig = Rig(args)
    report = Report(args.out, rig.model.file.name, rig.pick, public_options(args))
    for sweep in args.sweeps:
        rows, began = report.sweeps.setdefault(sweep, []), time.perf_counter()
        report.save()
        for row in getattr(rig, sweep)():
            rows.append(row)
            report.save()
            line = table([row]).splitlines()[-1]
            print(f"{time.perf_counter() - began:4.0f} s {sweep} {line}", file=sys.stderr)
    print(report.summary())
    print(f"The whole report is {args.out / 'results.md'}.", file=sys.stderr)
    rows = [row for each in report.sweeps.values() for row in each]
    return int(any("failed" in row or row.get("found") is False for row in rows))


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
