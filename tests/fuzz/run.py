"""Fuzzes one parser with atheris: `python tests/fuzz/run.py TARGET FOLDER`.

A target is a module here with `seeds()`, `mutate(data, rng)` and `check(data)`. FOLDER keeps its
corpus, its totals and one input for each kind of failure, so a later run goes on from there.
It needs `pip install atheris`.

An input fails if it raises anything but orlop's own errors, gives a message that is not one short
line, or passes the limits on time and memory below. Coverage guides the search through the Python
code only, and the Rust code runs without a sanitiser.
"""

import argparse
import importlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
TARGETS = ("models", "slots", "plans", "calls")
MEMORY_MIB = 2048
MAX_GROWTH_MIB = 200
MAX_CPU_S = 10
"""For one input. It is CPU time, so that a busy machine gives no false alarm."""
ROUND_CPU_S = 600
NOTE_EVERY_CPU_S = 5


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def ran_too_long(*_):
    raise TimeoutError(f"one input took over {MAX_CPU_S} s of CPU time")


def record(folder, error, data):
    # A bad message is filed under the place that wrote it.
    origin = (error.__context__ or error) if isinstance(error, AssertionError) else error
    frames = traceback.extract_tb(origin.__traceback__)
    frame = next((f for f in reversed(frames) if "orlop" in f.filename), frames[-1])
    path = folder / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
    if not path.exists():
        path.write_bytes(data)
        path.with_suffix(".txt").write_text("".join(traceback.format_exception(error)))


def fuzz(name, folder, seconds):
    """One round, in this process. A failure is recorded and the round goes on."""
    import atheris

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MIB << 20,) * 2)
    with atheris.instrument_imports(include=["orlop"]):
        target = importlib.import_module(f"fuzz.{name}")
    seeds = target.seeds()
    for index, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{index}").write_bytes(seed)
    signal.signal(signal.SIGPROF, ran_too_long)
    noted = began = time.process_time()
    runs = 0

    def run(data):
        nonlocal noted, runs
        before_mib, runs = peak_mib(), runs + 1
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        try:
            target.check(data)
            assert peak_mib() - before_mib < MAX_GROWTH_MIB, "one input took too much memory"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Rust panic is no Exception
            record(folder / "failures", error, data)
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_over = (now := time.process_time()) - began >= seconds
        if is_over or now - noted >= NOTE_EVERY_CPU_S:
            with (folder / "rounds.jsonl").open("a") as file:
                print(json.dumps({"runs": runs, "cpu_s": now - noted}), file=file)
            noted, runs = now, 0
        if is_over:
            os._exit(0)

    def mutate(data, most_bytes, seed):
        rng = random.Random(seed)
        if rng.random() < 0.3:
            return atheris.Mutate(data, most_bytes)
        return target.mutate(rng.choice(seeds) if rng.random() < 0.3 else data, rng)[:most_bytes]

    flags = [f"-max_len={2 * max(map(len, seeds)) + 2048}", f"-rss_limit_mb={MEMORY_MIB}"]
    flags += ["-timeout=600", f"-artifact_prefix={folder / 'failures'}/", "-verbosity=0"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def totals(folder):
    path = folder / "rounds.jsonl"
    rounds = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    return sum(each["runs"] for each in rounds), sum(each["cpu_s"] for each in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu-minutes", type=float, default=20, help="with earlier runs")
    parser.add_argument("--round", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = args.folder / args.target
    for part in ("corpus", "failures", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    if args.round:
        sys.path[:1] = [str(ROOT / "tests"), str(ROOT / "bench")]
        fuzz(args.target, folder, args.round)

    status = 0
    while not status and (left_s := 60 * args.cpu_minutes - totals(folder)[1]) > 0:
        command = [sys.executable, __file__, args.target, args.folder]
        command += ["--round", str(min(left_s, ROUND_CPU_S))]
        scratch = folder / "scratch"
        settings = {"TMPDIR": scratch, "ORLOP_CACHE": scratch, "OPENBLAS_NUM_THREADS": "1"}
        status = subprocess.run(command, env=os.environ | settings).returncode
    runs, cpu_s = totals(folder)
    failures = [path for path in (folder / "failures").iterdir() if not path.suffix]
    print(f"{args.target}: {runs} runs in {cpu_s / 60:.1f} CPU minutes", *failures, sep="\n")
    sys.exit(1 if status or failures else 0)


if __name__ == "__main__":
    main()
