"""A plan, drawn for a terminal."""

import sys

from rich.console import Console
from rich.text import Text

from ..planner import Plan, explain
from ..planner.cost import CostModel
from ..planner.layout import Layout, Part, process_bytes
from .terminal import printable

BAR_WIDTH = 60
# Each use has its own character, so that a bar reads without colour.
MARKS = {
    "weights": ("#", "blue"),
    "experts": ("=", "green"),
    "expert cache": ("=", "green"),
    "KV": ("k", "magenta"),
    "buffers": ("b", "yellow"),
    "overhead": ("o", "red"),
    "free": (".", "dim"),
}


def show_plan(model_name: str, plan: Plan) -> None:
    layout, settings, machine = plan.layout, plan.layout.settings, plan.layout.machine
    costs, predicted = CostModel(layout, plan.workload.skew), plan.predicted
    lines = [
        _text(f"{model_name} on {machine.name}{' (emulated)' * machine.emulated}", "bold"),
        _text(
            f"Context {settings.context} with {settings.k_type} keys and {settings.v_type} values, "
            f"chunks of {settings.chunk}, {settings.threads} threads."
        ),
        *map(_text, explain.placement(layout)),
        *map(_text, plan.reasons),
    ]
    for part in layout.parts:
        if part.gpu is not None:
            gpu, uses = machine.gpus[part.gpu], _pool_uses(part)
            uses["overhead"] = layout.gpu_peak_bytes(part.gpu) - part.pool_bytes
            lines += _bar(gpu.name, gpu.free_bytes, uses)
    lines += _bar("Host memory", machine.host.free_bytes, _host_uses(layout))
    lines += [
        Text(),
        _text("Predicted, for one sequence that fills the context", "bold"),
        _text(f"  Decode   {predicted.decode_tps:.1f} tokens/s"),
        _text(f"           {explain.limits(costs.decode(settings.context))}"),
        _text(f"  Prefill  {predicted.prefill_tps:.0f} tokens/s"),
        _text(f"           {explain.limits(costs.prefill(settings.context))}"),
        _text(
            f"  Request  {predicted.request_s:.3g} s for "
            f"{min(plan.workload.prompt_tokens, settings.context)} tokens in "
            f"and {plan.workload.generated_tokens} out"
        ),
    ]
    # Rich answers a closed pipe by exiting, so it only draws and `print` does the writing.
    console = Console(file=sys.stdout, soft_wrap=True)
    with console.capture() as drawn:
        console.print(*lines, sep="\n")
    print(drawn.get(), end="")


def _text(line: str, style: str = "") -> Text:
    return Text(printable(line), style)


def _pool_uses(part: Part) -> dict[str, int]:
    uses = {
        "weights": part.sizes.weights_bytes,
        "expert cache": part.expert_cache_bytes,
        "KV": part.sizes.kv_slabs * part.sizes.slab_bytes,
    }
    return {**uses, "buffers": part.pool_bytes - sum(uses.values())}


def _host_uses(layout: Layout) -> dict[str, int]:
    part = layout.part_on(None)
    uses = {
        "weights": layout.mapped_bytes,
        "experts": layout.arena_bytes,
        "KV": _pool_uses(part)["KV"] if part else 0,
    }
    overhead_bytes = process_bytes(layout.machine.host)
    buffer_bytes = layout.host_peak_bytes - sum(uses.values()) - overhead_bytes
    return {**uses, "buffers": buffer_bytes, "overhead": overhead_bytes}


def _bar(name: str, capacity_bytes: int, uses: dict[str, int]) -> list[Text]:
    peak_bytes = sum(uses.values())
    bar, legend, total_bytes = Text(), [], 0
    for use, use_bytes in {**uses, "free": capacity_bytes - peak_bytes}.items():
        if use_bytes > 0:
            mark, colour = MARKS[use]
            total_bytes += use_bytes
            bar.append(mark * (round(BAR_WIDTH * total_bytes / capacity_bytes) - len(bar)), colour)
            legend.append(Text.assemble((mark, colour), f" {use} {explain.size(use_bytes)}"))
    title = f"{name}: {explain.size(peak_bytes)} of {explain.size(capacity_bytes)}"
    return [
        Text(),
        _text(title, "bold"),
        Text.assemble("  [", bar, "]"),
        Text.assemble("  ", Text("  ").join(legend)),
    ]
