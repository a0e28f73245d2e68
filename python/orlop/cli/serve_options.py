"""The options that only `orlop serve` has, and what they mean to the server."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import UsageError
from ..options import Serving
from ..paths import user_path
from ..server.config import MAX_QUEUED, REASONING_FORMATS, Access
from .options import ModelSource, flags_of, one_of, option, read_text, typed_for
from .turn_options import TurnOptions


def items(lists: Iterable[str] | None) -> tuple[str, ...]:
    """A flag may be repeated, and each value may be a list with commas."""
    found = (item.strip() for text in lists or () for item in text.split(","))
    return tuple(filter(None, found))


@dataclass(frozen=True)
class Network:
    host: Annotated[str, option("--host", metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1"
    port: Annotated[int, option("--port", min=0, max=65535, help="0 takes a free one.")] = 8080
    api_keys: Annotated[
        list[str] | None, option("--api-key", metavar="LIST", help="Keys that clients must send.")
    ] = None
    api_key_file: Annotated[
        str | None, option("--api-key-file", metavar="FILE", help="More keys, one on each line.")
    ] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Let other machines in without a key.")] = (
        False
    )
    host_names: Annotated[
        list[str] | None,
        option("--allow-host", metavar="LIST", help="Names that this machine is reached by."),
    ] = None
    origins: Annotated[
        list[str] | None,
        option("--cors-origins", metavar="LIST", help="Web pages that may call the server."),
    ] = None
    prefix: Annotated[
        str, option("--api-prefix", metavar="PATH", help="Put every route under this path.")
    ] = ""

    def access(self) -> Access:
        keys = items(self.api_keys)
        if self.api_key_file is not None:
            text = read_text("--api-key-file", self.api_key_file, may_be_empty=True)
            lines = map(str.strip, text.splitlines())
            keys += tuple(line for line in lines if line and not line.startswith("#"))
        if not keys and (self.api_keys or self.api_key_file is not None):
            raise UsageError("--api-key or --api-key-file gives no key; add one, or leave it out")
        access = Access(
            self.host.strip("[]"),
            self.port,
            keys,
            self.no_auth,
            items(self.host_names),
            items(self.origins),
            f"/{self.prefix.strip('/')}".rstrip("/"),
        )
        access.check()
        return access


@dataclass(frozen=True)
class Operation:
    aliases: Annotated[
        list[str] | None, option("-a", "--alias", metavar="LIST", help="The model's name.")
    ] = None
    metrics: Annotated[bool, Option("--metrics", help="Serve /metrics for Prometheus.")] = False
    slots: Annotated[bool, Option("--slots/--no-slots", help="Serve /slots.")] = True
    slot_save_path: Annotated[
        str | None, option("--slot-save-path", metavar="FOLDER", help="Where slots are saved.")
    ] = None
    timeout_s: Annotated[
        float, option("-to", "--timeout", metavar="S", help="For a client that stalls.")
    ] = 3600
    ping_s: Annotated[
        float, option("--sse-ping-interval", metavar="S", help="Between keep-alives; -1 is off.")
    ] = 10
    sleep_idle_s: Annotated[
        float,
        option("--sleep-idle-seconds", metavar="S", help="Free the model's memory when idle."),
    ] = -1
    models_dir: Annotated[
        str | None,
        option("--models-dir", metavar="FOLDER", help="Load its models as requests name them."),
    ] = None
    verbose: Annotated[bool, Option("-v", "--verbose", "--log-verbose", help="Log more.")] = False
    log_file: Annotated[
        str | None, option("--log-file", metavar="FILE", help="Also write the log here.")
    ] = None

    def slot_folder(self) -> Path | None:
        return _folder("--slot-save-path", self.slot_save_path)

    def models_folder(self, source: ModelSource) -> Path | None:
        one_model = (source.model, source.model_option, source.hf_repo, self.aliases)
        if self.models_dir is not None and any(one_model):
            raise UsageError("--models-dir names the models; leave out MODEL, -m, -hf and --alias")
        return _folder("--models-dir", self.models_dir)


def _folder(flag: str, given: str | None) -> Path | None:
    folder = None if given is None else user_path(given).absolute()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"{flag} {folder} is not a folder; make it first")
    return folder


@dataclass(frozen=True)
class Caching(flags_of(Serving)):  # type: ignore[misc]
    def serving(self) -> Serving:
        return Serving(**typed_for(Serving, self), queue=MAX_QUEUED)


@dataclass(frozen=True)
class Replies(TurnOptions):
    """Defaults that a request can override."""

    n_predict: Annotated[
        int | None,
        option("-n", "--n-predict", "--predict", min=-1, help="The most tokens; -1 is no limit."),
    ] = None
    stop: Annotated[
        list[str] | None,
        option("-r", "--reverse-prompt", "--stop", metavar="TEXT", help="End a reply here."),
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        option("-l", "--logit-bias", metavar="ID+BIAS", help="As in 15043+1 or 15043-inf."),
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never end at an end token.")] = False
    cache_prompt: Annotated[
        bool, Option("--cache-prompt/--no-cache-prompt", help="Reuse what was computed before.")
    ] = True
    reasoning_format: Annotated[
        str | None,
        option("--reasoning-format", metavar="FORMAT", help="`none` leaves it in chat's content."),
    ] = None

    def fields(self) -> dict[str, Any]:
        given = super().fields()
        one_of("--reasoning-format", self.reasoning_format, REASONING_FORMATS)
        given["logit_bias"] = list(map(_bias, items(self.logit_bias)))
        return given


def _bias(text: str) -> list[object]:
    match = re.fullmatch(r"([0-9]{1,9})([+-][0-9]+\.?[0-9]*|-inf)", text)
    if match is None:
        raise UsageError(f"--logit-bias is {text!r}; write an id and a bias, as in 15043+1")
    return [int(match[1]), False if match[2] == "-inf" else float(match[2])]
