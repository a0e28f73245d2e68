"""Keeps a stream alive while its request waits for a model, before any adapter exists."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.types import Message, Send

from ..errors import Error
from .exchange import STREAM_HEADERS
from .protocols.adapter import COMMENT


class EarlyStream:
    """Stands in for a request's `send`. Once it has sent headers, a refusal becomes an event."""

    def __init__(self, send: Send, path: str) -> None:
        self._send = send
        self._error_name = b"event: error\n" if path.startswith("/v1/messages") else b""
        self._started = self._refused = False

    async def __call__(self, message: Message) -> None:
        if self._started and message["type"] == "http.response.start":
            self._refused = message["status"] != 200
        elif self._refused:
            await self._send(
                {**message, "body": self._error_name + b"data: %s\n\n" % message["body"]}
            )
        else:
            await self._send(message)

    @contextmanager
    def kept_alive(
        self, interval_s: float, is_streamed: Callable[[], Awaitable[bool]]
    ) -> Iterator[None]:
        """A wait that ends within one interval sends nothing, so a refusal keeps its status."""

        async def keep_alive() -> None:
            await asyncio.sleep(interval_s)
            # A bad body is refused when the wait is over.
            with suppress(Error):
                if await is_streamed():
                    start = {"type": "http.response.start", "status": 200}
                    await self._send(start | {"headers": STREAM_HEADERS[:]})
                    self._started = True
            while self._started:
                await self._send({"type": "http.response.body", "body": COMMENT, "more_body": True})
                await asyncio.sleep(interval_s)

        task = asyncio.create_task(keep_alive())
        try:
            yield
        finally:
            task.cancel()
