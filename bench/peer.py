"""Times llama.cpp as `orlop bench` times orlop: a prompt, and then decoding at its depth."""

import json
import statistics
import subprocess
from collections.abc import Sequence

DEFAULT_FLAGS = "-fitt 512"
"""Its automatic fit."""


def peer_speeds(command: Sequence[object], prompt: int, generated: int) -> dict[str, float]:
    """`command` runs llama-bench on a model. A failure is a CalledProcessError with its stderr."""
    tests = {
        "prefill_tps": ("-p", prompt, "-n", 0),
        "decode_tps": ("-p", 0, "-n", generated, "-d", prompt),
    }
    speeds = {}
    for name, test in tests.items():
        words = [str(word) for word in (*command, *test, "-o", "json")]
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        speeds[name] = float(statistics.median(json.loads(output)[0]["samples_ts"]))
    return speeds


def last_words(failure: subprocess.CalledProcessError) -> str:
    return str((failure.stderr.strip().splitlines() or ["no message"])[-1])
