"""Times llama.cpp as `orlop bench` times orlop: a prompt, and then decoding at its depth."""

import json
import statistics
import subprocess
from collections.abc import Sequence

DEFAULT_FLAGS = "-fitt 512"
"""Its automatic fit."""
COMMON_FLAGS = "-fa on -lm none"
BEST_FLAGS = {
    "E1": ("-ncmoe 40 -ub 4096", "-cmoe --moe-cache-mib 5400 -ub 512"),
    "E2": ("-ncmoe 40 -ub 4096", "-cmoe --moe-cache-mib 4800 -ub 512"),
    "K2": ("-ncffn 28 -ub 512",) * 2,
    "D1": ("-ncffn 29 -ub 512",) * 2,
    "R1": ("-ub 2048",) * 2,
    "R2": ("-ub 2048", "-ub 4096"),
    "R3": ("-ub 2048",) * 2,
    "R4": ("-ub 2048",) * 2,
}
"""For each row, the best settings known for its prefill and for its decode."""


def best_flags(row: str) -> list[str]:
    return [f"{COMMON_FLAGS} {flags}" for flags in BEST_FLAGS.get(row, (DEFAULT_FLAGS,) * 2)]


def peer_speeds(
    command: Sequence[object], prompt: int, generated: int, flags: Sequence[str] = ("", "")
) -> dict[str, float]:
    """`command` runs llama-bench on a model, with `flags` for prefill and for decode.

    A failure is a CalledProcessError with its stderr.
    """
    tests = {
        "prefill_tps": (*flags[0].split(), "-p", prompt, "-n", 0),
        "decode_tps": (*flags[1].split(), "-p", 0, "-n", generated, "-d", prompt),
    }
    speeds = {}
    for name, test in tests.items():
        words = [str(word) for word in (*command, *test, "-o", "json")]
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        speeds[name] = float(statistics.median(json.loads(output)[0]["samples_ts"]))
    return speeds


def last_words(failure: subprocess.CalledProcessError) -> str:
    return str((failure.stderr.strip().splitlines() or ["no message"])[-1])
