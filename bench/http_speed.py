"""Compare decoding through HTTP with `orlop bench`, for one sequence and for several.

Prompts are cached first, and the rate runs from the first token that any client gets to the last.
Fails if one sequence is below --least-share of `orlop bench`. Arguments after `--` go to both.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from served import Client, Server, orlop, split_arguments

TEMPLATE_TOKENS = 16


def decode_tps(client: Client, sequences: int, prompt: int, generated: int, runs: int) -> float:
    rng = random.Random(sequences)
    texts = [client.filler(prompt - TEMPLATE_TOKENS, rng) for _ in range(sequences)]
    conversations = [[{"role": "user", "content": text}] for text in texts]
    rates = []
    with ThreadPoolExecutor(sequences) as pool:
        list(pool.map(lambda messages: client.chat(messages, 2), conversations))
        for _ in range(runs):
            replies = list(pool.map(lambda it: client.chat(it, generated + 1), conversations))
            tokens = sum(reply.usage["completion_tokens"] - 1 for reply in replies)
            seconds = max(it.ended for it in replies) - min(it.first_token for it in replies)
            rates.append(tokens / seconds)
    return float(statistics.median(rates))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--gen", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--least-share", type=float, default=0.95)
    parser.add_argument("--free-gib", type=float, help="leave only this much VRAM free")
    own, extra = split_arguments()
    args = parser.parse_args(own)

    slow = False
    for sequences in args.sequences:
        context = sequences * (args.prompt + args.gen + 512)
        shared = (args.model, "-np", sequences, "-c", context, *extra)
        sizes = ("--prompt", args.prompt, "--gen", args.gen, "--runs", args.runs)
        command = orlop("bench", *shared, *sizes, "--json", free_gib=args.free_gib)
        bench_tps = json.loads(subprocess.check_output(command))["decode_tps"]
        # `orlop bench` never drafts.
        with Server(
            *shared, "--spec-type", "none", free_gib=args.free_gib, timeout_s=600
        ) as server:
            http_tps = decode_tps(server, sequences, args.prompt, args.gen, args.runs)
        share = http_tps / bench_tps
        result = {"bench_tps": bench_tps, "http_tps": http_tps, "share": share}
        print(json.dumps({"sequences": sequences, **result}), flush=True)
        slow |= sequences == 1 and share < args.least_share
    return int(slow)


if __name__ == "__main__":
    sys.exit(main())
