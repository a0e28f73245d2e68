"""Plans and loads an engine, with its host cache counted in the plan."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from ..errors import PlanError
from ..files import ModelFile
from ..machine import MIB
from ..planner import Plan
from ..progress import Progress, silent
from ..text import ChatTemplate, Tokenizer
from .engine import Engine
from .job import Job, Model, make_job_plan
from .start import start
from .status import Serving

log = logging.getLogger("orlop")

DEFAULT_CACHE_BYTES = 8192 * MIB
UNCAPPED_BYTES = 1 << 60
SPARE_SHARE = 0.75
"""The part of what the plan leaves free that the cache takes unasked."""


def load_engine(
    model: Model,
    job: Job,
    progress: Progress = silent,
    chat: bool = False,
    serving: Serving | None = None,
) -> Engine:
    """Plan and load. With `chat`, a missing or broken template fails before the weights load.

    The number of slots is the workload's `sequences`.
    """
    serving = serving or Serving()
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(_tokenizer, model.file, chat)
        plan, cache_bytes = _plan(model, job, serving.cache_ram_mib)

        def report(activity: str, done: int, total: int) -> None:
            if tokenizer.done():
                tokenizer.result()
            progress(activity, done, total)

        if tokenizer.done():
            tokenizer.result()
        runtime, plan = start(model, job, plan, report)
        try:
            if cache_bytes is None:
                cache_bytes = _spare_bytes(plan, serving.cache_ram_mib)
            return Engine(model, plan, runtime, tokenizer.result(), progress, serving, cache_bytes)
        except BaseException:
            runtime.close()
            raise


def _plan(model: Model, job: Job, cache_mib: int | None) -> tuple[Plan, int | None]:
    """The plan, and the cache's size if that was charged first."""
    machine = job.machine()
    if cache_mib is not None and 0 <= cache_mib * MIB < machine.host.free_bytes:
        host = replace(machine.host, free_bytes=machine.host.free_bytes - cache_mib * MIB)
        with suppress(PlanError):
            return make_job_plan(model, job, replace(machine, host=host)), cache_mib * MIB
    return make_job_plan(model, job, machine), UNCAPPED_BYTES if cache_mib == -1 else None


def _spare_bytes(plan: Plan, asked_mib: int | None) -> int:
    layout = plan.layout
    spare_bytes = int(max(layout.machine.host.free_bytes - layout.host_peak_bytes, 0) * SPARE_SHARE)
    if asked_mib is None:
        return min(spare_bytes, DEFAULT_CACHE_BYTES)
    spare_bytes = min(spare_bytes, asked_mib * MIB)
    log.warning(
        f"--cache-ram {asked_mib} does not fit, so the cache gets {spare_bytes // MIB} MiB."
    )
    return spare_bytes


def _tokenizer(file: ModelFile, chat: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_file(file)
    if chat:
        ChatTemplate.from_file(file, tokenizer)
    return tokenizer
