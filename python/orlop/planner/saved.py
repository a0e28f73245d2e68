"""Turns a saved plan back into a Plan, if it still suits the model and the machine."""

from dataclasses import replace
from typing import Any, TypeVar

from ..errors import PlanError, UsageError
from ..machine import Machine
from ..runtime import DryRun
from .choose import finish
from .explain import size
from .layout import Layout
from .plan import FORMAT, Plan, fingerprint
from .search import Search, Shape
from .wishes import Constraints, Workload

T = TypeVar("T")

AGAIN = "make a new one with `orlop plan --json`"
SLACK = 0.03
"""Free VRAM drifts, so a cache may give up this share of the card before a plan is refused."""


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
    shape, chunk = _shape(saved, machine), _field(saved, "chunk", int)
    assert workload.context is not None
    search = Search(model, machine, workload, constraints, workload.context)
    if (
        len(_field(saved, "layers", list)) != search.layer_count
        or not workload.sequences <= chunk <= workload.context
        or not all(search.costs[layer].experts for layer in shape.cached_layers)
        or (workload.exact and shape.gpu is not None and shape.split)
    ):
        raise PlanError(f"the saved plan contradicts itself or the model; {AGAIN}")

    layout = search.layout(shape, chunk)
    if shape.gpu is not None:
        layout = _with_saved_pool(layout, _field(saved, "devices", list)[shape.gpu])
    assert layout is not None
    if layout.host_shortfall_bytes:
        short = size(layout.host_shortfall_bytes)
        raise PlanError(f"the saved plan needs {short} more host memory than is free; {AGAIN}")
    return finish(model, layout, workload, file_bytes, [], [])


def _field(table: Any, name: str, kind: type[T]) -> T:
    value = table.get(name) if isinstance(table, dict) else None
    if not isinstance(value, kind):
        raise PlanError(f"the saved plan has no valid {name!r}; {AGAIN}")
    return value


def _workload(saved: object, asked: Workload) -> Workload:
    """The plan's workload. What the user also asked for must agree with it."""
    found = Workload(
        context=_field(saved, "context", int),
        sequences=_field(saved, "sequences", int),
        k_type=_field(saved, "cache_type_k", str),
        v_type=_field(saved, "cache_type_v", str),
        exact=_field(saved, "exact", bool),
    )
    flags = {"context": "-c", "sequences": "-np", "k_type": "-ctk", "v_type": "-ctv"}
    for name, flag in {**flags, "exact": "--exact"}.items():
        if getattr(asked, name) not in (getattr(Workload(), name), getattr(found, name)):
            raise PlanError(f"{flag} differs from the saved plan; leave it out, or {AGAIN}")
    return found


def _shape(saved: Any, machine: Machine) -> Shape:
    layers = _field(saved, "layers", list)
    cached = tuple(n for n, layer in enumerate(layers) if _field(layer, "experts_cached", bool))
    homes = [layer.get("device") for layer in layers]
    gpu = None if saved.get("output_device") is None else _field(saved, "output_device", int)
    split = homes.count(None)
    if homes[split:] != [gpu] * (len(homes) - split) or any(layer < split for layer in cached):
        raise PlanError(f"the saved plan places layers in a way that orlop cannot run; {AGAIN}")
    if gpu is not None:
        devices = _field(saved, "devices", list)
        name = _field(devices[gpu] if 0 <= gpu < len(devices) else None, "name", str)
        if gpu >= len(machine.gpus) or machine.gpus[gpu].name != name:
            raise PlanError(
                f"the saved plan needs {name!r} as GPU {gpu}, which is not here; {AGAIN}"
            )
    return Shape(gpu, split, cached)


def _with_saved_pool(layout: Layout | None, device: object) -> Layout:
    """`layout` has the largest useful cache. Bring it down to the saved one."""
    peak_bytes = _field(device, "peak_bytes", int)
    refusal = PlanError(
        f"the saved plan needs {size(peak_bytes)} of VRAM, which is more than is free; {AGAIN}"
    )
    if layout is None:
        raise refusal
    part = layout.parts[-1]
    assert part.gpu is not None
    if not part.stage.cached_layers:
        return layout
    sizes, gpu = part.sizes, layout.machine.gpus[part.gpu]
    cache_slabs = _field(device, "expert_cache_bytes", int) // sizes.slab_bytes
    if (cache_slabs - part.cache_slabs()) * sizes.slab_bytes > SLACK * gpu.free_bytes:
        raise refusal
    extra_slabs = max(layout.gpu_peak_bytes(part.gpu) - peak_bytes, 0) // sizes.slab_bytes
    part = replace(
        part, stage=replace(part.stage, slabs=max(part.slabs - extra_slabs, sizes.min_slabs))
    )
    if 0 <= cache_slabs < part.cache_slabs():
        part = replace(part, stage=replace(part.stage, cache_limit_slabs=cache_slabs))
    return replace(layout, parts=(*layout.parts[:-1], part))
