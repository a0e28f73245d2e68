"""The server's life: open the port, load the model behind it, serve, and stop in time."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from ..errors import DeviceError, UsageError
from ..progress import Progress
from .advice import client_settings, client_warnings
from .app import Site
from .connections import Connection, accept
from .faults import HttpError
from .guard import MAX_HEADER_BYTES
from .service import Service
from .settings import Access, Settings

log = logging.getLogger("orlop")

IDLE_CONNECTION_S = 120
"""Longer than clients keep a connection, so that the server never closes one as it is reused."""
DRAIN_S = 1
EXIT_DUE_S = 4
GIL_TURN_S = 0.0005
"""How long a thread that renders a template may keep the scheduler from its next step."""


class Server(uvicorn.Server):
    def __init__(self, site: Site, on_stop: Callable[["Server"], None] = lambda _: None) -> None:
        config = uvicorn.Config(
            site.app(),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=DRAIN_S,
        )
        super().__init__(config)
        self.site = site
        self._on_stop = on_stop
        self.failure: BaseException | None = None
        self.interrupted = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        state: Any = self.server_state
        connect = partial(Connection, self.config, state, {})
        self._accepting = [
            asyncio.create_task(accept(listener, connect, state.connections))
            for listener in sockets or ()
        ]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted = sig == signal.SIGINT
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        service = self.site.service
        if service and not self.should_exit and (problem := service.engine.health()):
            self.failure, self.should_exit = DeviceError(problem), True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop(self)
        cause = self.failure if isinstance(self.failure, DeviceError) else "the server is stopping"
        self.site.relay.end_all(HttpError(503, str(cause)))
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)


def _exit_soon(server: Server) -> None:
    """A step, a download or a load cannot be interrupted, and may last for minutes."""

    def say_why() -> None:
        if server.failure:
            log.error(f"orlop: {server.failure}")

    def exit_now() -> None:
        os._exit(1 if server.failure else 128 + signal.SIGINT if server.interrupted else 0)

    # The exit has a thread of its own, since the log's reader may be stuck.
    for due_s, action in ((EXIT_DUE_S - 0.2, say_why), (EXIT_DUE_S, exit_now)):
        timer = threading.Timer(due_s, action)
        timer.daemon = True
        timer.start()


class _Abandoned(BaseException):
    """Unwinds a load that nobody waits for any more."""


def serve(settings: Settings, load: Callable[[Progress], Service], progress: Progress) -> None:
    """Returns after SIGTERM. Whatever happens, the process then ends within `EXIT_DUE_S`."""
    site = Site(settings)
    server = Server(site, _exit_soon)
    listener = _listen(settings.access)
    url = _url(settings.access, listener)
    log.info(f"Listening on {url}")

    def report(activity: str, done: int, total: int) -> None:
        if server.should_exit:
            raise _Abandoned
        progress(activity, done, total)

    def load_behind() -> None:
        try:
            service = load(report)
        except _Abandoned:
            return
        except BaseException as error:
            server.failure, server.should_exit = error, True
            return
        favour_streams()
        context, has_key = service.engine.context, bool(settings.access.keys)
        for line in client_settings(url, service.name, context, has_key):
            log.info(line)
        for line in client_warnings(service.name, context, service.trained_context):
            log.warning(line)
        site.service = service
        log.info(f"Ready: {url}/ has a chat box and a live view.")

    loader = threading.Thread(target=load_behind, name="orlop-load", daemon=True)
    with listener, server.capture_signals(), contextlib.ExitStack() as afterwards:
        loader.start()
        afterwards.callback(_close, site, loader)
        server.run([listener])
    if server.failure:
        raise server.failure
    if server.interrupted:
        raise KeyboardInterrupt


def favour_streams() -> None:
    """For the whole process, once the model is loaded."""
    # The vocabulary is a million objects, and each full collection would stall every stream.
    gc.freeze()
    sys.setswitchinterval(GIL_TURN_S)


def _close(site: Site, loader: threading.Thread) -> None:
    loader.join()
    if site.service:
        site.service.engine.close()


def _listen(access: Access) -> socket.socket:
    family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((access.host, access.port))
        listener.listen(socket.SOMAXCONN)
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot listen on {access.host}:{access.port}: {cause}; give another --host or --port"
        ) from None
    return listener


def _url(access: Access, listener: socket.socket) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(access.host, access.host)
    host = f"[{host}]" if ":" in host else host
    return f"http://{host}:{listener.getsockname()[1]}{access.prefix}"
