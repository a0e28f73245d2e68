"""From options to a plan: settles the context, or refuses."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from ..errors import PlanError
from ..machine import GIB, MIB, Machine
from ..options.planning import DEFAULT_CONTEXT, FLAGS, Constraints, Workload
from ..runtime import DryRun
from . import explain
from .cost import CostModel
from .layout import Layout
from .plan import Plan, fingerprint
from .search import Search

USEFUL_CONTEXT = 4096
CONTEXT_TOLL = 0.03
"""How much a chosen context beyond the useful one may slow a request that does not need it."""
CONTEXT_STEP, LONG_CONTEXT_STEP = 256, 8192
MAX_KEPT_BYTES = 4 * GIB
ROOMY_CHUNK = 128


def make_plan(
    model: DryRun,
    machine: Machine,
    workload: Workload,
    constraints: Constraints,
    file_bytes: int = 0,
) -> Plan:
    """The layout with the least `request_s`. Raises PlanError if none fits."""
    search = cache(partial(Search, model, machine, workload, constraints))
    trained = model.program.trained_context
    notices = []
    if workload.context is None:
        least = max(constraints.min_context or 1, workload.sequences)
        wanted = max(min(trained * workload.sequences, DEFAULT_CONTEXT), least)
        context = max(_choose_context(search, wanted), least)
        if context < wanted:
            why = "would be slower; -c sets it" if search(wanted).fits() else "does not fit"
            notices.append(f"The context is cut to {context} tokens, because {wanted} {why}.")
        else:
            context = _grown(
                search, context, min(trained * workload.sequences, workload.max_context)
            )
    else:
        context = workload.context
        if context > trained * workload.sequences:
            notices.append(f"A sequence stops at {trained} tokens, the model's trained context.")

    layout = search(context).best()
    if layout is None:
        raise PlanError(_refusal(search, context))
    notices += search(context).rules.notices
    roles = partial(explain.roles, search(context), layout)
    if machine.gpus and not layout.on_gpu and constraints.allows_gpus:
        notices.append(" ".join(["Running on the CPU.", *roles()]))
        roles = partial(list)

    def reasons() -> list[str]:
        costs = explain.constraint_costs(model, workload, constraints, layout)
        return [*roles(), *explain.screens(layout, constraints), *costs]

    return replace(finish(model, layout, workload, file_bytes, notices), explain=reasons)


def finish(
    model: DryRun, layout: Layout, workload: Workload, file_bytes: int, notices: list[str]
) -> Plan:
    """Add what follows from a layout, whether it was found or restored."""
    if layout.host_needed_bytes + file_bytes > layout.machine.host.free_bytes:
        layout = replace(layout, settings=replace(layout.settings, drop_file_cache=True))
    layout = with_read_ahead(layout, workload)
    notices = (
        notices + explain.pinning_cost(layout, workload) + explain.drive_cost(layout, workload)
    )
    return Plan(layout, workload, fingerprint(model), tuple(notices))


def with_read_ahead(layout: Layout, workload: Workload) -> Layout:
    """Predicting experts costs every layer a little, so it is only for a drive that matters."""
    if not layout.tiered or not CostModel(layout, workload.skew).wants_read_ahead():
        return layout
    parts = (replace(p, stage=replace(p.stage, read_ahead=p.tiered)) for p in layout.parts)
    return replace(layout, parts=tuple(parts))


def _choose_context(search: Callable[[int], Search], wanted: int) -> int:
    """The largest context up to `wanted` that fits, and costs a short request little."""
    floor = min(wanted, USEFUL_CONTEXT)
    layout = search(wanted).best()
    if layout is None:
        wanted = _largest(wanted, lambda context: search(context).fits()) or CONTEXT_STEP
        layout = search(wanted).best()
    # KV takes room only as it grows, so it harms a short request only through what is fixed.
    if layout is None or wanted <= floor or not search(wanted).gpus:
        return wanted
    # Several cards want small chunks anyway, and one card needs large ones only to stream weights.
    streams = len(layout.parts) == 1 and layout.arena_bytes
    enough = search(wanted).chunks[-1] if streams else ROOMY_CHUNK
    displaces_experts = layout.tiered and layout.pinnable_bytes > layout.arena_bytes
    if not layout.cpu_layers and layout.settings.chunk >= enough and not displaces_experts:
        return wanted

    workload = search(wanted).workload
    allowed_s = _short_request_s(search(floor).best(), workload) * (1 + CONTEXT_TOLL)

    def is_harmless(found: Layout | None) -> bool:
        return _short_request_s(found, workload) <= allowed_s

    if is_harmless(layout):
        return wanted
    return _longest(search, search(floor).best(), range(floor, wanted, floor), is_harmless)


def _grown(search: Callable[[int], Search], context: int, wanted: int) -> int:
    """Beyond the default, a context must also leave host memory for the prefix cache."""

    def spare_bytes(layout: Layout | None) -> int:
        return layout.machine.host.free_bytes - layout.host_needed_bytes if layout else -1

    if wanted <= context or (usual := search(context).best()) is None:
        return context
    kept_bytes, workload = min(spare_bytes(usual) // 2, MAX_KEPT_BYTES), search(context).workload
    allowed_s = _short_request_s(usual, workload) * (1 + CONTEXT_TOLL)

    def is_harmless(layout: Layout | None) -> bool:
        return spare_bytes(layout) >= kept_bytes and _short_request_s(layout, workload) <= allowed_s

    steps = (n for n in range(0, wanted, LONG_CONTEXT_STEP) if n > context)
    return _longest(search, usual, [context, *steps, wanted], is_harmless)


def _longest(
    search: Callable[[int], Search],
    first: Layout | None,
    contexts: Sequence[int],
    is_harmless: Callable[[Layout | None], bool],
) -> int:
    """Of rising `contexts`, whose `first` layout is known, the last with a harmless plan.

    Quick searches narrow it down, and a full one confirms it.
    """

    def last(layout_at: Callable[[int], Layout | None], contexts: Sequence[int]) -> int:
        if len(contexts) == 1 or is_harmless(layout_at(contexts[-1])):
            return len(contexts) - 1
        return bisect_left(contexts[1:-1], True, key=lambda n: not is_harmless(layout_at(n)))

    if first is not None:
        contexts = contexts[: last(lambda n: search(n).like(first), contexts) + 1]
    return contexts[last(lambda n: search(n).best(), contexts)]


def _short_request_s(layout: Layout | None, workload: Workload) -> float:
    costs = layout and CostModel(layout, workload.skew)
    return costs.request_s(workload, USEFUL_CONTEXT) if costs else math.inf


def _largest(limit: int, works: Callable[[int], bool]) -> int | None:
    values = range(CONTEXT_STEP, limit, CONTEXT_STEP)
    count = bisect_left(values, True, key=lambda value: not works(value))
    return values[count - 1] if count else None


def _refusal(search: Callable[[int], Search], context: int) -> str:
    failed = search(context)
    if cause := failed.rules.alternation():
        return cause
    flags, shortfall = failed.constraints.flags(), failed.shortfall()
    limited, short = f" with {flags}" if flags else "", "cannot be laid out"
    if shortfall is not None:
        host_bytes, vram_bytes = shortfall
        amount = vram_bytes or host_bytes
        text = f"{math.ceil(amount / MIB)} MiB" if flags else explain.size(amount)
        short = f"needs {text} more {'VRAM' if vram_bytes else 'memory'} than is free"
    ways = _looser_constraints(failed)
    if smaller := _largest(context, lambda other: search(other).fits()):
        ways.append(f"-c {smaller} fits")
    if ways:
        return f"a context of {context}{limited} {short}; {', or '.join(ways)}"
    return (
        f"the model does not fit{limited}: with a context of {context} it {short}, and a shorter "
        "one is no help; use a smaller quantisation or model, or free some memory"
    )


def _looser_constraints(failed: Search) -> list[str]:
    """For each flag that is to blame, the nearest value that fits."""
    limits, count = failed.constraints, failed.cuts[-1]

    def fits(constraints: Constraints) -> bool:
        inputs = (failed.model, failed.machine, failed.workload, constraints, failed.context)
        return Search(*inputs).fits()

    def nearest(name: str, values: range) -> int | None:
        found = bisect_left(values, True, key=lambda n: fits(replace(limits, **{name: n})))  # type: ignore[arg-type]
        return values[found] if found < len(values) else None

    ways = []
    for name, typed in limits.each().items():
        if name == "gpus" and (limits.shares or limits.main_gpu or limits.overrides):
            continue
        if not fits(limits.without(name)):
            continue
        value, other = getattr(limits, name), None
        if name in ("gpu_layers", "kv_gpu_layers"):
            other = nearest(name, range(value + 1, count + 1))
        elif name in ("host_expert_layers", "host_dense_layers"):
            other = nearest(name, range(min(value, count) - 1, -1, -1))
        elif name == "spare_vram_mib":
            other = nearest(name, range(value - 1, -1, -1))
        ways.append(f"it fits without {typed}" if other is None else f"{FLAGS[name]} {other} fits")
    if not ways and len(limits.each()) > 1 and fits(limits.without(*FLAGS)):
        ways.append("it fits without these options")
    return ways
