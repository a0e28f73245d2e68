"""Compare decoding with and without speculation, on a real model behind an emulated slow link.

One task rewrites a file, where drafts are mostly right. The other samples a story freely, where
they are mostly wrong. The status is 1 if a target is missed, or if --exact replies differ.
"""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import orlop
from orlop.engine.loop import EngineLoop
from orlop.loading import Model
from orlop.machine import read_rig, rig_text
from served import Json

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "python" / "orlop" / "engine" / "speculation" / "lookup.py"
RIG = ROOT / "examples" / "rigs" / "desktop-8gb.toml"
CONTEXT = 2304
TURN_TOKENS = 8


@dataclass(frozen=True)
class Work:
    prompt: str
    sampling: Json
    least_gain: float


def works() -> dict[str, Work]:
    code = SOURCE.read_text(encoding="utf-8")
    rewrite = (
        f"```python\n{code}```\n\nRewrite this file, with the class `Lookup` renamed to `Finder` "
        "and the constant `MAX_MATCH` renamed to `LONGEST_SEARCH`."
    )
    story = "Write a long, surprising story about a lighthouse."
    return {
        "rewrite": Work(rewrite, {"temperature": 0}, 1.8),
        "story": Work(story, {"temperature": 1.2, "top_k": 0, "top_p": 1, "min_p": 0.01}, 0.97),
    }


def write_rig(path: Path, args: argparse.Namespace) -> None:
    rig, size_bytes = read_rig(RIG), Model.open(args.model).file.size_bytes
    card = replace(
        rig.gpus[0],
        free_bytes=args.card_mib << 20 if args.card_mib else size_bytes,
        overhead_bytes=0,
        link_gbs=args.link_gbs,
        pageable_link_gbs=args.link_gbs,
    )
    path.write_text(rig_text(replace(rig, gpus=(card,))), encoding="utf-8")


class Turns:
    """Engines take turns of a few tokens, so that the machine's changing speed meets all alike."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._generated: dict[str, int] = {}
        self.decode_s: dict[str, float] = defaultdict(float)

    def join(self, name: str, loop: EngineLoop) -> None:
        tick, self._generated[name] = loop._runner.step, 0

        def tick_in_turn() -> bool:
            with self._changed:
                self._changed.wait_for(lambda: name not in self._generated or self._next() == name)
                began = time.perf_counter()
                stepped = tick()
                if self._generated.get(name):
                    self.decode_s[name] += time.perf_counter() - began
                if name in self._generated:
                    self._generated[name] = loop.scheduler.metrics.generated_tokens
                self._changed.notify_all()
                return stepped

        loop._runner.step = tick_in_turn  # type: ignore[method-assign]

    def leave(self, name: str) -> None:
        with self._changed:
            del self._generated[name]
            self._changed.notify_all()

    def _next(self) -> str:
        return min(self._generated, key=lambda name: self._generated[name] // TURN_TOKENS)


def race(work: Work, args: argparse.Namespace, rig: Path, seed: int) -> dict[str, Json]:
    """It loads anew, so that nothing learned from one reply helps with the next."""
    options = {"context": CONTEXT, "emulate": rig, "exact": args.exact, "threads": args.threads}
    drafting = {"spec_type": args.spec_type, "draft_model": args.draft_model}
    with (
        orlop.load(args.model, **options, spec_type="none") as plain,
        orlop.load(args.model, **options, **drafting) as drafted,
        ThreadPoolExecutor(2) as callers,
    ):
        engines, turns = {"plain": plain, "drafting": drafted}, Turns()
        for name, engine in engines.items():
            turns.join(name, engine._loop)

        def reply(name: str) -> Json:
            messages = [{"role": "user", "content": work.prompt}]
            try:
                done = engines[name].chat(
                    messages, max_tokens=args.tokens, seed=seed, **work.sampling
                )
            finally:
                turns.leave(name)
            return {
                "text": done.text,
                **done.timings,
                "decode_s": turns.decode_s[name],
                "decode_tps": (len(done.tokens) - 1) / turns.decode_s[name],
                "host_bytes": engines[name].stats()["host_bytes_per_token"],
            }

        return dict(zip(engines, callers.map(reply, engines), strict=True))


def measure(work: Work, args: argparse.Namespace, rig: Path) -> Json:
    runs = [race(work, args, rig, seed) for seed in range(args.runs)]
    gains = sorted(run["drafting"]["decode_tps"] / run["plain"]["decode_tps"] for run in runs)
    return {
        "gain": statistics.median(gains),
        "gains": gains,
        "same_text": all(run["plain"]["text"] == run["drafting"]["text"] for run in runs),
        **{side: [run[side] for run in runs] for side in runs[0]},
    }


def summary(name: str, result: Json) -> str:
    def median(side: str, key: str) -> float:
        return float(statistics.median(run[key] for run in result[side]))

    def total(key: str) -> int:
        return sum(run[key] for run in result["drafting"])

    return (
        f"{name}: {median('plain', 'decode_tps'):.2f} tokens/s plain, "
        f"with {median('plain', 'host_bytes') / 1e6:.0f} MB a token from the host, and "
        f"{median('drafting', 'decode_tps'):.2f} drafting: {result['gain']:.3f} times "
        f"({result['gains'][0]:.3f} to {result['gains'][-1]:.3f}); "
        f"{total('accepted_tokens')} of {total('drafted_tokens')} drafted tokens kept; "
        f"{'the same' if result['same_text'] else 'other'} text"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="with real weights, since synthetic ones say nothing of drafts")
    add("--spec-type", help="as for orlop; by default lookup and any draft model")
    add("-md", "--draft-model")
    add("--card-mib", type=int, help="the emulated card; by default the size of the model's file")
    add("--link-gbs", type=float, default=3.0)
    add("--exact", action="store_true")
    add("--threads", type=int)
    add("--tokens", type=int, default=1024, help="the most in a reply")
    add("--runs", type=int, default=3)
    add("--json", type=Path, help="a file for every run, with its text")
    args = parser.parse_args()

    results, met = {}, True
    with tempfile.TemporaryDirectory() as folder:
        write_rig(rig := Path(folder, "rig.toml"), args)
        for name, work in works().items():
            result = results[name] = measure(work, args, rig)
            met &= result["gain"] >= work.least_gain and (result["same_text"] or not args.exact)
            print(summary(name, result), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
