"""Every constant of the cost model.

Those marked as measured come from kernel traces and from the rows of docs/performance.md. The rest
are estimates.

- The kernel that fetches experts gets 50 GB/s of a link's 55.
- In a trace of decode, the host's answer comes 10 us after the GPU's question. The CPU then takes
  9 us, and for each Q4_K expert 45 us from memory or 26 us if it was prefetched.
- Beside their launches, qwen3-8b's dense products take 2.1 ms for four sequences and 3.5 ms for
  sixteen, by the probe's times on an H200.
- The CPU's shares are from SmolLM2-1.7B and a few layers each of qwen3-8b, qwen3-30b-a3b and
  qwen3.5-35b-a3b, on two cores of an AMD EPYC.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Shares:
    """Of a processor's peak rate, in prompts."""

    dense: float
    experts: float
    attention: float
    state_flops: float
    """A byte of recurrent state costs each token as much as these in dense products."""


@dataclass(frozen=True)
class Efficiency:
    """How near the runtime comes to the hardware. Shares are of the machine's figures."""

    as_timed: bool = True
    """Whether the probe's times for the model's kernels count. They replace the next group."""

    vram: float = 0.80
    """Of VRAM's bandwidth, in decode."""
    data_centre: Shares = Shares(0.31, 0.24, 0.33, 36)
    """Measured."""
    geforce: Shares = Shares(1.92, 1.0, 1.1, 44)
    """Its peak is that of float sums. From bench/price.py."""
    turing: Shares = Shares(1.65, 0.9, 1.1, 44)
    """The same for an RTX 20 card, which multiplies no bytes."""
    gtx: Shares = Shares(1.2, 1.2, 0.3, 4)
    """A GTX 16 card has no tensor cores, so its peak is that of plain floats."""
    gtx_rows: float = 4
    """It reads the weights once for so many rows."""
    cpu: Shares = Shares(0.75, 0.60, 0.50, 0)
    """Measured."""
    cpu_decode_attention: float = 0.21
    """Its share in decode's attention. Measured with AVX2; AVX-512 reaches up to 0.30."""
    cpu_read: float = 0.70
    """Of the CPU's rate on weights, in layers that it runs whole. Measured."""
    cpu_further_row: float = 1.3
    """An expert's tokens after the first, over the CPU's rate on dense products. Measured."""
    launch_s: float = 2.5e-6
    """A GPU kernel's start, ramp and tail inside a graph."""
    late_launch_s: float = 1.1e-6
    """What a launch adds on a card that cannot start it before the last one ends. Measured."""
    cpu_launch_s: float = 3e-6
    step_s: float = 60e-6
    """Python, the launch and sampling or the hand-off, per step and stage."""
    ramp_rows: float = 128
    """Small chunks fill a GPU's tiles badly: each costs as if it had this many more tokens."""
    dot_flops: float = 21e12
    """The most that a GPU does in decode's dense products. Measured on a card that it limits."""
    dot_rows: tuple[tuple[int, float], ...] = ((0, 0), (2, 2), (4, 2.9), (16, 4.6))
    """Over two sequences go to tensor cores, and take as long as fewer would without.

    Fitted to the R1 rows.
    """

    sampling_s: float = 50e-6
    """What a step takes beyond the one that the probe times. Measured."""
    link: float = 0.98
    """Of the link's rate, for the copy engine."""
    fetch: float = 0.90
    """The same for the kernel that fetches missed experts. Measured."""
    fetch_start_s: float = 10e-6
    """What a layer that fetches any adds to that. Measured."""
    whole_experts: bool = True
    """Whether a miss takes one road whole. If not, misses divide as host KV does."""
    exchange_s: float = 14e-6
    """The GPU's question to the host and its answer, per layer with cached experts."""
    admit_s: float = 3.3e-6
    """Copying experts in the background, per layer that has misses. Measured."""
    cpu_start_s: float = 9e-6
    """Handing the CPU its misses and collecting their sum. Measured."""
    prefetched: float = 0.22
    """Of the CPU's time for a layer's first miss, what prefetching saves. Fitted to the rows."""
    prefetch_bytes: float = 1.5 * (1 << 20)
    """The most that each thread prefetches."""
    read_overlap: float = 0.9
    """Of the shorter of reading a missed expert and its further tokens, what the other hides.

    Fitted to the T rows.
    """
    cpu_chunk: float = 0.90
    """Of the CPU's best speed, which the probe finds, what it keeps up for a prompt's misses.

    Fitted to the T rows of four hosts.
    """
    expert_card_s: float = 20e-6
    """The two hand-offs, in a layer where an expert card has a pick."""
    refill: float = 1.0
    """Zero leaves out that a prompt's buffers push experts out of the cache."""
    stream_split: float = 0.82
    """Host KV and dense weights seldom divide so that the link and the CPU finish together.

    Fitted to the K and D rows of three hosts.
    """
    decode_overlap: float = 0.70
    """Of what the link could fetch ahead while the GPU computes. Zero turns overlap off."""
    host_kv_layer_s: float = 15e-6
    """Waits and merges in decode, per layer with KV on the host."""
    host_layer_s: float = 45e-6
    """The same per layer whose dense weights come from the host."""
    unrecorded_s: float = 300e-6
    """A decode step with either is launched kernel by kernel. This much of that is not hidden."""
    prefill_overlap: float = 0.95
    """Of the shorter of a chunk's copies and its arithmetic, the part that the other hides."""
    pipeline: float = 0.90
    """Of the time that stages could save by working on consecutive chunks at once."""
    drive: float = 0.97
    """Of the drive's rate with many reads in flight."""
    drive_latency_s: float = 150e-6
    """Before the first bytes come, per layer that waits for the drive."""
    tiered_layer_s: float = 48e-6
    """What every cached layer adds to a decode step once experts move to and from the drive.

    Fitted to N1 and N2 on two hosts.
    """
    drive_clash: float = 1.0
    """At one, a chunk's reads and its other work add up as the sides of a right angle. Measured."""
    read_ahead: float = 0.50
    """Of the drive's time in decode, the most that reading predicted experts early hides."""


EXPECTED = Efficiency()
IDEAL = Efficiency(
    **{name: 0.0 for name in vars(EXPECTED) if name.endswith("_s")},  # type: ignore[arg-type]
    as_timed=False,
    vram=1,
    data_centre=Shares(1, 1, 1, 0),
    geforce=Shares(4, 4, 2, 0),
    turing=Shares(4, 4, 2, 0),
    gtx=Shares(4, 4, 2, 0),
    gtx_rows=1e9,
    cpu=Shares(1, 1, 1, 0),
    cpu_decode_attention=1,
    cpu_read=1,
    ramp_rows=0,
    dot_flops=math.inf,
    link=1,
    fetch=1,
    whole_experts=False,
    cpu_chunk=1,
    refill=0,
    stream_split=1,
    decode_overlap=1,
    prefill_overlap=1,
    pipeline=1,
    drive=1,
    drive_clash=0,
    read_ahead=1,
)
"""The hardware's limit."""
