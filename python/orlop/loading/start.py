"""Loads a plan, and plans again with less when memory is refused."""

import logging
from dataclasses import replace

from .. import _core, runtime
from ..errors import OutOfMemoryError, PlanError
from ..machine import Machine, host
from ..machine import compile as compiler
from ..planner import Plan, explain
from ..planner.layout import Layout, with_pool_room
from ..progress import Progress
from .job import Job, make_job_plan
from .model import Model

log = logging.getLogger("orlop")

RETREATS = (0.03, 0.1, 0.3, 0.5, 1.0)
"""The share of the refused pool that each new plan gives up. The last leaves the GPU."""


def start(model: Model, job: Job, plan: Plan, progress: Progress) -> tuple[_core.Runtime, Plan]:
    """The runtime, with any drafter in it, and the plan that it follows."""
    if plan.layout.machine.emulated:
        log.warning(_emulation_notice(plan.layout.machine))
    if job.saved_plan is not None:
        job = replace(job, workload=plan.workload, saved_plan=None)
    retreats = iter(RETREATS)
    while True:
        try:
            loaded = _start(model, job, plan.layout, progress)
            _report_pinning(plan, loaded.stats()["pinned_bytes"])
            return loaded, plan
        except OutOfMemoryError as error:
            share = next(retreats, None)
            if share is None:
                raise
            log.warning(f"Planning again with less memory, because loading failed: {error}")
            try:
                smaller = _smaller(plan.layout, share, str(error).startswith("the host"))
                if plan.layout.drafter is not None:
                    smaller = plan.layout.drafter.charge(smaller, -1)
                plan = make_job_plan(model, job, smaller)
            except PlanError:
                raise error from None


def _start(model: Model, job: Job, layout: Layout, progress: Progress) -> _core.Runtime:
    settings = layout.settings
    if job.rig is not None and job.constraints.threads is None:
        # An emulated rig may have more cores than the machine that plays it.
        settings = replace(settings, threads=min(settings.threads, host.cores()))
    stages = [part.stage for part in layout.parts]
    model.check_unchanged()
    loaded = runtime.start(model.dry_run, settings, stages, compiler.compile_units, progress)
    try:
        if model.drafter is not None and (drafter := layout.drafter) is not None:
            settings, stages = (
                replace(drafter.settings, threads=settings.threads),
                [drafter.part.stage],
            )
            runtime.start(model.drafter, settings, stages, compiler.compile_units, progress, loaded)
        model.check_unchanged()
    except BaseException:
        loaded.close()
        raise
    return loaded


def _report_pinning(plan: Plan, pinned_bytes: int) -> None:
    """The system may refuse sooner than the plan knew. Under a known limit it has said so."""
    layout = plan.layout
    if layout.pinned_share == 1 and pinned_bytes < layout.arena_bytes:
        real = replace(layout, settings=replace(layout.settings, pin_limit_bytes=pinned_bytes))
        for notice in explain.pinning_cost(real, plan.workload):
            log.warning(notice)


def _smaller(layout: Layout, share: float, host_refused: bool) -> Machine:
    """The error does not say which card refused, so every card in use gives up the share."""
    machine, gpus = layout.machine, list(layout.machine.gpus)
    on_gpus = {part.gpu: part.pool_bytes for part in layout.parts if part.gpu is not None}
    if host_refused or not on_gpus:
        free_bytes = layout.host_needed_bytes - round(share * layout.stages_host_bytes)
        return replace(machine, host=replace(machine.host, free_bytes=free_bytes))
    for index, pool_bytes in on_gpus.items():
        room_bytes = round((1 - share) * pool_bytes)
        gpus[index] = with_pool_room(gpus[index], room_bytes, layout.mappable_bytes)
    return replace(machine, gpus=tuple(gpus))


def _emulation_notice(machine: Machine) -> str:
    on_gpu = any(isinstance(gpu.device, runtime.Cuda) for gpu in machine.gpus)
    return (
        f"Emulated: {machine.name} is played by this machine's {'GPU' if on_gpu else 'CPU'}, "
        "so only its capacities and link speeds apply."
    )
