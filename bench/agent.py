"""Replay a coding agent through HTTP: a long history, short turns, and a side request after each.

Fails if a turn computes over 64 tokens more than its prompt grew by, or if the median time to
the first token is over the limit. Arguments after `--` go to `orlop serve`.
"""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from served import Client, Json, Server, split_arguments

SLACK_TOKENS = 64
REPLY_TOKENS = 32


def replay(client: Client, history_tokens: int, turns: int, turn_tokens: int) -> Iterator[Json]:
    """The first result is for the history, which nothing can have cached."""
    rng = random.Random(0)

    def message(role: str, tokens: int) -> Json:
        return {"role": role, "content": client.filler(tokens, rng)}

    messages = [message("system", history_tokens // 2), message("user", history_tokens // 2)]
    known_tokens = 0
    for turn in range(turns + 1):
        reply = client.chat(messages, REPLY_TOKENS)
        prompt_tokens = reply.usage["prompt_tokens"]
        side = client.chat([message("user", turn_tokens)], REPLY_TOKENS)
        yield {
            "turn": turn,
            "prompt_tokens": prompt_tokens,
            "new_tokens": prompt_tokens - known_tokens,
            "computed_tokens": prompt_tokens
            - reply.usage["prompt_tokens_details"]["cached_tokens"],
            "first_token_s": round(reply.first_token - reply.sent, 3),
            "side_first_token_s": round(side.first_token - side.sent, 3),
        }
        known_tokens = prompt_tokens
        messages += {"role": "assistant", "content": reply.text}, message("user", turn_tokens)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--free-gib", type=float, help="leave only this much VRAM free")
    parser.add_argument("--history", type=int, default=30000, help="tokens")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--turn-tokens", type=int, default=500)
    parser.add_argument("--limit-s", type=float, default=0.8)
    own, extra = split_arguments()
    args = parser.parse_args(own)
    context = args.history + (args.turns + 4) * (args.turn_tokens + 2 * SLACK_TOKENS) + 2048

    results = []
    # Synthetic weights repeat themselves, which drafts would turn into a false speed.
    options = (args.model, "-np", 2, "-c", context, "--spec-type", "none", *extra)
    with Server(*options, free_gib=args.free_gib, timeout_s=600) as server:
        print("".join(server.log), file=sys.stderr)
        for result in replay(server, args.history, args.turns, args.turn_tokens):
            print(json.dumps(result), flush=True)
            results.append(result)
    median_s = statistics.median(result["first_token_s"] for result in results[1:])
    excess = max(result["computed_tokens"] - result["new_tokens"] for result in results[1:])
    print(json.dumps({"median_first_token_s": median_s, "most_tokens_computed_again": excess}))
    return int(excess > SLACK_TOKENS or median_s >= args.limit_s)


if __name__ == "__main__":
    sys.exit(main())
