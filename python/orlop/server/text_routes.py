"""Routes that work on text, and take no slot."""

from typing import Any

from . import generation
from .fields import Fields
from .protocols.chat import Chat
from .protocols.messages import Messages
from .service import Service


def count_tokens(service: Service, body: Fields) -> dict[str, int]:
    return {"input_tokens": len(service.turn(body, Messages.conversation(body)).ids)}


def apply_template(service: Service, body: Fields) -> dict[str, str]:
    return {"prompt": service.turn(body, Chat.conversation(body)).text}


def tokenize(service: Service, body: Fields) -> dict[str, list[Any]]:
    tokenizer = service.engine.tokenizer
    special = body.get("parse_special", bool, True)
    ids = tokenizer.encode(body.get("content", str, ""), special=special)
    if body.get("add_special", bool, False):
        ids = service.with_start_token(ids)
    if not body.get("with_pieces", bool, False):
        return {"tokens": ids}
    return {"tokens": [{"id": id, "piece": _piece(tokenizer.token_bytes(id))} for id in ids]}


def detokenize(service: Service, body: Fields) -> dict[str, str]:
    tokenizer = service.engine.tokenizer
    ids = generation.token_ids(body.get("tokens", list, []), tokenizer)
    return {"content": tokenizer.decode(ids)}


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
