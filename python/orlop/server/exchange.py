"""Runs an adapter's requests on the engine, for as long as its client is there."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..engine.generation import Generation
from ..engine.request import Event, Failed, Finished, PromptLogprobs, PromptTooLongError
from ..errors import Error
from .conversation import Json
from .faults import HttpError, encode, encode_in_slices, error_response, expected, log_refusal
from .protocols.adapter import Adapter, Frame

log = logging.getLogger("orlop")

Encoder = Callable[[Any], bytes]

TICK_S = 0.01
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Relay:
    """Carries events from the scheduler's thread to the event loop.

    Waking the loop hands it the GIL between two steps, while the GPU waits. So only the first
    event after a silence wakes it, and from then on it comes back by itself each tick.
    """

    def __init__(self) -> None:
        self.exchanges: set[Exchange] = set()
        self.ended: Error | None = None
        self._posted: deque[tuple[Exchange, int, Event]] = deque()
        self._ticking = False

    def post(self, exchange: "Exchange", index: int, event: Event) -> None:
        self._posted.append((exchange, index, event))
        if not self._ticking:
            self._ticking = True
            exchange.loop.call_soon_threadsafe(self._tick)

    def end_all(self, error: Error) -> None:
        self.ended = error
        for exchange in self.exchanges:
            exchange.deliver(0, Failed(error))

    def _tick(self) -> None:
        if not self._posted:
            self._ticking = False
            # A post between the test and the store has woken nobody.
            if not self._posted:
                return
            self._ticking = True
        while self._posted:
            exchange, index, event = self._posted.popleft()
            exchange.deliver(index, event)
        asyncio.get_running_loop().call_later(TICK_S, self._tick)


class Exchange(Response):
    """A client that reads slowly only lets events pile up here, at most a context's worth."""

    def __init__(self, adapter: Adapter, relay: Relay) -> None:
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self._adapter = adapter
        self._relay = relay
        self._settings = adapter.service.settings
        self._scores = any(
            it.logprobs is not None or it.prompt_logprobs is not None for it in adapter.requests
        )
        self._generations: list[Generation] = []
        self._inbox: list[tuple[int, Event]] = []
        self._arrived = asyncio.Event()

    def deliver(self, index: int, event: Event) -> None:
        self._inbox.append((index, event))
        self._arrived.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._relay.exchanges.add(self)
        answer = asyncio.ensure_future(self._answer(scope, receive, send))
        # The body has been read, so all that can still arrive is the disconnect.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answer, departure), return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
            else:
                log.info(f"{self._adapter.label}: the client left.")
        except TimeoutError:
            log.warning(f"{self._adapter.label}: the client stopped reading, and was dropped.")
        finally:
            answer.cancel()
            departure.cancel()
            self._relay.exchanges.discard(self)
            self._cancel()

    def _cancel(self) -> None:
        for generation in self._generations:
            generation.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        try:
            self._submit()
            if not self._adapter.stream:
                async for _ in self._frames():
                    pass
                data = await self._encoded(lambda encode: encode(self._adapter.whole()))
                response = Response(data, media_type="application/json")
        except Exception as error:
            self._cancel()
            response = error_response(scope["path"], expected(error))
        await (
            self._stream(scope["path"], send)
            if response is None
            else response(scope, receive, send)
        )

    async def _encoded(self, write: Callable[[Encoder], bytes]) -> bytes:
        """Probabilities can run to many megabytes, which would hold up the event loop."""
        return await asyncio.to_thread(write, encode_in_slices) if self._scores else write(encode)

    def _submit(self) -> None:
        adapter = self._adapter
        try:
            if refusal := self._relay.ended or adapter.overflow:
                raise refusal
            for index, request in enumerate(adapter.requests):
                listener = partial(self._relay.post, self, index)
                self._generations.append(adapter.service.engine.submit(request, listener))
        except PromptTooLongError as error:
            if not adapter.streams_overflow:
                raise
            self.deliver(0, Failed(error))

    async def _frames(self) -> AsyncGenerator[list[Frame], None]:
        """Whatever is ready to send, or a keep-alive. A failure is raised after what led to it."""
        adapter = self._adapter
        interval_s = self._settings.keep_alive_s if adapter.stream else None
        unfinished = len(adapter.requests)
        yield list(adapter.opening())
        sent = spoke = time.monotonic()
        while True:
            due_s = interval_s and max(sent + interval_s - time.monotonic(), 0)
            frames: list[Frame] = []
            for index, event in await self._take(due_s):
                if isinstance(event, Failed):
                    yield frames
                    raise event.error
                if isinstance(event, Finished):
                    event = replace(event, reason="limit") if index in adapter.stopped else event
                    self._note(event)
                    unfinished -= 1
                # An adapter does its work as its frames are read.
                written = adapter.receive(index, event)
                if isinstance(event, PromptLogprobs):
                    await asyncio.to_thread(frames.extend, written)
                else:
                    frames += written
                if index in adapter.stopped:
                    self._generations[index].cancel()
                if not unfinished:
                    yield [*frames, *adapter.closing()]
                    return
            now = time.monotonic()
            if frames:
                sent = spoke = now
                yield frames
            elif interval_s and now >= sent + interval_s:
                sent = now
                yield list(adapter.keep_alive(now - spoke))

    async def _take(self, timeout_s: float | None) -> list[tuple[int, Event]]:
        timer = None if timeout_s is None else self.loop.call_later(timeout_s, self._arrived.set)
        await self._arrived.wait()
        if timer:
            timer.cancel()
        self._arrived.clear()
        events, self._inbox = self._inbox, []
        return events

    async def _stream(self, path: str, send: Send) -> None:
        async def write(frames: Iterable[Frame], more: bool) -> None:
            data = await self._encoded(partial(self._encode, frames))
            async with asyncio.timeout(self._settings.timeout_s):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS[:]})
        last: Iterable[Frame] = ()
        try:
            async with aclosing(self._frames()) as batches:
                async for frames in batches:
                    await write(frames, True)
        except TimeoutError:
            raise
        except Exception as error:
            self._cancel()
            log_refusal(path, failure := expected(error))
            last = self._adapter.failure(failure)
        await write(last, False)

    def _encode(self, frames: Iterable[Frame], encode: Encoder) -> bytes:
        def event(frame: Json) -> bytes:
            name = f"event: {frame['type']}\n".encode() if self._adapter.named_events else b""
            return b"%sdata: %s\n\n" % (name, encode(frame))

        return b"".join(frame if isinstance(frame, bytes) else event(frame) for frame in frames)

    def _note(self, end: Finished) -> None:
        if end.reason == "cancelled":
            raise HttpError(503, "the engine dropped the request; send it again")
        log.info(
            f"{self._adapter.label}: {end.prompt_tokens} tokens in, {end.cached_tokens} of them "
            f"reused ({end.prefill_s:.2f} s); {end.generated_tokens} out ({end.decode_s:.2f} s); "
            f"ended by {end.reason}."
        )
