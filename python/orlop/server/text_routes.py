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


def tokenizer_info(service: Service) -> dict[str, str | None]:
    """vLLM's route. Where lm-eval finds it, it needs no tokenizer of its own."""
    tokenizer = service.engine.tokenizer
    ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return {name: None if id is None else tokenizer.decode([id]) for name, id in ends.items()}


def _token_ids(service: Service, body: Fields) -> list[int]:
    """`content` is llama-server's field. vLLM's are `messages`, and `prompt` with a start token."""
    name = body.first("content", "prompt", "messages")
    if name == "messages":
        return service.turn(body, Chat.conversation(body)).ids
    items = body.raw(name) if isinstance(body.raw(name), list) else [body.get(name, str, "")]
    special = body.get("parse_special", bool, True)
    # `list` would keep the GIL until the last of what may be millions.
    ids = [id for id in generation.token_ids(items, service.engine.tokenizer, special)]  # noqa: C416
    starts = body.get(body.first("add_special", "add_special_tokens"), bool, name == "prompt")
    return service.engine.tokenizer.with_start(ids) if starts else ids


def tokenize(service: Service, body: Fields) -> dict[str, list[Any]]:
    tokenizer, ids = service.engine.tokenizer, _token_ids(service, body)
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
