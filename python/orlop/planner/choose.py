"""From wishes to a plan: settles the context, or refuses."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ..errors import PlanError, UsageError
from ..machine import Machine
from ..runtime import DryRun
from . import explain
from .cost import CostModel
from .layout import Layout
from .plan import Plan, fingerprint
from .search import Search
from .wishes import Constraints, Workload

DEFAULT_CONTEXT = 32768
USEFUL_CONTEXT = 4096
CONTEXT_TOLL = 0.03
"""How much a chosen context beyond the useful one may slow a request that does not need it."""
CONTEXT_STEP = 256


def make_plan(
    model: DryRun,
    machine: Machine,
    workload: Workload,
    constraints: Constraints,
    file_bytes: int = 0,
) -> Plan:
    """The layout with the least `request_s`. Raises PlanError if none fits."""
    for gpu in constraints.gpus or ():
        if gpu >= len(machine.gpus):
            names = [f"CUDA{n}" for n in range(len(machine.gpus))]
            raise UsageError(f"there is no GPU {gpu} (-dev); use {' or '.join([*names, 'none'])}")

    @cache
    def search(context: int) -> Search:
        return Search(model, machine, workload, constraints, context)

    trained = model.program.trained_context
    notices = []
    if workload.context is None:
        wanted = max(min(trained * workload.sequences, DEFAULT_CONTEXT), workload.sequences)
        context = _choose_context(search, wanted)
        if context < wanted:
            why = "would be slower; -c sets it" if _fits(search(wanted)) else "does not fit"
            notices.append(f"The context is cut to {context} tokens, because {wanted} {why}.")
    else:
        context = workload.context
        if context > trained * workload.sequences:
            notices.append(f"A sequence stops at {trained} tokens, the model's trained context.")

    layout = search(context).best()
    if layout is None:
        raise PlanError(_refusal(search, context))
    reasons = explain.unused_gpus(search(context), layout)
    if not any(part.gpu is not None for part in layout.parts) and not constraints.flags():
        notices += reasons
        reasons = []
    if constraints.flags():
        free = Search(model, machine, workload, Constraints(constraints.threads), context)
        reasons += explain.constraint_cost(search(context), layout, free)
    return finish(model, layout, workload, file_bytes, notices, reasons)


def finish(
    model: DryRun,
    layout: Layout,
    workload: Workload,
    file_bytes: int,
    notices: list[str],
    reasons: list[str],
) -> Plan:
    """Add what follows from a layout, whether it was found or restored."""
    with_file_bytes = layout.host_peak_bytes - layout.mapped_bytes + file_bytes
    if layout.arena_bytes and with_file_bytes > layout.machine.host.free_bytes:
        layout = replace(layout, settings=replace(layout.settings, drop_file_cache=True))
    notices = notices + explain.pinning_cost(layout, workload)
    return Plan(layout, workload, fingerprint(model), tuple(notices), tuple(reasons))


def _fits(search: Search) -> bool:
    return next(search.fitting(), None) is not None


def _choose_context(search: Callable[[int], Search], wanted: int) -> int:
    """The largest context up to `wanted` that fits, and costs a short request little."""
    floor = min(wanted, USEFUL_CONTEXT)

    def short_request_s(context: int) -> float:
        layout, workload = search(context).best(), search(context).workload
        return CostModel(layout, workload.skew).request_s(workload, floor) if layout else math.inf

    allowed_s = short_request_s(floor) * (1 + CONTEXT_TOLL)
    if allowed_s == math.inf:
        found = _largest(floor, lambda context: _fits(search(context)))
        return found or min(wanted, CONTEXT_STEP)
    if short_request_s(wanted) <= allowed_s:
        return wanted
    return max(_largest(wanted, lambda context: short_request_s(context) <= allowed_s) or 0, floor)


def _largest(limit: int, works: Callable[[int], bool]) -> int | None:
    contexts = range(CONTEXT_STEP, limit, CONTEXT_STEP)
    count = bisect_left(contexts, True, key=lambda context: not works(context))
    return contexts[count - 1] if count else None


def _refusal(search: Callable[[int], Search], context: int) -> str:
    failed = search(context)
    flags = failed.constraints.flags()
    limited = f" with {flags}" if flags else ""
    short = f"needs {explain.size(failed.shortfall_bytes())} more memory than is free"
    if smaller := _largest(context, lambda other: _fits(search(other))):
        return f"a context of {context}{limited} {short}; -c {smaller} fits"
    return (
        f"the model does not fit{limited}: with a context of {context} it {short}, and a shorter "
        "one is no help; use a smaller quantisation or model, or free some memory"
    )
