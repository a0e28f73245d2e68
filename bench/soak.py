"""Many clients with random lengths and disconnects, on a pool of a quarter of their demand.

Starts its own server on loopback. Fails on an error status or event, a hang, a reply that differs
from an earlier one to the same request, growing memory, or KV that no sequence owns at the end.
Arguments after `--` go to `orlop serve`.
"""

import argparse
import itertools
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from served import CHAT, Json, Server, split_arguments

LONGEST_PROMPT = 200
LONGEST_REPLY = 400
TOPICS = 64
PATHS = (CHAT, "/v1/messages", "/v1/responses", "/completion")
HOST_CACHE_MIB = 32
MAX_GROWTH_BYTES = 32 << 20


def server_arguments(clients: int) -> tuple[object, ...]:
    """Slots for half the clients, so that the pool and not the slots runs out."""
    demand = clients * (LONGEST_PROMPT + LONGEST_REPLY) // 2
    context = max(demand // 4, LONGEST_PROMPT + 2 * LONGEST_REPLY)
    return "-c", context, "-np", max(clients // 2, 1), "--cache-ram", HOST_CACHE_MIB, "--exact"


class Soak:
    def __init__(self, server: Server, seed: int) -> None:
        self.server = server
        self.seed = seed
        rng = random.Random(seed)
        self.topics = [server.filler(LONGEST_PROMPT - 20, rng) for _ in range(TOPICS)]
        self.replies: dict[str, list[int]] = {}

    def run(self, clients: int, seconds: float, requests: int) -> Json:
        """Each client stops after `seconds` or `requests`. Raises at the first fault."""
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(clients) as pool:
            work = [pool.submit(self._client, number, end, requests) for number in range(clients)]
            resident = [self.server.memory_bytes("VmRSS")]
            while not all(future.done() for future in work):
                time.sleep(min(seconds / 200, 0.5))
                resident.append(self.server.memory_bytes("VmRSS"))
        outcomes = sum((future.result() for future in work), Counter[str]())
        half = (len(resident) + 1) // 2
        engine = self._emptied()
        return {
            **outcomes,
            **{name: engine[name] for name in ("parks", "restores", "pauses", "cached_tokens")},
            "peak_bytes": max(resident),
            "second_half_growth_bytes": max(resident) - max(resident[:half]),
        }

    def _client(self, number: int, end: float, requests: int) -> Counter[str]:
        rng, outcomes = random.Random(f"{self.seed} {number}"), Counter[str]()
        while outcomes.total() < requests and time.monotonic() < end:
            outcomes[self._request(rng)] += 1
        return outcomes

    def _request(self, rng: random.Random) -> str:
        topic, path = rng.choice(self.topics), rng.choice(PATHS)
        text = topic[: len(topic) * rng.randint(1, 8) // 8]
        body: Json = {"max_tokens": rng.randint(1, LONGEST_REPLY), "ignore_eos": True}
        body |= {"prompt": text, "input": text, "messages": [{"role": "user", "content": text}]}
        body |= {"temperature": 0, "stream": rng.random() < 0.7}
        if rng.random() < 0.1:
            connection = self.server.begin(path, body)
            time.sleep(rng.random() * 0.1)
            connection.close()
            return "left_early"
        answer = self.server.send(path, body)
        if answer.status != 200:
            raise RuntimeError(f"{path} gave {answer.status}: {answer.text()}")
        patience = rng.randint(1, 40) if body["stream"] and rng.random() < 0.3 else None
        stream = answer.events() if body["stream"] else iter([answer.json()])
        events = list(itertools.islice(stream, patience))
        answer.close()
        if failed := [
            it for it in events if it.get("error") or it.get("type") == "response.failed"
        ]:
            raise RuntimeError(f"{path} failed: {failed}")
        if path == "/completion":
            self._compare(text, [token for event in events for token in event["tokens"]])
        if patience:
            return "left_in_the_stream"
        last = json.dumps(events[-1])
        if not any(word in last for word in ('"timings"', '"usage"', '"message_stop"')):
            raise RuntimeError(f"{path} broke off after {last}")
        return "finished"

    def _compare(self, prompt: str, tokens: list[int]) -> None:
        """Under --exact, neither pauses nor reuse may change a greedy reply."""
        earlier = self.replies.setdefault(prompt, tokens)
        if earlier[: len(tokens)] != tokens[: len(earlier)]:
            raise RuntimeError(f"a reply changed from {earlier} to {tokens}")

    def _emptied(self) -> Json:
        for slot in self.server.call("/slots"):
            self.server.call(f"/slots/{slot['id']}?action=erase", {})
        for _ in range(100):
            status = self.server.call("/status")
            engine: Json = status["engine"]
            kv_bytes = sum(pool["bytes"]["kv"] for pool in status["memory"])
            if not (
                kv_bytes or engine["pool_used_tokens"] or engine["running"] + engine["waiting"]
            ):
                return engine
            time.sleep(0.1)
        raise RuntimeError(f"with every client gone and every slot erased, there is still {status}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=32, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    own, extra = split_arguments()
    args = parser.parse_args(own)
    with Server(args.model, *server_arguments(args.clients), *extra, timeout_s=300) as server:
        result = Soak(server, args.seed).run(args.clients, args.seconds, sys.maxsize)
        result["exit_status"] = server.stop()
    print(json.dumps(result))
    return int(result["exit_status"] or result["second_half_growth_bytes"] > MAX_GROWTH_BYTES)


if __name__ == "__main__":
    sys.exit(main())
