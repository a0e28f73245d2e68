"""What the command line decides about the server."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError, joined

MAX_QUEUED = 64
REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")


@dataclass(frozen=True)
class Access:
    """Who may reach the server."""

    host: str = "127.0.0.1"
    port: int = 8080
    keys: tuple[str, ...] = field(default=(), repr=False)
    no_auth: bool = False
    host_names: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    prefix: str = ""

    def check(self) -> None:
        problems = []
        if not (self.keys or self.no_auth or _is_loopback(self.host)):
            problems.append(
                f"--host {self.host} lets other machines in, which unlike llama-server orlop "
                "does not do without a key; add --api-key KEY, or --no-auth to let anyone in"
            )
        if "*" in self.origins and not self.keys:
            problems.append(
                "--cors-origins * lets every web page use the model; add --api-key KEY, "
                "or list the origins"
            )
        if problems:
            raise UsageError(joined(problems))


@dataclass(frozen=True)
class ServerConfig:
    access: Access = field(default_factory=Access)
    aliases: tuple[str, ...] = ()
    metrics: bool = False
    slots: bool = True
    slot_folder: Path | None = None
    timeout_s: float | None = 3600
    """For a client to send its body, or to take one write."""
    keep_alive_s: float | None = 10
    sleep_idle_s: float | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Request fields, by llama-server's names, for requests that lack them."""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
