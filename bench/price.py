"""Price a prompt for a GeForce card, from a run of its kernels under ncu on an H100 or H200.

A kernel is charged the largest of three times: its cycles spread over the card's multiprocessors,
its tensor operations at a GeForce card's rates, and its bytes at the card's bandwidth. The last two
are taken at 85% of their peak. Only kernels are priced, with all weights in VRAM. The result is
no measurement. The default card is an RTX 3060.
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

from rows import ROWS, model_for

PRICED_ROWS = {"G1": (ROWS["R1"], 36), "G2": (ROWS["E2"], 40)}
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
# The counts need three passes. Replaying each kernel would save and restore its memory every time.
NCU_FLAGS = ("--csv", "--page", "raw", "--clock-control", "none", "--replay-mode", "application")


Launch = Mapping[str, str]


@dataclass(frozen=True)
class Card:
    multiprocessors: int = 28
    clock_ghz: float = 1.78
    bandwidth_gbs: float = 360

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


def kernel_of(launch: Launch) -> str:
    return launch[NAME].partition("(")[0]


def read_launches(text: str) -> list[Launch]:
    """ncu's raw page, whose lines are quoted and whose second line has the units."""
    _, *launches = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    return list(launches)


def profile(command: Sequence[object]) -> list[Launch]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        ncu = ("ncu", *NCU_FLAGS, "--log-file", log, "--metrics", ",".join(METRICS))
        words = map(str, (*ncu, *command))
        forced = os.environ | {"ORLOP_FORCE_SM86": "1"}
        done = subprocess.run(list(words), env=forced, stdout=sys.stderr)
        text = log.read_text() if log.exists() else ""
    if done.returncode or NAME not in text:
        sys.exit(f"price.py: ncu profiled no whole run.\n{text[-1000:]}")
    return read_launches(text)


def price(launches: Iterable[Launch], card: Card) -> dict[tuple[str, str], float]:
    """Seconds by kernel, and by the bound that set them."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for launch in launches:
        bounds = card.bounds_s(launch)
        bound = max(bounds, key=bounds.__getitem__)
        seconds[kernel_of(launch), bound] += bounds[bound]
    return seconds


def price_row(name: str, args: argparse.Namespace, card: Card) -> dict[tuple[str, str], float]:
    row, layers = PRICED_ROWS[name]
    if args.peer:
        # The peer skips most of its last layer, so a few layers would flatter it.
        ask = ("-m", model_for(row, args.models), "-p", row.prompt, "-n", 0, "-r", 1, "--no-warmup")
        return price(profile((args.peer / "llama-bench", *ask, "-fa", 1, "-ub", 2048)), card)
    run = (model_for(replace(row, layers=args.layers), args.models), "-p", row.prompt, "-n", 1)
    launches = profile((sys.executable, "-m", "orlop", "bench", *run, "-r", 1))
    # This one brings the embeddings over the link, whose speed is not the card's.
    launches = [launch for launch in launches if kernel_of(launch) != "transfer"]
    # The prompt ends with the output layer, which is its only product of one row.
    head = [kernel_of(launch) for launch in launches].index("matvec")
    body = {key: s * layers / args.layers for key, s in price(launches[:head], card).items()}
    return body | price(launches[head : head + 1], card)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=PRICED_ROWS)
    parser.add_argument("--models", type=Path, required=True, help="where models are kept")
    parser.add_argument("--layers", type=int, default=4, help="how many layers stand for all")
    parser.add_argument("--peer", type=Path, help="price the llama-bench of this folder instead")
    parser.add_argument("--multiprocessors", type=int, default=Card.multiprocessors)
    parser.add_argument("--clock-ghz", type=float, default=Card.clock_ghz)
    parser.add_argument("--bandwidth-gbs", type=float, default=Card.bandwidth_gbs)
    args = parser.parse_args()
    card = Card(args.multiprocessors, args.clock_ghz, args.bandwidth_gbs)
    for name in args.rows:
        seconds = price_row(name, args, card)
        total_s = sum(seconds.values())
        print(f"{name}: prefill priced at {PRICED_ROWS[name][0].prompt / total_s:.0f} tokens/s")
        for (kernel, bound), part_s in sorted(seconds.items(), key=lambda item: -item[1]):
            print(f"  {kernel[:40]:40} by {bound:6}{part_s * 1e3:9.1f} ms{part_s / total_s:7.1%}")


if __name__ == "__main__":
    main()
