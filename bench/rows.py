"""Run rows of docs/performance.md: write the synthetic model, shrink the card, run `orlop bench`.

Arguments after `--` go to `orlop bench`, for the row `context` to bench/rig.py, and with --peer to
llama-batched-bench, or to llama-bench if they have -fitt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from orlop.machine import GIB, Machine, read_rig, rig_text
from peer import batched_speeds, best_flags, last_words, peer_speeds

HERE = Path(__file__).parent
THREADS = 8
GENERATED = 256
PEER_REPEATS = 3
ENTERED = "ORLOP_BENCH_ENTERED"
TINY_RIG = HERE.parent / "examples" / "rigs" / "desktop-8gb.toml"


@dataclass(frozen=True)
class Slice:
    """Some of the card's multiprocessors, with the rates that they reach on an H100."""

    multiprocessors: int
    bandwidth_gbs: float
    tflops: float


@dataclass(frozen=True)
class Row:
    preset: str
    prompt: int
    """For a sweep, the context that it fills."""
    free_gib: float | None = None
    flags: tuple[str, ...] = ()
    sm75: bool = False
    link_gbs: float | None = None
    sweep: bool = False
    generated: int = GENERATED
    rig: Path | None = None
    """To emulate, in place of this machine."""
    layers: int | None = None
    """Fewer than the published model's, where the host cannot hold its file and its experts."""
    model_flags: tuple[str, ...] = ()
    """Those of synth_gguf."""
    threads: int = THREADS
    instruction_set: str | None = None
    host_gib: float | None = None
    disk_gbs: float | None = None
    slice: Slice | None = None

    def tiny(self) -> "Row":
        """Brief, and on an emulated card, so that it runs anywhere."""
        return replace(self, prompt=128, generated=4, free_gib=None, rig=TINY_RIG)

    def suits_peer(self) -> bool:
        return self == Row(self.preset, self.prompt, self.free_gib, layers=self.layers)

    def shrunk(self, *command: object) -> list[str]:
        """The command, on a card with this row's free VRAM."""
        ballast = (sys.executable, HERE / "ballast.py", self.free_gib) if self.free_gib else ()
        return [str(word) for word in (*ballast, *command)]

    def environment(self) -> dict[str, str]:
        forced = {"ORLOP_FORCE_SM75": "1"} if self.sm75 else {}
        forced |= {"ORLOP_CPU": self.instruction_set} if self.instruction_set else {}
        return os.environ | forced

    def python(self, *arguments: object) -> bytes:
        """What Python prints on this row's card and CPU."""
        command = self.shrunk(sys.executable, *arguments)
        return subprocess.check_output(command, env=self.environment())

    def enter(self) -> None:
        """Starts this script again on this row's card and CPU, and returns only there."""
        if ENTERED not in os.environ:
            command = self.shrunk(sys.executable, *sys.argv)
            sys.exit(subprocess.call(command, env=self.environment() | {ENTERED: "1"}))

    def number(self, flag: str) -> int | None:
        return int(self.flags[self.flags.index(flag) + 1]) if flag in self.flags else None

    def paced(self, machine: Machine) -> Machine:
        """The first card or its slice, behind this row's link, with its host memory and drive."""
        gpu = replace(machine.gpus[0], **(asdict(self.slice) if self.slice else {}))
        link_gbs = min(gpu.link_gbs, self.link_gbs or gpu.link_gbs)
        pageable_gbs = min(gpu.pageable_link_gbs, link_gbs)
        gpu = replace(gpu, link_gbs=link_gbs, pageable_link_gbs=pageable_gbs)
        free_bytes = round(self.host_gib * GIB) if self.host_gib else machine.host.free_bytes
        machine = machine.with_host(free_bytes=free_bytes, disk_gbs=self.disk_gbs)
        return replace(machine, gpus=(gpu,))


E1 = Row("qwen3-30b-a3b", 4096, free_gib=8)
R1 = Row("qwen3-8b", 4096)
R2 = Row("qwen3-30b-a3b", 4096)
TURN = replace(E1, flags=("-c", "32768"), threads=6, instruction_set="avx2", link_gbs=13)
"""An agent's turn on a desktop's host."""
TURN_PROMPTS = (32, 128, 256, 300, 512, 1024, 2048, 4096)
N0 = Row(
    "qwen3.8-flash-next",
    4096,
    free_gib=11,
    link_gbs=24,
    model_flags=("--mix=IQ2_XS", "--ngram-rows=2000000"),
    threads=6,
    instruction_set="avx2",
    disk_gbs=3.5,
)
SLICES = (Slice(16, 1218, 81), Slice(48, 2689, 245))
"""No constant of the cost model may be fitted to their rows, which test it."""
ROWS = {
    "E1": E1,
    "E2": Row("qwen3.5-35b-a3b", 4096, free_gib=8),
    "K1": Row("qwen3.5-27b", 15216, flags=("--kv-gpu-layers", "0")),
    "K2": Row("qwen3-8b", 32000, free_gib=7.5),
    "D1": Row("qwen3.5-27b", 4096, free_gib=12),
    "R1": R1,
    "R2": R2,
    "R3": Row("qwen3.5-27b", 15216),
    "R4": Row("qwen3-8b", 32000),
    "gemma4": Row("gemma4-26b-a4b", 4096, free_gib=8),
    "nemotron": Row("nemotron3-30b-a3b", 4096, free_gib=8),
    "inkling": Row("inkling-2-mini", 4096, free_gib=11),
    "v4": Row("deepseek4", 4096, free_gib=11, layers=12),
    "v4-64k": Row("deepseek4", 65536, free_gib=11, layers=12),
    "flash-next": Row("qwen3.8-flash-next", 4096, free_gib=11, layers=24),
    **{f"T{prompt}": replace(TURN, prompt=prompt) for prompt in TURN_PROMPTS},
    "N0": N0,
    "N1": replace(N0, host_gib=27),
    "N2": replace(N0, host_gib=12),
    **{f"S{part.multiprocessors}": replace(E1, slice=part) for part in SLICES},
    **{f"S{part.multiprocessors}-300": replace(E1, slice=part, prompt=300) for part in SLICES},
    "E1-sm75": replace(E1, sm75=True),
    "R1-sm75": replace(R1, sm75=True),
    "R2-sm75": replace(R2, sm75=True),
    "E1-link13": replace(E1, link_gbs=13),
    "R1-np4": replace(R1, flags=("-np", "4")),
    "R1-np16": replace(R1, flags=("-np", "16")),
    "context": Row("qwen3.5-27b", 131072, free_gib=16, sweep=True, generated=16),
}


def model_for(row: Row, folder: Path, *flags: str) -> Path:
    """`flags` are those of synth_gguf that make another file, such as --tiny."""
    if "--tiny" not in flags:
        flags = (*[f"--layers={row.layers}"] * bool(row.layers), *row.model_flags, *flags)
    path = folder / f"{''.join((row.preset, *flags))}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        writer = [sys.executable, str(HERE / "synth_gguf"), row.preset, str(partial), *flags]
        subprocess.run([*writer, "--routing", "skewed"], check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


def measure(row: Row, model: Path, extra: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), ["-t", row.threads, *row.flags]
        if row.link_gbs or row.slice:
            rig = folder / "rig.toml"
            row.python("-m", "orlop", "probe", "-t", row.threads, "--out", rig)
            rig.write_text(rig_text(row.paced(read_rig(row.rig or rig))), encoding="utf-8")
            flags += ["--emulate", rig]
        elif row.rig:
            flags += ["--emulate", row.rig]
        if row.sweep:
            flags += ["--sweeps", "context", "-c", row.prompt, "--points", 10]
            flags += ["--gen", row.generated]
            row.python(HERE / "rig.py", model, "--out", folder, *flags, *extra)
            found = json.loads((folder / "results.json").read_bytes())
            points, steps = found["sweeps"]["context"], found["options"]["gen"]
            return {"gen": steps, "points": points, "machine": found["machine"]}
        flags += ["--prompt", row.prompt, "--gen", row.generated]
        result: dict[str, Any] = json.loads(
            row.python("-m", "orlop", "bench", model, "--json", *flags, *extra)
        )
        return result


def measure_peer(row: Row, model: Path, folder: Path, flags: list[str]) -> dict[str, Any]:
    test, options = (row.prompt, row.generated, flags), ("-m", model, "-t", THREADS)
    try:
        if "-fitt" in flags[0]:
            command = row.shrunk(folder / "llama-bench", *options, "-r", PEER_REPEATS)
            return {"peer": peer_speeds(command, *test)}
        command = row.shrunk(folder / "llama-batched-bench", *options)
        return {"peer": batched_speeds(command, *test, PEER_REPEATS)}
    except subprocess.CalledProcessError as failure:
        print(f"llama.cpp: {last_words(failure)}", file=sys.stderr)
        raise


def summary(name: str, result: dict[str, Any]) -> str:
    if "peer" in result:
        speeds = "prefill {prefill_tps:.0f}, decode {decode_tps:.1f}".format(**result["peer"])
        return f"{name}: llama.cpp's {speeds} tokens/s"
    if "points" in result:
        points = (f"{point['decode_tps']:.1f} at {point['depth']}" for point in result["points"])
        return f"{name}: decode {', '.join(points)}"
    predicted, hits = result["predicted"], result["expert_hit_rate"]
    from_drive = (
        f"{result['disk_bytes_per_token'] / 1e6:.1f} MB a token and "
        f"{result['prefill_disk_bytes'] / 1e9:.2f} GB for the prompt from the drive, "
        if result["plan"]["disk"]
        else ""
    )
    return (
        f"{name}: prefill {result['prefill_tps']:.0f} (predicted {predicted['prefill_tps']:.0f}), "
        f"decode {result['decode_tps']:.1f} (predicted {predicted['decode_tps']:.1f}) tokens/s, "
        f"hits {hits:.1%}, {result['host_bytes_per_token'] / 1e6:.0f} MB a token from the host, "
        f"{from_drive}first token {result['first_token_s']:.1f} s, "
        f"process {result['peak_rss_bytes'] / 2**30:.2f} GiB, "
        f"{(result['min_free_vram_bytes'] or 0) / 2**20:.0f} MiB of VRAM free"
    )


def record(name: str, result: dict[str, Any], path: Path | None) -> None:
    print(summary(name, result), flush=True)
    if path:
        with path.open("a") as file:
            print(json.dumps({"row": name, **result}), file=file)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--models", type=Path, required=True, help="where models are kept")
    parser.add_argument("--json", type=Path, help="a file to append each result to, as a line")
    parser.add_argument("--peer", type=Path, help="measure llama.cpp in this folder instead")
    parser.add_argument("--tiny", action="store_true", help="try the commands on tiny models")
    args = parser.parse_args(sys.argv[1:split])
    if args.peer and not all(ROWS[name].suits_peer() for name in args.rows):
        parser.error("--peer takes only rows that are a model, a prompt and free VRAM")
    failed = []
    for name in args.rows:
        try:
            row, extra = ROWS[name].tiny() if args.tiny else ROWS[name], sys.argv[split + 1 :]
            model = model_for(row, args.models, *["--tiny"] * args.tiny)
            if args.peer:
                flags = [" ".join(extra)] * 2 if extra else best_flags(name)
                result = measure_peer(row, model, args.peer, flags)
            else:
                result = measure(row, model, extra)
        except subprocess.CalledProcessError:
            # The command has given its reason, and the other rows are still worth having.
            failed.append(name)
            continue
        record(name, result, args.json)
    if failed:
        sys.exit(f"rows.py: no result for {', '.join(failed)}")


if __name__ == "__main__":
    main()
