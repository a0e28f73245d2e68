"""The cost model: the seconds that a layout takes, by cause."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache

from ..machine import Machine
from ..runtime import LayerCost
from .layout import Layout, Part
from .wishes import Workload


@dataclass(frozen=True)
class Efficiency:
    """How near the runtime comes to the hardware. Shares are of the machine's figures."""

    vram: float = 0.80
    """Of VRAM's bandwidth, in decode."""
    matmul: float = 0.40
    """Of the tensor cores' peak, on dense weights."""
    expert_matmul: float = 0.25
    attention: float = 0.35
    link: float = 0.92
    miss_split: float = 0.80
    """Whole experts seldom divide so that the link and the CPU finish together."""
    cpu_attention: float = 0.50
    """Of the CPU's rate on matrix products."""
    launch_s: float = 2.5e-6
    """A GPU kernel's start, ramp and tail inside a graph."""
    cpu_launch_s: float = 3e-6
    exchange_s: float = 10e-6
    """The GPU's question to the host and its answer, per layer with cached experts."""
    step_s: float = 60e-6
    """Python, the launch and sampling, per step and stage."""
    ramp_rows: float = 32
    """Small chunks fill tiles badly: each costs as if it had this many more tokens."""
    cpu_at_bandwidth: bool = False


EXPECTED = Efficiency()
IDEAL = Efficiency(1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, cpu_at_bandwidth=True)
"""The hardware's limit."""

VRAM = "reading VRAM"
GPU_ARITHMETIC = "GPU arithmetic"
MISSES = "experts that miss the cache"
STREAMING = "streaming experts over the link"
RAM = "the CPU reading memory"
CPU_ARITHMETIC = "CPU arithmetic"
LAUNCHES = "launches and hand-offs"


def hit_rate(cache_share: float, skew: float) -> float:
    """The share of expert uses that a cache serves. A skew of 1 is uniform routing."""
    return 1.0 - math.pow(1.0 - cache_share, skew)


@dataclass(frozen=True)
class Prediction:
    decode_tps: float
    prefill_tps: float
    request_s: float

    def to_dict(self) -> dict[str, float]:
        return dict(vars(self))


@lru_cache(maxsize=64)
def _host_flow_gbs(machine: Machine, gpu: int, cpu_gbs: float) -> float:
    return machine.host_flow_gbs(gpu, cpu_gbs)


class CostModel:
    def __init__(
        self,
        layout: Layout,
        skew: float,
        efficiency: Efficiency = EXPECTED,
        known_hit_rate: float | None = None,
    ) -> None:
        self.layout = layout
        self.skew = skew
        self.efficiency = efficiency
        self.known_hit_rate = known_hit_rate
        host, settings = layout.machine.host, layout.settings
        self.cpu_gbs = host.bandwidth_gbs if efficiency.cpu_at_bandwidth else settings.cpu_gbs
        self.cpu_flops = host.matmul_gflops * 1e9 * min(settings.threads / host.cores, 1)
        # Most layers are alike, so each kind is priced once.
        self.kinds = [
            Counter((layout.costs[n], n in part.stage.cached_layers) for n in part.layers)
            for part in layout.parts
        ]

    def predict(self, workload: Workload) -> Prediction:
        """For one sequence that fills the context, with the request at its end."""
        context = self.layout.settings.context
        return Prediction(
            decode_tps=1 / sum(self.decode(context).values()),
            prefill_tps=context / sum(self.prefill(context).values()),
            request_s=self.request_s(workload, context),
        )

    def request_s(self, workload: Workload, depth: int) -> float:
        """The typical request, where its prompt brings the sequence to `depth` tokens."""
        prompt = min(workload.prompt_tokens, depth)
        prompt_s = sum(self.prefill(prompt, start=depth - prompt).values())
        return prompt_s + workload.generated_tokens * sum(self.decode(depth).values())

    def hit_rate(self, part: Part, tokens_held: float) -> float:
        if self.known_hit_rate is not None:
            return self.known_hit_rate
        return hit_rate(part.cache_share(tokens_held / self.layout.settings.context), self.skew)

    def decode(self, depth: float, sequences: int = 1) -> dict[str, float]:
        """One step, in which each sequence adds a token after `depth` others."""
        seconds: dict[str, float] = defaultdict(float)
        for part, kinds in zip(self.layout.parts, self.kinds, strict=True):
            miss_rate = 1 - self.hit_rate(part, depth * sequences)
            for (cost, cached), count in kinds.items():
                for cause, spent in self._compute(part, cost, sequences, sequences, depth):
                    seconds[cause] += count * spent
                if cached:
                    missed_bytes = miss_rate * _expert_bytes(cost, sequences)
                    seconds[MISSES] += count * missed_bytes * self._miss_s_per_byte(part)
                    seconds[LAUNCHES] += count * self.efficiency.exchange_s
        self._finish_steps(seconds, 1, sequences)
        return seconds

    def prefill(self, tokens: int, start: int = 0) -> dict[str, float]:
        """A prompt of `tokens` after `start` others, priced as chunks of the mean size."""
        settings = self.layout.settings
        chunks = math.ceil(tokens / settings.chunk)
        rows, depth = tokens / chunks, start + tokens / 2
        seconds: dict[str, float] = defaultdict(float)
        for part, kinds in zip(self.layout.parts, self.kinds, strict=True):
            kept = part.cache_share((depth + rows / 2) / settings.context, rows / settings.chunk)
            for (cost, cached), count in kinds.items():
                spent = self._compute(part, cost, rows + self.efficiency.ramp_rows, 1, depth)
                if cached:
                    stream_s = (1 - kept) * _expert_bytes(cost, rows) * self._link_s_per_byte(part)
                    # The link works on the next layer while this one computes.
                    if stream_s > sum(time_s for _, time_s in spent):
                        spent = [(STREAMING, stream_s)]
                for cause, time_s in spent:
                    seconds[cause] += chunks * count * time_s
        self._finish_steps(seconds, chunks, 1)
        return seconds

    def _finish_steps(self, seconds: dict[str, float], steps: int, outputs: int) -> None:
        last, output = self.layout.parts[-1], self.layout.costs[-1]
        for cause, time_s in self._compute(last, output, outputs, outputs, 0):
            seconds[cause] += time_s
        seconds[LAUNCHES] += steps * len(self.layout.parts) * self.efficiency.step_s

    def _compute(
        self, part: Part, cost: LayerCost, rows: float, sequences: int, depth: float
    ) -> list[tuple[str, float]]:
        """A layer whose weights are at hand. Each kernel is bound by bytes or by arithmetic."""
        efficiency = self.efficiency
        if part.gpu is None:
            reading, arithmetic, launch_s = RAM, CPU_ARITHMETIC, efficiency.cpu_launch_s
            read_rate, peak = self.cpu_gbs * 1e9, self.cpu_flops
            shares = (1.0, 1.0, efficiency.cpu_attention)
        else:
            gpu = self.layout.machine.gpus[part.gpu]
            reading, arithmetic, launch_s = VRAM, GPU_ARITHMETIC, efficiency.launch_s
            read_rate, peak = gpu.bandwidth_gbs * 1e9 * efficiency.vram, gpu.tflops * 1e12
            shares = (efficiency.matmul, efficiency.expert_matmul, efficiency.attention)
        seen = min(depth, cost.window or depth)
        kernels = (
            (cost.dense_bytes + 2 * sequences * cost.state_bytes, 2 * cost.dense_parameters),
            (_expert_bytes(cost, rows), 2 * cost.experts_used * cost.expert_parameters),
            (sequences * seen * cost.kv_read_bytes, seen * cost.attention_flops),
        )
        spent = [(LAUNCHES, cost.launches * launch_s)]
        for (read_bytes, row_flops), share in zip(kernels, shares, strict=True):
            read_s, work_s = read_bytes / read_rate, rows * row_flops / (peak * share)
            spent.append((reading, read_s) if read_s >= work_s else (arithmetic, work_s))
        return spent

    def _link_s_per_byte(self, part: Part) -> float:
        assert part.gpu is not None
        machine, pinned = self.layout.machine, self.layout.pinned_share
        link_gbs = _host_flow_gbs(machine, part.gpu, 0.0) * self.efficiency.link
        pageable_gbs = min(machine.gpus[part.gpu].pageable_link_gbs, link_gbs)
        return (pinned / link_gbs + (1 - pinned) / pageable_gbs) / 1e9

    def _miss_s_per_byte(self, part: Part) -> float:
        assert part.gpu is not None
        link_s = self._link_s_per_byte(part)
        if not self.layout.settings.cpu_share:
            return link_s
        both_gbs = _host_flow_gbs(self.layout.machine, part.gpu, self.cpu_gbs)
        both_s = 1 / (both_gbs * self.efficiency.miss_split * 1e9)
        cpu_s = 1 / (self.cpu_gbs * 1e9)
        # Only the CPU reads unpinned experts, and a split is never worse than one road alone.
        pinned = self.layout.pinned_share
        best_s = min(both_s, cpu_s, link_s if pinned == 1 else math.inf)
        return max(best_s, (1 - pinned) * cpu_s)


def _expert_bytes(cost: LayerCost, rows: float) -> float:
    """What a step reads of a layer's experts: each distinct one once."""
    if not cost.experts:
        return 0.0
    untouched = math.pow(1 - cost.experts_used / cost.experts, rows)
    return cost.experts * (1 - untouched) * cost.expert_bytes
