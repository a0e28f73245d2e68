"""Routes that work on text, and take no slot."""

from typing import Any

from ..cancellation import check_cancelled
from . import generation
from .body import MAX_VALUES
from .faults import HttpError
from .fields import Fields
from .protocols.adapter import TurnAdapter
from .protocols.chat import Chat
from .service import Service


def count_tokens(protocol: type[TurnAdapter], service: Service, body: Fields) -> dict[str, Any]:
    tokens = len(service.turn(body, protocol.conversation(body)).ids)
    kind = {} if protocol.label == "messages" else {"object": "response.input_tokens"}
    return {**kind, "input_tokens": tokens}


def apply_template(service: Service, body: Fields) -> dict[str, str]:
    return {"prompt": service.turn(body, Chat.conversation(body)).text}


def tokenize(service: Service, body: Fields) -> dict[str, list[Any]]:
    tokenizer = service.engine.tokenizer
    special = body.get("parse_special", bool, True)
    given = body.raw("content")
    items = given if isinstance(given, list) else [body.get("content", str, "")]
    ids = list(generation.token_ids(items, tokenizer, special))
    if body.get("add_special", bool, False):
        ids = service.with_start_token(ids)
    if not body.get("with_pieces", bool, False):
        return {"tokens": ids}
    if len(ids) > MAX_VALUES:
        raise HttpError(413, f"with_pieces lists at most {MAX_VALUES} tokens; send less text")
    return {"tokens": [{"id": id, "piece": _piece(tokenizer.token_bytes(id))} for id in ids]}


def detokenize(service: Service, body: Fields) -> dict[str, str]:
    tokenizer = service.engine.tokenizer
    ids = generation.token_ids(body.get("tokens", list, []), tokenizer)
    return {"content": tokenizer.decode(ids)}


def _piece(spelling: bytes) -> str | list[int]:
    check_cancelled()
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
