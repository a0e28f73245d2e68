"""Accepts connections, within limits on their number and on how long their headers may take."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Collection

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..system import MAX_CONNECTIONS
from .guard import MAX_HEADER_BYTES

log = logging.getLogger("orlop")

HEADERS_DUE_S = 10
SPARE_DESCRIPTORS = 16
"""Left for files and modules, once the system has run out."""
MIN_SILENCE_S = 0.5
RETRY_S = 0.05
SHORTAGE_S = 60
"""How long a shortage of descriptors lowers the limit, and the time between its log lines."""


class Connection(H11Protocol):
    """uvicorn would wait for ever for a request's headers."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard_at = time.monotonic()
        self._watch(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._heard_at = time.monotonic()
        self._watch(self.conn.their_state is h11.IDLE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch(False)
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        cause = f"it is not HTTP, or its headers are over {MAX_HEADER_BYTES >> 10} KiB"
        log.warning(f"Refused a request with 400: {cause}")
        super().send_400_response(msg)

    @property
    def silent_s(self) -> float:
        """How long it has been the client's turn to send."""
        awaited = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return time.monotonic() - self._heard_at if awaited else 0

    def _watch(self, awaits_headers: bool) -> None:
        if awaits_headers and self._deadline is None:
            self._deadline = self.loop.call_later(HEADERS_DUE_S, self._time_out)
        elif self._deadline and not awaits_headers:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        # Browsers open connections that they never use.
        if self.conn.trailing_data[0]:
            log.warning(f"Refused a request: its headers took over {HEADERS_DUE_S} s")
        self.transport.close()


async def accept(
    listener: socket.socket, connect: Callable[[], Connection], connections: Collection[Connection]
) -> None:
    """At the limit, the connection that has been silent longest makes way, or else new ones wait.

    asyncio's own loop has no limit, and prints a traceback for every descriptor that it lacks.
    """
    loop, limit, shortage_ends = asyncio.get_running_loop(), MAX_CONNECTIONS, -math.inf
    listener.setblocking(False)

    def note_shortage(cause: str) -> None:
        nonlocal shortage_ends
        if time.monotonic() > shortage_ends:
            shortage_ends = time.monotonic() + SHORTAGE_S
            log.warning(f"{cause}, so silent connections are closed and new ones wait.")

    while True:
        if time.monotonic() > shortage_ends:
            limit = MAX_CONNECTIONS
        if len(connections) >= limit:
            note_shortage(f"{limit} connections are open")
            quietest = max(connections, key=lambda connection: connection.silent_s)
            if is_silent := quietest.silent_s > MIN_SILENCE_S:
                quietest.transport.abort()
            await asyncio.sleep(0 if is_silent else RETRY_S)
            continue
        try:
            client, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(connect, client)
        except ConnectionError:
            pass
        except OSError as error:
            note_shortage(f"No connection can be accepted ({error.strerror}; see ulimit -n)")
            limit = max(len(connections) - SPARE_DESCRIPTORS, len(connections) // 2, 1)
            await asyncio.sleep(RETRY_S)
