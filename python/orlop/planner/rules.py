"""What the user's constraints mean for each layer and card."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, zip_longest
from typing import NamedTuple

from ..errors import UsageError
from ..machine import Machine
from ..models import Program
from ..options import Constraints
from ..runtime import LayerCost
from .memory import Figure

ALIKE = 1.15
"""Links within this factor count as equal, so that noise in the probe cannot move KV."""
GOLDEN = 0.618034

LayerRange = tuple[int | None, int, int]
"""A GPU, or None for the CPU, with its first layer and the one after its last."""


class Weights(NamedTuple):
    """The layers of a stage whose experts, and whose dense matrices, live on the host."""

    cached_layers: tuple[int, ...] = ()
    host_layers: tuple[int, ...] = ()


class Choice(NamedTuple):
    """The decisions for one stage."""

    span: LayerRange
    weights: Weights = Weights()
    banned: tuple[int, ...] = ()
    """Layers whose KV stays out of VRAM."""
    cards: tuple[int, ...] = ()
    """The GPUs that hold experts for it."""
    never_streams: bool = False
    """Whether even a full chunk asks for its experts, which saves the room for a ring."""


class Rules:
    """Layers are numbered so that the output layer is the last of them."""

    def __init__(
        self, program: Program, costs: Sequence[LayerCost], machine: Machine, limits: Constraints
    ) -> None:
        self.costs = costs
        self.machine = machine
        self.limits = limits
        self.notices: list[str] = []
        count = len(costs) - 1

        listed = list(range(len(machine.gpus)) if limits.gpus is None else limits.gpus)
        self._check(listed, range(len(machine.gpus)), "-dev")
        self.shares: dict[int, float] = {}
        self.homes: dict[int, int] = {}
        """The layers that have to be on a certain GPU."""
        self.gpus = [] if limits.gpu_layers == 0 else listed
        if self.gpus:
            self._choose_gpus(listed)
        self.ranked_gpus = sorted(
            self.gpus, key=lambda n: (-machine.gpus[n].bandwidth_gbs, repr(machine.gpus[n]))
        )
        """The fastest first, so that the order in the rig file decides nothing."""
        ceiling = count if limits.gpu_layers is None else limits.gpu_layers
        self.cpu_layers = max(count - ceiling, 0)

        self.host_experts = set(range(min(limits.host_expert_layers or 0, count)))
        self.host_dense = set(range(min(limits.host_dense_layers or 0, count)))
        self.kept_experts: set[int] = set()
        self.kept_dense = {count}
        self._override(program)
        self.host_experts = {n for n in self.host_experts - self.kept_experts if costs[n].experts}
        self.host_dense -= self.kept_dense
        self._check_main_gpu(listed)

        self.expert_gpus = limits.expert_gpus or ()
        """The cards that have to hold only experts."""
        self._check(self.expert_gpus, self.gpus, "expert_gpus")
        has_experts = any(cost.experts for cost in costs)
        if self.expert_gpus and (not has_experts or self.shares.keys() & set(self.expert_gpus)):
            raise UsageError("an expert card needs experts to hold, and no share in -ts")
        is_free = limits.expert_gpus is None and limits.expert_cache_mib is None
        self.may_pick_roles = has_experts and is_free

    @cached_property
    def moves(self) -> list[tuple[list[int], int]]:
        """For experts and for dense weights: the layers that may leave VRAM, and how many must.

        They are in the order in which they leave. For dense weights it is a scattered one, so that
        the link has resident layers to work behind.
        """
        layers = range(len(self.costs))
        routed = [n for n in layers if self.costs[n].experts and n not in self.kept_experts]
        dense = sorted(set(layers) - self.kept_dense, key=lambda n: n * GOLDEN % 1)
        kinds = ((self.host_experts, routed), (self.host_dense, dense))
        return [([*must, *(n for n in may if n not in must)], len(must)) for must, may in kinds]

    def choice(
        self,
        span: LayerRange,
        level: int,
        banned: set[int],
        cards: tuple[int, ...] = (),
        never_streams: bool = False,
    ) -> Choice:
        """At each offload `level`, one more layer's weights have left: experts, then dense."""
        if span[0] is None:
            return Choice(span)
        layers, out = range(*span[1:]), []
        for order, forced in self.moves:
            out.append(tuple(sorted(n for n in order[: forced + level] if n in layers)))
            level = max(level - len(order) + forced, 0)
        own_banned = tuple(sorted(banned.intersection(layers)))
        return Choice(span, Weights(*out), own_banned, cards, never_streams)

    def alternation(self) -> str | None:
        """Why no split can obey -ot, if it returns to a card after another card's layers."""
        runs = [(gpu, next(run)) for gpu, run in groupby(sorted(self.homes), self.homes.get)]
        for index, (gpu, layer) in enumerate(runs):
            if gpu in dict(runs[:index]):
                what = "the output layer" if layer == len(self.costs) - 1 else f"layer {layer}"
                return (
                    f"-ot returns to CUDA{gpu} for {what}, after layers on CUDA{runs[index - 1][0]}"
                    ", but a card runs one stretch of layers; give each one range, or leave -ot out"
                )
        return None

    def first_home(self, gpu: int) -> int:
        """The first layer that has to be on this GPU, or else zero."""
        return min((layer for layer, home in self.homes.items() if home == gpu), default=0)

    def _check(self, wanted: Sequence[int], present: Sequence[int], flag: str) -> None:
        for gpu in wanted:
            if gpu not in present:
                names = [f"CUDA{n}" for n in present] or ["none"]
                is_left_out = flag != "-mg" and gpu in range(len(self.machine.gpus))
                cause = "other options leave out" if is_left_out else "there is no"
                raise UsageError(f"{cause} GPU {gpu} ({flag}); use {' or '.join(names)}")

    def _choose_gpus(self, listed: list[int]) -> None:
        limits = self.limits
        if limits.main_gpu is not None:
            self._check([limits.main_gpu], range(len(listed)), "-mg")
        main = listed[limits.main_gpu or 0]
        if limits.one_gpu:
            self.gpus = [main]
        elif limits.shares is not None:
            if any(limits.shares[len(listed) :]):
                raise UsageError(
                    f"-ts has {len(limits.shares)} shares for {len(listed)} GPUs; give one each"
                )
            self.shares = {
                n: share for n, share in zip(listed, limits.shares, strict=False) if share
            }
            self.gpus = list(self.shares)

    def _check_main_gpu(self, listed: list[int]) -> None:
        """llama.cpp reads -mg only with -sm none, so it gives way where -ot needs another order."""
        limits, last = self.limits, len(self.costs) - 1
        if limits.main_gpu is None or limits.one_gpu or not self.gpus:
            return
        main = listed[limits.main_gpu]
        homes = [self.homes[layer] for layer in sorted(self.homes)]
        may_end = self.homes.get(last, main) == main and (main not in homes or homes[-1] == main)
        if main in list(self.shares)[:-1] and len(set(homes)) == 1:
            # One card's layers set no order by themselves, but they do beside the shares of -ts.
            share = self.shares[main] / sum(self.shares.values())
            start = last - round((last - self.cpu_layers) * share)
            may_end &= all((n >= start) == (gpu == main) for n, gpu in self.homes.items())
        if may_end:
            if main in self.shares:
                self.shares[main] = self.shares.pop(main)
            elif not self.shares:
                self.homes[last] = main
        else:
            self.notices.append(
                f"-mg {limits.main_gpu} is ignored, because -ot leaves the last layers to another "
                "GPU, and the output layer has to follow them."
            )

    def _override(self, program: Program) -> None:
        """A layer's experts move together, and so do its dense matrices."""
        names = {weight.name for weight in program.weights if not weight.as_floats}
        others = {weight.name for weight in program.weights} - names | {"token_embd.weight"}
        taken: set[str] = set()
        for pattern, gpu in self.limits.overrides or ():
            matched = set(filter(re.compile(pattern).search, names | others))
            if not matched:
                self.notices.append(f"-ot {pattern} matches no tensor of this model.")
            if gpu is not None:
                self._check([gpu], self.gpus, "-ot")
            for name in (matched & names) - taken:
                if found := re.match(r"blk\.(\d+)\.", name):
                    layer, routed = int(found[1]), "_exps" in name
                    if gpu is None:
                        (self.host_experts if routed else self.host_dense).add(layer)
                    else:
                        (self.kept_experts if routed else self.kept_dense).add(layer)
                        self.homes[layer] = gpu
                elif name.startswith("output") and gpu is not None:
                    self.homes[len(self.costs) - 1] = gpu
                elif name.startswith("output"):
                    self.notices.append(f"-ot {pattern} cannot move {name} off the last device.")
            taken |= matched

    def allows(self, gpu: int | None, start: Figure, end: Figure) -> Figure:
        allowed = (gpu is None) | (start >= self.cpu_layers)
        for layer, home in self.homes.items():
            allowed = allowed & ((home == gpu) | (layer < start) | (layer >= end))
        return allowed

    def banned_kv(self, spans: Sequence[LayerRange]) -> set[int]:
        """The layers whose KV --kv-gpu-layers keeps out of VRAM.

        The allowance goes to the card behind the slowest link first, and alike cards take turns.
        On each card the largest caches come first.
        """
        allowed = self.limits.kv_gpu_layers
        if allowed is None:
            return set()
        queues = []
        for gpu, start, end in spans:
            if gpu is not None:
                owners = [n for n in range(start, end) if self.costs[n].kv_bytes]
                owners.sort(key=lambda n: -self.costs[n].kv_bytes)
                queues.append((self.machine.host_flow_gbs(gpu), start, owners))
        order: list[int] = []
        while queues:
            slowest_gbs = min(queues)[0]
            alike = [q for q in queues if q[0] <= ALIKE * slowest_gbs]
            queues = [queue for queue in queues if queue not in alike]
            for turn in zip_longest(*(owners for _, _, owners in alike)):
                order += [layer for layer in turn if layer is not None]
        return set(order[allowed:])
