"""Replicas of the server on Ray Serve: `serve run orlop.replicas:app serve="MODEL FLAGS"`."""

import shlex
from collections.abc import Mapping
from typing import Any

import typer

from .. import cli
from ..errors import UsageError

DEFAULTS = {"serve": "", "replicas": 2, "gpus": 1}
DECIDED_BY_RAY = {"host": "--host", "port": "--port", "log_file": "--log-file"}


def app(args: Mapping[str, Any]) -> Any:
    """The application. `serve` is a command line of `orlop serve`, and `gpus` is for each replica.

    Flags, variables and key files are read here, once, so that no node can differ from another.
    """
    if unknown := sorted(set(args) - set(DEFAULTS)):
        raise UsageError(f"{unknown[0]} is no argument of the replicas; give {', '.join(DEFAULTS)}")
    args = {**DEFAULTS, **args}
    count, gpus = _number(args, "replicas", 1), _number(args, "gpus", 0)
    settings, load, threads = _read(str(args["serve"]))
    try:
        from .deployments import bind
    except ImportError as error:
        raise UsageError(f"Ray Serve did not load ({error}); install orlop's extra `ray`") from None
    return bind(settings, load, count, {"num_gpus": gpus, "num_cpus": threads or 1})


def _number(args: Mapping[str, Any], name: str, least: int) -> int:
    text = str(args[name])
    if not text.isdecimal() or int(text) < least:
        raise UsageError(f"{name} is {text!r}; give a whole number, {least} or more")
    return int(text)


def _read(line: str) -> tuple[Any, Any, int | None]:
    """What `orlop serve` would serve with: its settings, its loader, and its threads."""
    command = typer.main.get_command(cli.app).commands["serve"]  # type: ignore[attr-defined]
    given: list[Any] = []
    try:
        context = command.make_context("serve", shlex.split(line), obj=lambda *a: given.extend(a))
    except (typer.TyperException, ValueError) as error:
        raise UsageError(f"{str(error).rstrip('.')}; see `orlop serve --help`") from None
    for parameter in command.params:
        flag = DECIDED_BY_RAY.get(parameter.name)
        if flag and context.params[parameter.name] != parameter.default:
            raise UsageError(f"Ray decides {flag} for replicas; set it in Ray's config file")
    if context.params["models_dir"] or context.params["sleep_idle_s"] > 0:
        raise UsageError("replicas keep one model loaded; leave out --models-dir and sleeping")
    if not any(context.params[name] for name in ("model", "model_option", "hf_repo")):
        raise UsageError('no model is named; give serve="MODEL FLAGS"')
    with context:
        command.invoke(context)
    return given[0], given[1], context.params["constraints_threads"]
