"""The routes that answer whether or not a model is loaded."""

import asyncio
from typing import Any

from starlette.requests import Request

from . import status
from .faults import HttpError
from .host import ModelHost


async def health(host: ModelHost, request: Request) -> Any:
    """Requests are taken, and wait, while a model wakes or takes another's place."""
    waits = host.changing or (host.catalog and host.service is None)
    if not waits and (problem := host.ready().engine.health()):
        raise HttpError(503, problem)
    return {"status": "ok"}


async def listing(host: ModelHost, request: Request) -> Any:
    if host.catalog is None:
        return status.models(host.ready())
    names = await asyncio.to_thread(host.catalog)
    entries: dict[str, dict[str, Any]] = {
        name: {"id": name, "object": "model", "created": host.started, "owned_by": "orlop"}
        for name in names
    }
    states = {host.loading: "loading"}
    if service := host.service:
        entries[service.name] = status.models(service)["data"][0]
        states = {service.name: "sleeping" if service.engine.is_sleeping else "loaded"} | states
    data = [
        entry | {"status": {"value": states.get(name, "unloaded")}}
        for name, entry in entries.items()
    ]
    return {"object": "list", "data": data, "models": []}
