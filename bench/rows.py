"""Run rows of docs/performance.md: write the synthetic model, shrink the card, run `orlop bench`.

Arguments after `--` go to `orlop bench`.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Row:
    preset: str
    prompt: int
    free_gib: float | None = None
    flags: tuple[str, ...] = ()


ROWS = {
    "E1": Row("qwen3-30b-a3b", 4096, free_gib=8),
    "E2": Row("qwen3.5-35b-a3b", 4096, free_gib=8),
    "K1": Row("qwen3.5-27b", 15216, flags=("--kv-gpu-layers", "0")),
    "K2": Row("qwen3-8b", 32000, free_gib=7.5),
    "D1": Row("qwen3.5-27b", 4096, free_gib=12),
    "R1": Row("qwen3-8b", 4096),
    "R2": Row("qwen3-30b-a3b", 4096),
    "R3": Row("qwen3.5-27b", 15216),
    "R4": Row("qwen3-8b", 32000),
    "gemma4": Row("gemma4-26b-a4b", 4096, free_gib=8),
    "nemotron": Row("nemotron3-30b-a3b", 4096, free_gib=8),
    "flash-next": Row("qwen3.8-flash-next", 4096, free_gib=11),
}


def model_for(row: Row, folder: Path) -> Path:
    path = folder / f"{row.preset}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        writer = [sys.executable, str(HERE / "synth_gguf"), row.preset, str(partial)]
        subprocess.run([*writer, "--routing", "skewed"], check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


def measure(row: Row, model: Path, extra: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "orlop", "bench", str(model), "--json", "-t", "8"]
    command += ["--prompt", str(row.prompt), "--gen", "256", *row.flags, *extra]
    if row.free_gib:
        command = [sys.executable, str(HERE / "ballast.py"), str(row.free_gib), *command]
    result: dict[str, Any] = json.loads(subprocess.check_output(command))
    return result


def summary(name: str, result: dict[str, Any]) -> str:
    predicted, hits = result["predicted"], result["expert_hit_rate"]
    return (
        f"{name}: prefill {result['prefill_tps']:.0f} (predicted {predicted['prefill_tps']:.0f}), "
        f"decode {result['decode_tps']:.1f} (predicted {predicted['decode_tps']:.1f}) tokens/s, "
        f"hits {hits:.1%}, {result['host_bytes_per_token'] / 1e6:.0f} MB a token from the host, "
        f"first token {result['first_token_s']:.1f} s, "
        f"process {result['peak_rss_bytes'] / 2**30:.2f} GiB, "
        f"{(result['min_free_vram_bytes'] or 0) / 2**20:.0f} MiB of VRAM free"
    )


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--models", type=Path, required=True, help="where models are kept")
    parser.add_argument("--json", type=Path, help="a file to append each result to, as a line")
    args = parser.parse_args(sys.argv[1:split])
    for name in args.rows:
        result = measure(ROWS[name], model_for(ROWS[name], args.models), sys.argv[split + 1 :])
        print(summary(name, result), flush=True)
        if args.json:
            with args.json.open("a") as file:
                print(json.dumps({"row": name, **result}), file=file)


if __name__ == "__main__":
    main()
