"""Price a prompt for a GeForce card, from a run of its kernels under ncu on an H100 or H200.

A kernel is charged the largest of three times: its cycles spread over the card's multiprocessors,
its tensor operations at a GeForce card's rates, and its bytes at the card's bandwidth. The last two
are taken at 85% of their peak. Only kernels are priced, with all weights in VRAM. The result is
no measurement. A few layers stand for the whole model. With --peer, llama.cpp is priced by the same
rules.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rows import ROWS, Row, model_for

PRICED_ROWS = {"G1": (ROWS["R1"], 36), "G2": (ROWS["E2"], 40), "G3": (Row("qwen3.5-27b", 4096), 64)}
"""Each with the layers of its published model."""
PEAK_SHARE = 0.85
TENSOR_OPS_PER_CLOCK = {
    "sm__ops_path_tensor_op_hmma_src_fp16_dst_fp32_sparsity_off.sum": 512,
    "sm__ops_path_tensor_op_hmma_src_tf32_dst_fp32_sparsity_off.sum": 256,
    "sm__ops_path_tensor_op_hmma_src_fp16_dst_fp16_sparsity_off.sum": 1024,
    "sm__ops_path_tensor_op_imma_src_int8_sparsity_off.sum": 2048,
}
"""What one multiprocessor of a GeForce card does, by the name of ncu's count."""
CYCLES, MULTIPROCESSORS = "sm__cycles_elapsed.max", "device__attribute_multiprocessor_count"
BYTES = ("dram__bytes_read.sum", "dram__bytes_write.sum")
METRICS = (CYCLES, MULTIPROCESSORS, *BYTES, *TENSOR_OPS_PER_CLOCK)
NAME = "Kernel Name"
FORCED = {"ORLOP_FORCE_SM86": "1"}
# The counts need three passes. Replaying each kernel would save and restore its memory every time.
NCU_FLAGS = ("--csv", "--page", "raw", "--clock-control", "none", "--replay-mode", "application")


Launch = Mapping[str, str]


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    clock_ghz: float
    bandwidth_gbs: float

    def bounds_s(self, launch: Launch) -> dict[str, float]:
        def count(metric: str) -> float:
            return float(launch[metric].replace(",", ""))

        cycles_per_s = self.multiprocessors * self.clock_ghz * 1e9
        tensor_cycles = sum(count(name) / rate for name, rate in TENSOR_OPS_PER_CLOCK.items())
        return {
            "cycles": count(CYCLES) * count(MULTIPROCESSORS) / cycles_per_s,
            "tensor": tensor_cycles / PEAK_SHARE / cycles_per_s,
            "bytes": sum(map(count, BYTES)) / PEAK_SHARE / (self.bandwidth_gbs * 1e9),
        }


CARDS = {
    "3060": Card(28, 1.78, 360),
    "3080": Card(68, 1.71, 760),
    "3090": Card(82, 1.70, 936),
    "4070": Card(46, 2.48, 504),
    "4090": Card(128, 2.52, 1008),
}
"""The RTX cards' reference boost clocks and bandwidths."""


def kernel_of(launch: Launch) -> str:
    """The name without its return type, template arguments and parameters."""
    return launch[NAME].partition("(")[0].partition("<")[0].split()[-1]


def read_launches(text: str) -> list[Launch]:
    """ncu's raw page, whose lines are quoted and whose second line has the units."""
    _, *launches = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    return list(launches)


def profile(command: Sequence[object]) -> list[Launch]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        ncu = ("ncu", *NCU_FLAGS, "--log-file", log, "--metrics", ",".join(METRICS))
        words = map(str, (*ncu, *command))
        done = subprocess.run(list(words), env=os.environ | FORCED, stdout=sys.stderr)
        text = log.read_text() if log.exists() else ""
    if done.returncode or NAME not in text:
        sys.exit(f"price.py: ncu profiled no whole run.\n{text[-1000:]}")
    return read_launches(text)


def price(launches: Iterable[tuple[Launch, float]], card: Card) -> dict[tuple[str, str], float]:
    """Seconds by kernel and by the bound that set them, for launches that each count so often."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for launch, times in launches:
        bounds = card.bounds_s(launch)
        bound = max(bounds, key=bounds.__getitem__)
        seconds[kernel_of(launch), bound] += times * bounds[bound]
    return seconds


def our_prompt(row: Row, layers: int, args: argparse.Namespace) -> list[tuple[Launch, float]]:
    run = (model_for(replace(row, layers=args.layers), args.models), "-p", row.prompt, "-n", 1)
    command = [sys.executable, "-m", "orlop", "bench", *map(str, run), "-r", "1"]
    # A model's first start times its kernels and keeps the times, which ncu would distort.
    subprocess.run(command, env=os.environ | FORCED, stdout=sys.stderr, check=True)
    launches = profile(command)
    # This one brings the embeddings over the link, whose speed is not the card's.
    launches = [launch for launch in launches if kernel_of(launch) != "transfer"]
    # The prompt ends with the output layer, which is its only product of one row.
    head = [kernel_of(launch) for launch in launches].index("matvec")
    return [*((launch, layers / args.layers) for launch in launches[:head]), (launches[head], 1)]


def peer_prompt(row: Row, layers: int, args: argparse.Namespace) -> list[tuple[Launch, float]]:
    """The peer skips most of its last layer, so a layer's price is taken from two depths."""

    def launches(depth: int) -> list[Launch]:
        ask = ("-m", model_for(replace(row, layers=depth), args.models), "-p", row.prompt, "-n", 0)
        flags = ("-r", 1, "--no-warmup", "-fa", "on", "-ub", args.peer_chunk)
        return profile((args.peer / "llama-bench", *ask, *flags))

    more = layers / args.layers - 1
    deep = [(launch, more) for launch in launches(2 * args.layers)]
    return deep + [(launch, 1 - more) for launch in launches(args.layers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=PRICED_ROWS)
    parser.add_argument("--models", type=Path, required=True, help="where models are kept")
    parser.add_argument("--layers", type=int, default=4, help="how many layers stand for all")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=["3060"])
    parser.add_argument("--peer", type=Path, help="price the llama-bench of this folder instead")
    parser.add_argument("--peer-chunk", type=int, default=2048, help="its -ub")
    args = parser.parse_args()
    for name in args.rows:
        row, layers = PRICED_ROWS[name]
        launches = (peer_prompt if args.peer else our_prompt)(row, layers, args)
        for card in args.cards:
            seconds = price(launches, CARDS[card])
            total_s = sum(seconds.values())
            print(f"{name}: prefill priced at {row.prompt / total_s:.0f} tokens/s on an RTX {card}")
            for (kernel, bound), part_s in sorted(seconds.items(), key=lambda item: -item[1]):
                share = part_s / total_s
                print(f"  {kernel[:40]:40} by {bound:6}{part_s * 1e3:9.1f} ms{share:7.1%}")


if __name__ == "__main__":
    main()
