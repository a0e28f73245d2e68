"""Turns a saved plan back into a Plan, if it still suits the model and the machine."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from .._core import MAX_CHUNK
from ..errors import PlanError, UsageError
from ..machine import Machine
from ..options import Constraints, Workload
from ..options.declare import options_of
from ..runtime import DryRun
from .choose import finish
from .explain import size
from .fit import Fitter
from .layout import Layout, Part, graphs_bytes
from .plan import FORMAT, Plan, fingerprint
from .rules import Choice, LayerRange, Weights

T = TypeVar("T")

AGAIN = "make a new one with `orlop plan --json`"
SLACK = 0.03
"""Free VRAM drifts, so a cache may give up this share of the card before a plan is refused."""
TIER_SLACK = 0.25
CPU_SLACK = 1.2
"""The CPU's probed speed drifts too, so its share of the channel's timeout may grow so much."""
UNSTATED_ROWS_ON_DEMAND = 256
"""Where a plan does not say whether it streams experts, it does so with a larger chunk."""


def restore_plan(
    saved: object,
    model: DryRun,
    machine: Machine,
    workload: Workload,
    constraints: Constraints,
    file_bytes: int = 0,
) -> Plan:
    """Only the decisions are read. Sizes and speeds are worked out again."""
    if _field(saved, "format", int) != FORMAT:
        raise PlanError(f"the saved plan is not in format {FORMAT}; {AGAIN}")
    if _field(saved, "model_fingerprint", str) != fingerprint(model):
        raise PlanError(f"the saved plan is for another model; {AGAIN}")
    if flags := constraints.flags():
        raise UsageError(f"a saved plan fixes the placement; leave out {flags}, or the plan")
    workload = _workload(saved, workload)
    assert workload.context is not None
    fitter = Fitter(model, machine, workload, constraints, workload.context)
    layers, chunk = _field(saved, "layers", list), _field(saved, "chunk", int)
    contradiction = PlanError(f"the saved plan contradicts itself or the model; {AGAIN}")
    if len(layers) + 1 != len(fitter.costs) or not workload.sequences <= chunk <= workload.context:
        raise contradiction
    if chunk > MAX_CHUNK:
        raise PlanError(f"the saved plan's chunk is above {MAX_CHUNK} tokens; {AGAIN}")
    split = _split(saved, machine, fitter.cuts)
    if workload.exact and split[0][0] is None and len(split) > 1:
        raise contradiction

    parts, cards = [], _expert_gpus(saved, machine)
    with_layers = [gpu for gpu, _, _ in split if gpu is not None]
    if cards and (len(with_layers) != 1 or with_layers[0] in cards):
        raise contradiction
    for span in split:
        gpu, start, end = span
        cached, dense, banned = (
            tuple(n for n in range(start, min(end, len(layers))) if _field(layers[n], name, bool))
            for name in ("experts_cached", "dense_on_host", "kv_on_host")
        )
        if not all(fitter.costs[n].experts for n in cached):
            raise contradiction
        if gpu is None:
            parts.append(fitter.part(Choice(span), chunk))
            continue
        device = _field(saved, "devices", list)[gpu]
        if not cached and (cards or device.get("host_experts_bytes") is not None):
            raise contradiction
        choice = Choice(span, Weights(cached, dense), banned, cards)
        unstated = {"streams_experts": chunk > UNSTATED_ROWS_ON_DEMAND}
        if cached and not _field(unstated | device, "streams_experts", bool):
            part = _asking(choice, chunk, fitter, gpu, device)
        else:
            part = _as_saved(choice, chunk, fitter, gpu, device)
        parts.append(_with_saved_cards(part, fitter, saved))
    layout = _with_tiers_that_fit(fitter.layout(tuple(parts), chunk), model)
    if layout.host_shortfall_bytes:
        short = size(layout.host_shortfall_bytes)
        raise PlanError(f"the saved plan needs {short} more host memory than is free; {AGAIN}")
    return finish(model, layout, workload, file_bytes, [])


def _with_tiers_that_fit(layout: Layout, model: DryRun) -> Layout:
    """Host tiers fill what was free, which drifts, so they give way as far as `TIER_SLACK`."""
    tiers_bytes = sum(part.host_experts_bytes for part in layout.parts if part.tiered)
    over_bytes = (
        layout.host_wanted_bytes + layout.checkpoints_bytes - layout.machine.host.free_bytes
    )
    if not tiers_bytes or over_bytes <= 0:
        return layout
    # A little more goes, since the runtime rounds each layer's part up to whole pages.
    kept = 1 - min(over_bytes / tiers_bytes + 1 / 256, TIER_SLACK)

    def shrunk(part: Part) -> Part:
        limit_bytes = int(kept * min(part.stage.host_experts_bytes or 0, part.host_experts_bytes))
        stage = replace(part.stage, host_experts_bytes=limit_bytes)
        return replace(part, stage=stage, sizes=model.sizes(layout.settings, stage))

    return replace(layout, parts=tuple(shrunk(p) if p.tiered else p for p in layout.parts))


def _field(table: Any, name: str, kind: type[T]) -> T:
    value = table.get(name) if isinstance(table, dict) else None
    # To Python, a truth value is a count too.
    is_bad_count = kind is int and (type(value) is not int or not 0 <= value < 1 << 60)
    if is_bad_count or not isinstance(value, kind):
        raise PlanError(f"the saved plan has no valid {name!r}; {AGAIN}")
    return value


def _workload(saved: object, asked: Workload) -> Workload:
    """The plan's workload. What the user also asked for must agree with it."""
    try:
        found = Workload(
            context=_field(saved, "context", int),
            sequences=_field(saved, "sequences", int),
            k_type=_field(saved, "cache_type_k", str),
            v_type=_field(saved, "cache_type_v", str),
            exact=_field(saved, "exact", bool),
            skew=asked.skew,
        )
    except UsageError as error:
        cause = str(error).rpartition(";")[0]
        raise PlanError(f"in the saved plan, {cause:.200}; {AGAIN}") from None
    for name, option in options_of(Workload).items():
        if getattr(asked, name) not in (getattr(Workload(), name), getattr(found, name)):
            raise PlanError(
                f"{option.flags[0]} differs from the saved plan; leave it out, or {AGAIN}"
            )
    return found


def _split(saved: Any, machine: Machine, cuts: list[int]) -> list[LayerRange]:
    tables = [*_field(saved, "layers", list), {"device": saved.get("output_device")}]
    homes = [
        None
        if isinstance(table, dict) and table.get("device") is None
        else _field(table, "device", int)
        for table in tables
    ]
    runs = [(gpu, list(run)) for gpu, run in groupby(range(len(homes)), homes.__getitem__)]
    split = [(gpu, layers[0], layers[-1] + 1) for gpu, layers in runs]
    gpus = [gpu for gpu, _, _ in split]
    if len(set(gpus)) < len(gpus) or None in gpus[1:] or any(span[1] not in cuts for span in split):
        raise PlanError(f"the saved plan places layers in a way that orlop cannot run; {AGAIN}")
    for gpu in (gpu for gpu in gpus if gpu is not None):
        _check_present(saved, machine, gpu)
    return split


def _check_present(saved: Any, machine: Machine, gpu: int) -> None:
    devices = _field(saved, "devices", list)
    name = _field(devices[gpu] if gpu < len(devices) else None, "name", str)
    if gpu >= len(machine.gpus) or machine.gpus[gpu].name != name:
        raise PlanError(
            f"the saved plan needs {name!r:.100} as GPU {gpu}, which is not here; {AGAIN}"
        )


def _expert_gpus(saved: Any, machine: Machine) -> tuple[int, ...]:
    """A plan from before cards had roles has none."""
    devices = enumerate(_field(saved, "devices", list))
    gpus = tuple(n for n, it in devices if isinstance(it, dict) and it.get("role") == "experts")
    for gpu in gpus:
        _check_present(saved, machine, gpu)
    return gpus


def _with_saved_cards(part: Part, fitter: Fitter, saved: Any) -> Part:
    """An expert card's cache gives way as a stage's does."""
    cards = []
    for gpu in part.expert_gpus:
        peak_bytes, cache_bytes = (
            _field(saved["devices"][gpu], name, int)
            for name in ("peak_bytes", "expert_cache_bytes")
        )
        room_bytes = fitter.room_bytes(gpu) - part.sizes.expert_card_fixed_bytes
        free_bytes = fitter.base.machine.gpus[gpu].free_bytes
        if room_bytes < part.sizes.slab_bytes or peak_bytes > (1 + SLACK) * free_bytes:
            raise _too_little_vram(peak_bytes)
        cache_bytes = max(min(cache_bytes, room_bytes), part.sizes.slab_bytes)
        cards.append(fitter.expert_card(gpu, cache_bytes))
    return replace(part, stage=replace(part.stage, expert_cards=tuple(cards)))


def _too_little_vram(peak_bytes: int) -> PlanError:
    return PlanError(
        f"the saved plan needs {size(peak_bytes)} of VRAM, which is more than is free; {AGAIN}"
    )


def _asking(choice: Choice, chunk: int, fitter: Fitter, index: int, device: Any) -> Part:
    """With a CPU that has become too slow for that, it streams if it has the room.

    A plan that does not say was made for a CPU of any speed, so it is never refused for that.
    """
    asking = partial(_as_saved, choice._replace(never_streams=True), chunk, fitter, index, device)
    if chunk <= fitter.rows_on_demand(index, choice.cards, CPU_SLACK).in_time:
        return asking()
    with suppress(PlanError):
        part = _as_saved(choice, chunk, fitter, index, device)
        if part.pool_bytes <= fitter.room_bytes(index):
            return part
    if "streams_experts" not in device:
        return asking()
    raise PlanError(
        f"the saved plan's chunk of {chunk} tokens needs a faster CPU, more threads or more VRAM; "
        f"{AGAIN}"
    )


def _as_saved(choice: Choice, chunk: int, fitter: Fitter, index: int, device: Any) -> Part:
    """The fitter gives the largest useful pool, which is then brought down to the saved one."""
    build = partial(fitter.part, choice, chunk)
    if device.get("host_experts_bytes") is not None:
        build = partial(build, tier_bytes=_field(device, "host_experts_bytes", int))
    peak_bytes, kv_bytes = (_field(device, name, int) for name in ("peak_bytes", "kv_limit_bytes"))
    gpu, room_bytes = fitter.base.machine.gpus[index], fitter.base.room_bytes(index)
    # A plan may have been made with no screen. It gives way to one as far as it can.
    screen_bytes = room_bytes - fitter.room_bytes(index)
    part, slack_bytes = build(None), SLACK * gpu.free_bytes
    if kv_bytes < part.memory.kv_limit_bytes:
        part = build(kv_bytes // build(0).sizes.slab_bytes)
        if (
            0
            < (over_bytes := part.pool_bytes - room_bytes + screen_bytes)
            <= slack_bytes + screen_bytes
        ):
            part = build(max(kv_bytes - over_bytes, 0) // part.sizes.slab_bytes)
    sizes, beside_bytes = part.sizes, gpu.free_bytes - room_bytes
    # An earlier version's plan left no room for graphs, which the rest of the reserve then holds.
    base = fitter.base
    lent_bytes = min(graphs_bytes(base.costs, base.settings.sequences), beside_bytes // 2)
    if part.pool_bytes > room_bytes + lent_bytes or peak_bytes - gpu.free_bytes > slack_bytes:
        raise _too_little_vram(peak_bytes)
    extra_slabs = max(part.pool_bytes + beside_bytes - peak_bytes, 0) // sizes.slab_bytes
    slabs = max(part.slabs - extra_slabs, sizes.min_slabs)
    part = replace(part, stage=replace(part.stage, slabs=slabs))
    if (cache_bytes := _field(device, "expert_cache_bytes", int)) < part.expert_cache_bytes:
        limit = cache_bytes // sizes.slab_bytes
        part = replace(part, stage=replace(part.stage, cache_limit_slabs=limit))
    return part
