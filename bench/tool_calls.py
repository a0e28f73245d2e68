"""Ask a real model for tool calls under `tool_choice: auto`, and check each against its schema.

Fails if a call does not fit, or if the model makes none.
"""

import argparse
import json
import sys
from collections import Counter
from typing import Any

from jsonschema import Draft202012Validator

import orlop

SCHEMAS: dict[str, Any] = {
    "forecast": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "unit": {"enum": ["C", "F"]},
        },
        "required": ["city", "days", "unit"],
        "additionalProperties": False,
    },
    "set_alarm": {
        "type": "object",
        "properties": {
            "time": {"type": "string", "pattern": "^[0-2][0-9]:[0-5][0-9]$"},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 3},
        },
        "required": ["time", "days"],
        "additionalProperties": False,
        "$defs": {"day": {"enum": ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]}},
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
QUESTIONS = [
    "What will the weather be in Lisbon over the next ten days?",
    "Wake me at half past six on Monday and Friday.",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    counts: Counter[str] = Counter()
    with orlop.load(args.model, context=2048, threads=args.threads) as engine:
        for seed in range(args.seeds):
            question = {"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}
            reply = engine.chat([question], tools=TOOLS, seed=seed, max_tokens=args.max_tokens)
            counts[f"replies_ending_with_{reply.finish_reason}"] += 1
            for call in reply.tool_calls:
                schema = SCHEMAS.get(call.name, False)
                counts["calls"] += 1
                counts["calls_that_fit"] += Draft202012Validator(schema).is_valid(call.arguments)
            print(seed, json.dumps(reply.message), file=sys.stderr)
    print(json.dumps(counts))
    return 0 if counts["calls_that_fit"] == counts["calls"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
