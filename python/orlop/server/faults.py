"""Failures, and the shapes that clients expect them in."""

import json
import logging
import re
import traceback
from pathlib import Path
from typing import Any

from starlette.responses import Response

from ..cancellation import check_cancelled
from ..engine.request import PromptTooLongError, QueueFullError
from ..errors import Error, FileError, ReadError, TemplateError, UsageError, printable

log = logging.getLogger("orlop")

SLICE_ITEMS = 1 << 14
SLICE_OBJECTS = 32
"""Each may hold a token's 100 probabilities. A list of no more may be of whole replies."""
_QUOTATION = re.compile(r"(?<!\w)['\"`\[{]|\n")

OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
ANTHROPIC_TYPES = OPENAI_TYPES | {
    413: "request_too_large",
    500: "api_error",
    501: "api_error",
    503: "overloaded_error",
}


class HttpError(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Error) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, QueueFullError | ReadError):
        return 503
    return 400 if isinstance(error, UsageError | TemplateError | FileError) else 500


def expected(error: Exception) -> Error:
    """The text of an unforeseen exception may quote a prompt, so only its kind is sent."""
    if isinstance(error, Error):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    places = " < ".join(f"{Path(at.filename).name}:{at.lineno}" for at in reversed(frames))
    log.error(f"A request failed with {type(error).__name__} at {places}")
    log.debug(f"It said: {error}")
    return Error(f"orlop failed with {type(error).__name__}; report it, with the server's log")


def openai_error(error: Error) -> dict[str, Any]:
    if isinstance(error, PromptTooLongError):
        # Clients match this wording to know that they must compact.
        details: dict[str, Any] = {
            "type": "exceed_context_size_error",
            "code": "context_length_exceeded",
            "message": f"request ({error.prompt_tokens} tokens) exceeds the available context "
            f"size ({error.max_prompt_tokens} tokens)",
            "n_prompt_tokens": error.prompt_tokens,
            "n_ctx": error.context,
        }
    else:
        status = status_of(error)
        kind = OPENAI_TYPES.get(status, "invalid_request_error")
        details = {"message": str(error), "type": kind, "code": status}
    return {"error": details}


def anthropic_error(error: Error) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, PromptTooLongError):
        message = (
            f"prompt is too long: {error.prompt_tokens} tokens > {error.max_prompt_tokens} maximum"
        )
    kind = ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def encode(value: Any) -> bytes:
    """ASCII, since a request may hold half a surrogate pair, and replies can quote requests."""
    return json.dumps(value, separators=(",", ":")).encode()


def encode_in_slices(value: Any) -> bytes:
    """For a worker thread. Encoding millions of tokens in one call would keep the GIL too long."""
    if isinstance(value, dict):
        pairs = (encode(key) + b":" + encode_in_slices(item) for key, item in value.items())
        return b"{%s}" % b",".join(pairs)
    if not isinstance(value, list):
        return encode(value)
    size = SLICE_OBJECTS if value and isinstance(value[-1], dict) else SLICE_ITEMS
    if len(value) <= size == SLICE_OBJECTS:
        return b"[%s]" % b",".join(map(encode_in_slices, value))
    slices = []
    for start in range(0, len(value), size):
        check_cancelled()
        slices.append(encode(value[start : start + size])[1:-1])
    return b"[%s]" % b",".join(slices)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def log_refusal(path: str, error: Error) -> None:
    """A message may quote the request, so without `-v` it is cut where a quotation starts."""
    cause = str(error)
    if not (isinstance(error, HttpError) or log.isEnabledFor(logging.DEBUG)):
        shown = _QUOTATION.split(cause, 1)[0]
        if isinstance(error, TemplateError):
            shown = "the chat template cannot take this request"
        cause = cause if shown == cause else f"{shown.rstrip()}... (-v shows the rest)"
    log.warning(printable(f"Refused {path:.100} with {status_of(error)}: {cause:.500}"))


def error_response(path: str, error: Error, logged: bool = True) -> Response:
    if logged:
        log_refusal(path, error)
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    response = json_response(shape(error), status_of(error))
    if response.status_code == 503:
        response.headers["retry-after"] = "2"
    return response
