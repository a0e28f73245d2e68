"""What one processor takes for each layer, with all of its weights and KV at hand.

A kernel takes the longer of its bytes over a bandwidth and its arithmetic over a peak rate. Where
the probe has timed a sample of the model, each kind of kernel is then scaled to meet the sample.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .._core import MAX_CHUNK, MAX_DECODE_ROWS
from ..machine.graph import Curve, KernelTimes
from .efficiency import Efficiency
from .layout import Layout
from .memory import Figure, ratio, running
from .routing import Routing

EARLY_LAUNCH_ARCH = 90
"""The first that starts a kernel while the one ahead is ending."""
TURING_ARCH = 75
LONG_CHUNK = 2048
LOOPED = ("passes", "launches", "state_bytes", "kv_read_bytes", "attention_flops")
"""The costs of a layer that count all its passes."""
DENSE, EXPERTS, KV = range(3)


class Shape(NamedTuple):
    """One step."""

    rows: float
    sequences: int
    """In decode, as many as `rows`. A chunk of a prompt has none."""
    depth: float
    head_share: float = 1.0
    """Only a prompt's last chunk runs the output layer."""


class Work(NamedTuple):
    read_s: Figure
    arithmetic_s: Figure
    launch_s: Figure
    kv_bytes: Figure
    kv_flops: Figure


def at(curve: Curve, size: float) -> float:
    """Beyond its ends a curve goes on straight, with the slope of its first or its upper part."""
    sizes, seconds = np.array(curve).T
    if len(curve) == 1:
        return float(seconds[0] * size / sizes[0])
    if sizes[0] <= size <= sizes[-1]:
        return float(np.interp(size, sizes, seconds))
    a, b = (0, 1) if size < sizes[0] else (-1, max(np.searchsorted(sizes, sizes[-1] / 2) - 1, 0))
    slope = max((seconds[b] - seconds[a]) / (sizes[b] - sizes[a]), 0)
    return float(seconds[a] + slope * (size - sizes[a]))


class Kernels:
    """`gpu` is None for the CPU."""

    def __init__(
        self, layout: Layout, gpu: int | None, routing: Routing, efficiency: Efficiency
    ) -> None:
        host, settings = layout.machine.host, layout.settings
        self.layout, self.routing, self.efficiency = layout, routing, efficiency
        self.card = card = None if gpu is None else layout.machine.gpus[gpu]
        self.times = (card or host).kernels if efficiency.as_timed else None
        self._sums = cache(self._layer_sums)
        if card is None:
            gbs = settings.cpu_gbs if efficiency.as_timed else host.bandwidth_gbs
            self.read_rate, self.launch_s = gbs * 1e9 * efficiency.cpu_read, efficiency.cpu_launch_s
            self.peak = host.matmul_gflops * 1e9 * min(settings.threads / host.cores, 1)
            self.shares = efficiency.cpu
            return
        is_late = card.arch is not None and card.arch < EARLY_LAUNCH_ARCH
        self.launch_s = efficiency.launch_s + is_late * efficiency.late_launch_s
        self.read_rate, self.peak = card.bandwidth_gbs * 1e9 * efficiency.vram, card.tflops * 1e12
        self.shares = efficiency.data_centre
        if not card.tensor_cores:
            self.shares = efficiency.gtx
        elif card.is_geforce:
            self.shares = efficiency.turing if card.arch == TURING_ARCH else efficiency.geforce

    def work(self, start: Figure, end: Figure, shape: Shape) -> Work:
        """For these layers, of which the output layer is the last. It counts the step itself."""
        sums = self._sums(shape)[0]
        work = Work(*(sums[:, end] - sums[:, start]))
        step_s = self.efficiency.step_s
        if self.times:
            step_s = at(self.times.step_s, shape.rows) + self.efficiency.sampling_s
        return work._replace(launch_s=work.launch_s + step_s)

    def experts_s(self, rows: float) -> float:
        """The mean for the experts of one layer."""
        return self._sums(Shape(rows, int(rows) * (rows <= MAX_DECODE_ROWS), 0))[1]

    def further_s(self) -> Curve:
        """On the CPU: what an expert's tokens after the first add, by the number of tokens."""
        if self.times and (crowded := self.times.crowded_s):
            more_s = np.maximum.accumulate([seconds - crowded[0][1] for _, seconds in crowded])
            curve = tuple(
                (n, s / self.routing.used) for (n, _), s in zip(crowded, more_s, strict=True)
            )
            return (*curve, (MAX_CHUNK, at(curve, MAX_CHUNK)))
        flops = 2 * self.layout.columns["expert_parameters"].max()
        return (1, 0.0), (
            MAX_CHUNK,
            MAX_CHUNK * flops / self.peak / self.efficiency.cpu_further_row,
        )

    def _layer_sums(self, shape: Shape) -> tuple[Figure, float]:
        cost = self.layout.columns
        seconds = self._modelled(cost, shape, self.routing.picked_share(shape.rows))
        if self.times:
            seconds = seconds * self._scales(self.times, shape)[:, None]
        experts_s = ratio(seconds[EXPERTS].sum(), self.layout.expert_visits)
        seconds[..., -1] *= shape.head_share
        seen = self._seen(shape)
        # Where an indexer picks what a token sees, a chunk as a whole still needs every page.
        pages = seen if shape.sequences else np.where(cost["scan_bytes"], shape.depth, seen)
        kv = pages * cost["kv_read_bytes"], seen * cost["attention_flops"]
        return running([*seconds.sum(0), *kv]), float(experts_s)

    def _seen(self, shape: Shape) -> Figure:
        window = self.layout.columns["window"]
        return max(shape.sequences, 1) * np.minimum(np.where(window, window, np.inf), shape.depth)

    def _modelled(self, cost: dict[str, Figure], shape: Shape, picked_share: float) -> Figure:
        """By kind of kernel, then by reading, arithmetic and launches, then by layer."""
        efficiency, card, sequences = self.efficiency, self.card, max(shape.sequences, 1)
        tokens = np.full(len(cost["experts"]), shape.rows + 0.0)
        tokens += efficiency.ramp_rows * (card is not None and not shape.sequences)
        tokens[-1] = sequences
        dense_bytes, used = (
            cost["passes"] * cost["dense_bytes"],
            cost["passes"] * cost["experts_used"],
        )
        dense_flops = 2 * cost["passes"] * cost["dense_parameters"]
        experts_read, dots_s = picked_share * cost["passes"] * cost["experts"], 0.0
        if card is not None:
            dot_rows = np.interp(shape.sequences, *np.transpose(efficiency.dot_rows))
            dots_s = dot_rows * dense_flops / efficiency.dot_flops
        if card is not None and not card.tensor_cores:
            # It takes every product as decode does, a few rows for each read of the weights.
            reads = math.ceil(shape.rows / efficiency.gtx_rows)
            dense_bytes = dense_bytes * np.append(np.full(len(tokens) - 1, reads), 1)
            experts_read = np.maximum(experts_read, reads * used)
        dense_flops = dense_flops + self.shares.state_flops * cost["state_bytes"]
        seen = self._seen(shape)
        kernels = (
            (dense_bytes + 2 * sequences * cost["state_bytes"], dense_flops, dots_s),
            (
                experts_read * cost["expert_bytes"],
                2 * used * cost["expert_parameters"],
                0.0,
            ),
            (
                seen * cost["kv_read_bytes"] + sequences * shape.depth * cost["scan_bytes"],
                seen / sequences * cost["attention_flops"] + shape.depth * cost["scan_flops"],
                0.0,
            ),
        )
        seconds = np.zeros((3, 3, len(tokens)))
        seconds[DENSE, 2] = cost["launches"] * self.launch_s
        cpu_decodes = card is None and shape.sequences
        attention = efficiency.cpu_decode_attention if cpu_decodes else self.shares.attention
        shares = (self.shares.dense, self.shares.experts, attention)
        for kind, (read_bytes, row_flops, least_s) in enumerate(kernels):
            read_s = read_bytes / self.read_rate
            work_s = np.maximum(tokens * row_flops / (self.peak * shares[kind]), least_s)
            seconds[kind, :2] = read_s * (read_s >= work_s), work_s * (read_s < work_s)
        return seconds

    def _scales(self, times: KernelTimes, shape: Shape) -> Figure:
        """By kind and by layer: what the probe measured, over what is modelled for its sample."""
        cost, rows, first = self.layout.columns, shape.rows, slice(times.layers)
        # A sample runs each layer once.
        cost, used = (
            cost | {name: cost[name] / cost["passes"] for name in LOOPED},
            self.routing.used,
        )
        even = 1 - (1 - ratio(used, max(times.experts, used))) ** rows
        cut = cost | {"experts": np.minimum(cost["experts"], times.experts)}
        sample = self._modelled(cut, shape._replace(depth=0), even).sum(1)
        scales = np.ones_like(sample)

        def history_s(curve: Curve, depth: float) -> float:
            return max(at(curve, depth) - at(curve, 0), 0.0) if len(curve) > 1 else 0.0

        if times.dense_s:
            # A prompt's attention to itself grows faster than the rest, and is priced with KV.
            own_s = (
                (n > MAX_DECODE_ROWS) * n * history_s(times.prompt_kv_s, n / 2)
                for n, _ in times.dense_s
            )
            pairs = zip(times.dense_s, own_s, strict=True)
            curve = tuple((n, max(all_s - kv_s, all_s / 4)) for (n, all_s), kv_s in pairs)
            scales[DENSE] = at(curve, rows) / sample[DENSE, first].sum()
        if times.head_s:
            scales[DENSE, -1] = at(times.head_s, max(shape.sequences, 1)) / sample[DENSE, -1]
        if times.experts_s:
            modelled_s = sample[EXPERTS, list(times.expert_layers)].mean()
            measured_s = at(times.experts_s, rows)
            if times.crowded_s and rows > times.experts_s[-1][0]:
                picked, first_s = even * times.experts, times.crowded_s[0][1] / used
                measured_s = picked * (first_s + at(self.further_s(), rows * used / picked))
            scales[EXPERTS] = measured_s / modelled_s
        if shape.sequences:
            like = Shape(1, 1, shape.sequences * shape.depth)
            measured_s = history_s(times.decode_kv_s, like.depth)
        else:
            like = Shape(LONG_CHUNK, 0, shape.depth)
            measured_s = LONG_CHUNK * history_s(times.prompt_kv_s, like.depth)
        if measured_s and (modelled_s := self._modelled(cost, like, 0)[KV, :, first].sum()):
            scales[KV] = measured_s / modelled_s
        return scales
