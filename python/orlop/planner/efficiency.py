"""Every constant of the cost model.

Those marked as measured come from kernel traces and from an expert model of 8 layers, on the
machines of docs/performance.md. The rest are estimates.

- The kernel that fetches experts gets 38 to 40 GB/s of a link's 55, or 47.5 when it runs alone.
- qwen3-8b's dense products take 2.8 ms for four sequences, and 3.5 ms for sixteen on tensor cores.
  That is scaled from 12 layers on an H100, less 4.7 us for each timer.
- A decode step with cached experts took 1141 us. It took 1027 when the launching thread spun, 1115
  without copies in the background, and 1067 with misses split as for a link of 35 GB/s.
- The CPU's shares are from SmolLM2-1.7B and a few layers each of qwen3-8b, qwen3-30b-a3b and
  qwen3.5-35b-a3b, on two cores of an AMD EPYC.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Efficiency:
    """How near the runtime comes to the hardware. Shares are of the machine's figures."""

    vram: float = 0.80
    """Of VRAM's bandwidth, in decode."""
    matmul: float = 0.32
    """Of the tensor cores' peak, on dense weights. Measured, as are the next two."""
    expert_matmul: float = 0.26
    attention: float = 0.33
    geforce: tuple[float, float, float] = (1.92, 1.0, 1.1)
    """The last three on a GeForce card, whose peak is that of float sums. From bench/price.py."""
    turing: tuple[float, float, float] = (1.65, 0.9, 1.1)
    """The same for an RTX 20 card, which multiplies no bytes."""
    geforce_state_flops: float = 44
    """There a byte of recurrent state costs each token as much as these in dense products."""
    link: float = 0.92
    """Of the link's rate, for the copy engine."""
    fetch: float = 0.71
    """The same for the kernel that fetches missed experts. Measured."""
    whole_experts: bool = True
    """Whether a miss takes one road whole. If not, misses divide as host KV does."""
    stream_split: float = 0.85
    """Host KV and dense weights seldom divide so that the link and the CPU finish together."""
    cpu_attention: float = 0.50
    """Of the CPU's rate on matrix products."""
    decode_overlap: float = 0.70
    """Of what the link could fetch ahead while the GPU computes. Zero turns overlap off."""
    prefill_overlap: float = 0.95
    pipeline: float = 0.90
    """Of the time that stages could save by working on consecutive chunks at once."""
    pipeline_chunks: int = 4
    """For each stage, after which the pipeline drains."""
    launch_s: float = 2.5e-6
    """A GPU kernel's start, ramp and tail inside a graph."""
    cpu_launch_s: float = 3e-6
    exchange_s: float = 10e-6
    """The GPU's question to the host and its answer, per layer with cached experts."""
    wake_s: float = 114e-6
    """The launching thread sleeps through a step with cached experts. Measured."""
    admit_s: float = 3.3e-6
    """Copying experts in the background, per layer that has misses. Measured."""
    missplit_s: float = 9.3e-6
    """The runtime splits misses by the link's rate, not the kernel's. Measured, per such layer."""
    host_kv_layer_s: float = 15e-6
    """Waits and merges in decode, per layer with KV on the host."""
    host_layer_s: float = 45e-6
    """The same per layer whose dense weights come from the host."""
    unrecorded_s: float = 300e-6
    """A decode step with either is launched kernel by kernel. This much of that is not hidden."""
    step_s: float = 60e-6
    """Python, the launch and sampling or the hand-off, per step and stage."""
    ramp_rows: float = 128
    """Small chunks fill a GPU's tiles badly: each costs as if it had this many more tokens."""
    cpu_at_bandwidth: bool = False
    dot_flops: float = 21e12
    """The most that a GPU does in decode's dense products. Measured on a card that it limits."""
    dot_rows: int = 5
    """More sequences go to tensor cores, which take as long as for this many. Measured."""
    cpu_read: float = 0.70
    """Of the CPU's rate on weights, in layers that it runs whole. Measured, as are the next two."""
    cpu_matmul: float = 0.75
    cpu_expert_matmul: float = 0.60
    late_launch_s: float = 1.1e-6
    """What a launch adds on a card that cannot start it before the last one ends. Measured."""
    cpu_extra_row: float = 0.2
    """What each token after the first adds to the CPU's time for an expert."""
    cpu_extra_row_matmul: float = 1.3
    """The most that those tokens reach, over the CPU's rate on dense products. Measured."""
    drive: float = 0.90
    """Of the drive's rate with many reads in flight."""
    drive_latency_s: float = 150e-6
    """Before the first bytes come, per layer that waits for the drive."""
    read_ahead: float = 0.50
    """Of the drive's time in decode, the most that reading predicted experts early hides."""


EXPECTED = Efficiency()
IDEAL = Efficiency(
    vram=1,
    matmul=1,
    expert_matmul=1,
    attention=1,
    geforce=(4, 4, 2),
    turing=(4, 4, 2),
    geforce_state_flops=0,
    link=1,
    fetch=1,
    whole_experts=False,
    stream_split=1,
    cpu_attention=1,
    decode_overlap=1,
    prefill_overlap=1,
    pipeline=1,
    launch_s=0,
    cpu_launch_s=0,
    exchange_s=0,
    wake_s=0,
    admit_s=0,
    missplit_s=0,
    host_kv_layer_s=0,
    host_layer_s=0,
    unrecorded_s=0,
    step_s=0,
    ramp_rows=0,
    cpu_at_bandwidth=True,
    dot_flops=math.inf,
    cpu_read=1,
    cpu_matmul=1,
    cpu_expert_matmul=1,
    late_launch_s=0,
    drive=1,
    drive_latency_s=0,
    read_ahead=1,
)
"""The hardware's limit."""
