"""The planner's answer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..options import Workload
from ..runtime import DryRun, Settings
from .cost import CostModel, Prediction
from .layout import DrafterPart, Layout
from .speeds import AGENT, CHAT, Speed, requests, speed

FORMAT = 1


def fingerprint(model: DryRun) -> str:
    """Equal for models that take the same room in every layer, and so can share a plan."""
    layers = [
        (c.dense_bytes, c.experts, c.experts_used, c.expert_bytes, c.kv_read_bytes, c.state_bytes)
        for c in model.layer_costs(Settings(context=1, chunk=1))
    ]
    return hashlib.sha256(repr(layers).encode()).hexdigest()[:16]


@dataclass(frozen=True, repr=False)
class Plan:
    """What goes where, and the speed to expect. `to_dict` is its public face."""

    layout: Layout
    workload: Workload
    fingerprint: str
    notices: tuple[str, ...]
    """What the user should hear even without asking for the plan."""
    explain: Callable[[], list[str]] = list
    """It plans again for each role and constraint, so loading does not wait for it."""

    @cached_property
    def reasons(self) -> tuple[str, ...]:
        return tuple(self.explain())

    @cached_property
    def predicted(self) -> Prediction:
        return CostModel(self.layout, self.workload.skew).predict(self.workload)

    @cached_property
    def speeds(self) -> dict[str, Speed]:
        """For a short chat, and for an agent's turn."""
        asked = requests(self.layout.settings.context)
        return {name: speed(self.layout, self.workload.skew, it) for name, it in asked.items()}

    def predicted_at(
        self, prompt: int, prompt_depth: int, depth: int, sequences: int
    ) -> Prediction:
        """For chunks of `prompt` tokens around one depth, and steps of `sequences` at another.

        Where a figure is zero, that of a short chat stands in.
        """
        costs = CostModel(self.layout, self.workload.skew)
        chat = requests(self.layout.settings.context)[CHAT]
        prompt, depth, sequences = prompt or chat.prompt, depth or chat.depth, sequences or 1
        start = max(prompt_depth - prompt // 2, 0)
        return Prediction(
            decode_tps=sequences / sum(costs.decode(depth, sequences).values()),
            prefill_tps=prompt / sum(costs.prefill(prompt, start).values()),
            request_s=self.predicted.request_s,
        )

    def __repr__(self) -> str:
        context, speed = self.layout.settings.context, self.predicted.decode_tps
        return f"<Plan for {self.layout.machine.name}: context {context}, {speed:.1f} tokens/s>"

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values, which `--plan` reads back."""
        layout, settings, drafter = self.layout, self.layout.settings, self.layout.drafter
        tiers = {part.gpu: part.stage.host_experts_bytes for part in layout.parts}
        streaming = {
            part.gpu
            for part in layout.parts
            if (part.stage.rows_on_demand or settings.chunk) < settings.chunk
        }
        return {
            "format": FORMAT,
            "context": settings.context,
            "chunk": settings.chunk,
            "devices": [
                {
                    "name": gpu.name,
                    "role": layout.role(index),
                    "capacity_bytes": gpu.free_bytes,
                    "peak_bytes": layout.gpu_peak_bytes(index),
                    "expert_cache_bytes": layout.expert_cache_bytes(index),
                    "host_experts_bytes": tiers.get(index),
                    "streams_experts": index in streaming,
                    "kv_limit_bytes": sum(
                        part.memory.kv_limit_bytes for part in layout.parts if part.gpu == index
                    ),
                }
                for index, gpu in enumerate(layout.machine.gpus)
            ],
            "host": {
                "capacity_bytes": layout.host_capacity_bytes,
                "peak_bytes": layout.host_peak_bytes,
                "pinned_bytes": layout.pinned_bytes + (drafter.pinned_bytes if drafter else 0),
                "cache_bytes": layout.cache_bytes,
            },
            "disk": self._disk_dict() if layout.tiered else None,
            "layers": [
                {
                    "index": index,
                    "device": part.gpu,
                    "kv_bytes": layout.costs[index].kv_bytes,
                    "kv_resident": resident,
                    "experts_cached": index in part.stage.cached_layers,
                    "dense_on_host": index in part.stage.host_layers,
                    "kv_on_host": index in part.stage.host_kv_layers,
                }
                for part in layout.parts
                for index, resident in part.kv_resident().items()
            ],
            "drafter": None if drafter is None else _drafter_dict(drafter),
            "predicted": self.predicted.to_dict(),
            "speeds": {"chat": self.speeds[CHAT].to_dict(), "agent": self.speeds[AGENT].to_dict()},
            "output_device": layout.parts[-1].gpu,
            "sequences": settings.sequences,
            "cache_type_k": settings.k_type,
            "cache_type_v": settings.v_type,
            "exact": settings.exact,
            "emulated": layout.machine.emulated,
            "model_fingerprint": self.fingerprint,
            "notes": [*self.notices, *self.reasons],
        }

    def _disk_dict(self) -> dict[str, Any]:
        """At full context, like the prediction."""
        layout = self.layout
        costs = CostModel(layout, self.workload.skew)
        return {
            "read_gbs": layout.machine.drive_gbs,
            "assumed": layout.machine.host.disk_gbs is None,
            "experts_bytes": layout.drive_experts_bytes,
            "bytes_per_token": round(costs.drive_bytes_per_token(layout.settings.context)),
            "read_ahead": any(part.stage.read_ahead for part in layout.parts),
        }


def _drafter_dict(drafter: DrafterPart) -> dict[str, Any]:
    """Its bytes are part of the peaks."""
    gpu = drafter.part.gpu
    return {
        "device": gpu,
        "context": drafter.settings.context,
        "device_bytes": 0 if gpu is None else drafter.vram_bytes(gpu),
        "host_bytes": drafter.host_bytes,
    }
