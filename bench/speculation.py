"""Compare decoding with and without speculation, on a real model behind an emulated slow link.

One task rewrites a file, where drafts are mostly right. The other samples a story freely, where
they are mostly wrong. The status is 1 if a target is missed, or if --exact replies differ.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orlop
from orlop.engine import Engine, Model
from orlop.machine import read_rig, rig_text

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "python" / "orlop" / "engine" / "speculation" / "lookup.py"
RIG = ROOT / "examples" / "rigs" / "desktop-8gb.toml"
CONTEXT = 2048


@dataclass(frozen=True)
class Work:
    prompt: str
    sampling: dict[str, Any]
    least_gain: float


def works() -> dict[str, Work]:
    code = SOURCE.read_text(encoding="utf-8")
    rewrite = f"```python\n{code}```\n\nRename `odds` to `rates`. Reply with the whole file."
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


def reply(engine: Engine, work: Work, seed: int, tokens: int) -> dict[str, Any]:
    before = replace(engine.metrics())
    messages = [{"role": "user", "content": work.prompt}]
    done = engine.chat(messages, max_tokens=tokens, seed=seed, **work.sampling)
    after = engine.metrics()
    return {
        "text": done.text,
        "tokens": len(done.tokens),
        "decode_tps": done.timings["decode_tps"],
        "drafted": after.drafted_tokens - before.drafted_tokens,
        "accepted": after.accepted_tokens - before.accepted_tokens,
    }


def measure(work: Work, args: argparse.Namespace, rig: Path) -> dict[str, Any]:
    """Each run loads anew, so that nothing learned from one reply helps with the next."""
    options = {"context": CONTEXT, "emulate": rig, "exact": args.exact, "threads": args.threads}
    sources = {
        "plain": {"spec_type": "none"},
        "drafting": {"spec_type": args.spec_type, "draft_model": args.draft_model},
    }
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in sources}
    for seed in range(args.runs):
        for name in sorted(sources, reverse=seed % 2 == 1):
            with orlop.load(args.model, **options, **sources[name]) as engine:
                run = reply(engine, work, seed, args.tokens)
                runs[name].append(run | {"host_bytes": engine.stats()["host_bytes_per_token"]})
    pairs = list(zip(runs["plain"], runs["drafting"], strict=True))
    return {
        "gain": statistics.median(new["decode_tps"] / old["decode_tps"] for old, new in pairs),
        "same_text": all(old["text"] == new["text"] for old, new in pairs),
        **runs,
    }


def summary(name: str, result: dict[str, Any]) -> str:
    def median(side: str, key: str) -> float:
        return float(statistics.median(run[key] for run in result[side]))

    drafted, accepted = (sum(r[key] for r in result["drafting"]) for key in ("drafted", "accepted"))
    return (
        f"{name}: {median('plain', 'decode_tps'):.2f} tokens/s plain, "
        f"with {median('plain', 'host_bytes') / 1e6:.0f} MB a token from the host, and "
        f"{median('drafting', 'decode_tps'):.2f} drafting: {result['gain']:.3f} times; "
        f"{accepted} of {drafted} drafted tokens kept; "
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
    add("--tokens", type=int, default=400, help="the most in a reply")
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
