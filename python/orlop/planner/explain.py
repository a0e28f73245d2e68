"""Why a plan is as it is, in sentences."""

from dataclasses import replace

from ..machine import GIB, MIB
from .cost import CostModel
from .layout import Layout, pool_room_bytes
from .search import Search
from .wishes import Workload


def size(count_bytes: float) -> str:
    if count_bytes >= GIB:
        return f"{count_bytes / GIB:.2f} GiB"
    if count_bytes >= MIB:
        return f"{count_bytes / MIB:.{0 if count_bytes >= 10 * MIB else 1}f} MiB"
    return f"{count_bytes / 1024:.0f} KiB" if count_bytes >= 1024 else f"{count_bytes:.0f} bytes"


def placement(layout: Layout) -> list[str]:
    """One line for each stage."""
    lines = []
    for part in layout.parts:
        home = "the CPU" if part.gpu is None else layout.machine.gpus[part.gpu].name
        if len(layout.parts) == 1:
            what = f"All {len(part.layers)} layers run"
        elif len(part.layers) > 1:
            what = f"Layers {part.layers[0]} to {part.layers[-1]} run"
        else:
            what = f"Layer {part.layers[0]} runs" if part.layers else "The output layer runs"
        line = f"{what} on {home}"
        if part.stage.cached_layers:
            line += (
                f". The experts of {len(part.stage.cached_layers)} stay in host memory, and VRAM "
                f"caches {part.cache_share(filled=0):.0%} of them, "
                f"or {part.cache_share():.0%} at full context"
            )
        lines.append(line + ".")
    return lines


def limits(seconds: dict[str, float]) -> str:
    """The causes that matter, largest first."""
    total = sum(seconds.values())
    causes = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{cause} {s / total:.0%}" for cause, s in causes if s >= 0.03 * total)


def unused_gpus(search: Search, chosen: Layout) -> list[str]:
    lines = []
    for index, gpu in enumerate(search.machine.gpus):
        if chosen.part_on(index):
            continue
        times = [search.request_s(other) for other in search.fitting() if other.part_on(index)]
        room = size(max(pool_room_bytes(gpu), 0))
        if index not in search.gpus:
            why = "-dev or -ngl rules it out"
        elif not search.can_use(index) and search.workload.exact:
            why = f"--exact keeps all layers on one processor, and it cannot take them in {room}"
        elif not search.can_use(index):
            why = f"its {room} of usable memory cannot hold even the output layer"
        elif not times:
            why = "the host cannot hold the rest of the model"
        elif chosen.parts[-1].gpu is None:
            why = f"a request would take {min(times):.3g} s with it, which is no faster"
        else:
            why = f"orlop uses one GPU, and a request would take {min(times):.3g} s on this one"
        lines.append(f"{gpu.name} (GPU {index}) is unused: {why}.")
    return lines


def constraint_cost(search: Search, chosen: Layout, free: Search) -> list[str]:
    best = free.best()
    if best is None:
        return []
    return [
        f"With {search.constraints.flags()} a request takes {search.request_s(chosen):.3g} s, "
        f"against {free.request_s(best):.3g} s without."
    ]


def pinning_cost(layout: Layout, workload: Workload) -> list[str]:
    if layout.pinned_share == 1:
        return []
    pinned = replace(layout, settings=replace(layout.settings, pin_limit_bytes=None))
    now, ideal = (CostModel(x, workload.skew).predict(workload) for x in (layout, pinned))
    path = "computed by the CPU in decode and " if layout.settings.cpu_share else ""
    return [
        f"Only {size(layout.pinned_share * layout.arena_bytes)} of the {size(layout.arena_bytes)} "
        f"of experts in host memory can be pinned. The rest are {path}copied at the pageable "
        f"rate, which costs {1 - now.decode_tps / ideal.decode_tps:.0%} of decode speed and "
        f"{1 - now.prefill_tps / ideal.prefill_tps:.0%} of prefill speed."
    ]
