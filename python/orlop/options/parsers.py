"""Reads the options whose values have a syntax of their own."""

import logging
import re

from ..errors import UsageError

log = logging.getLogger("orlop")


def gpus(text: str) -> tuple[int, ...]:
    if text.lower() == "none":
        return ()
    if not re.fullmatch(r"((cuda)?[0-9]{1,3}(, ?|$))+", text, re.IGNORECASE):
        raise UsageError(f"-dev {text} names no GPU; write CUDA0, CUDA0,CUDA1 or none")
    return tuple(dict.fromkeys(int(number) for number in re.findall("[0-9]+", text)))


def one_gpu(mode: str) -> bool | None:
    if mode in ("row", "tensor"):
        log.warning(f"-sm {mode} has no effect: orlop splits a model by layers")
    elif mode not in ("none", "layer"):
        raise UsageError(f"-sm is {mode!r}; give layer or none")
    return mode == "none" or None


def shares(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split("[,/]", text)))
    except ValueError:
        raise UsageError(f"-ts is {text!r}; give proportions such as 3,1") from None


def _override(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.+)=(?:cpu|cuda_host|cuda([0-9]{1,3}))", text, re.IGNORECASE)
    if not found:
        raise UsageError(f"-ot {text} names no home; write PATTERN=CPU or PATTERN=CUDA0")
    return found[1], None if found[2] is None else int(found[2])


def layer_ceiling(text: str, flag: str = "-ngl") -> int | None:
    if text in ("all", "auto", "-1"):
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise UsageError(f"{flag} is {text!r}; give a number of layers, all or auto")
    return int(text)


def overrides(typed: list[str]) -> tuple[tuple[str, int | None], ...] | None:
    return tuple(map(_override, ",".join(typed).split(","))) if typed else None
