"""Times a model's own kernels on each processor, by running samples of its layers there."""

import hashlib
import json
import logging
import random
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

from .. import __version__, _core, runtime
from ..errors import Error, OutOfMemoryError
from ..files.cache import cache_dir, keep_checked, read_checked
from ..models import Program
from ..progress import Progress, silent
from ..runtime import Cpu, Cuda, DryRun, Settings, Stage
from . import compile as compiler
from . import host, sample
from .graph import GIB, MIB, Curve, KernelTimes, Machine

log = logging.getLogger("orlop")

FORMAT = 3
MIN_MODEL_BYTES = 64 * MIB
"""A smaller model is all overhead, and is not timed."""
MAX_SAMPLE_BYTES = GIB
SHAPES = ((4096, 34816, 16), (2048, 34816, 16), (2048, 10240, 16), (512, 4608, 4), (128, 1024, 1))
"""The chunk, context and sequences of a sample. It gets the first that it has room for."""
ROWS = (1, 2, 4, 8, 16, 64, 256, 512, 2048, 4096)
DEPTH_CHUNK = 2048
MAX_CROWD = 64
EXPERT_TURNS = 12
"""Layers of experts in a card's sample, so that they outweigh the rest of a step."""
PASSES = 3
"""Over each curve, so that one busy moment does not set any point."""
CPU_LOADS = 3
"""Of the CPU's sample of experts. The best counts, since one load can be a third too slow."""
POINT_S, DEPTH_S = 0.008, 0.5
"""The time for a point in each pass, and the time for going deeper."""
MAX_CPU_STEP_S, MAX_GPU_STEP_S = 0.03, 0.15
"""No step is tried that is larger than one that took so long."""
EXPERTS_PATIENCE = 3
"""A card's experts get so many times longer, since small steps of theirs mostly read weights."""


def with_kernel_times(
    machine: Machine, model: DryRun, settings: Settings, progress: Progress = silent
) -> Machine:
    """Each real card is timed, and the CPU if the cards cannot hold the model.

    `settings` gives the threads, the types of KV and the mode. A processor that cannot be timed
    keeps its general rates.
    """
    costs = model.layer_costs(settings)
    weights_bytes = sum(cost.dense_bytes + cost.experts * cost.expert_bytes for cost in costs)
    is_local = all(Path(path).is_file() for path in model.program.files)
    is_played = machine.emulated and not any(type(gpu.device) is Cuda for gpu in machine.gpus)
    if weights_bytes < MIN_MODEL_BYTES or is_played or not is_local:
        return machine
    room_bytes = sum(gpu.free_bytes - gpu.overhead_bytes for gpu in machine.gpus)
    if weights_bytes + sum(cost.kv_bytes for cost in costs) > room_bytes:
        threads = min(settings.threads, host.cores())
        identity = (host.cpu_name(), host.total_bytes(), _core.instruction_set(), threads)
        # The load will take at least as much host memory as the cards lack for the weights.
        room_bytes = max(host.probe_bytes(threads), weights_bytes - room_bytes)
        room_bytes = min(room_bytes, machine.host.free_bytes // 4)
        timer = Timer(model, replace(settings, threads=threads), Cpu(), room_bytes, progress)
        machine = machine.with_host(kernels=timer.remembered(identity))
    gpus = []
    for gpu in machine.gpus:
        if isinstance(gpu.device, Cuda):
            device, facts = replace(gpu.device, paced_gbs=None), _core.gpu(gpu.device.ordinal)
            timer = Timer(model, settings, device, facts["free_bytes"] * 3 // 4, progress)
            kernels = timer.remembered((facts["uuid"], _core.driver_version(), device))
            gpu = replace(gpu, kernels=kernels)
        gpus.append(gpu)
    return replace(machine, gpus=tuple(gpus))


def forget() -> None:
    """Every model is timed again when it is next planned."""
    shutil.rmtree(_folder(), ignore_errors=True)


def _folder() -> Path:
    return cache_dir() / "probe" / "kernels"


def time_tables(machine: Machine) -> list[dict[str, Any] | None]:
    """As JSON values, for the CPU and then for each card."""
    owners = (machine.host.kernels, *(gpu.kernels for gpu in machine.gpus))
    return [asdict(kernels) if kernels else None for kernels in owners]


def with_time_tables(machine: Machine, tables: Sequence[dict[str, Any] | None]) -> Machine:
    on_cpu, *on_gpus = (_from_table(table) if table else None for table in tables)
    gpus = (replace(gpu, kernels=own) for gpu, own in zip(machine.gpus, on_gpus, strict=True))
    return replace(machine.with_host(kernels=on_cpu), gpus=tuple(gpus))


def _from_table(table: dict[str, Any]) -> KernelTimes:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    return KernelTimes(**{name: frozen(value) for name, value in table.items()})


class Timer:
    """For one model on one processor, whose samples may take `room_bytes` of its memory."""

    def __init__(
        self,
        model: DryRun,
        settings: Settings,
        device: Cpu | Cuda,
        room_bytes: int,
        progress: Progress = silent,
    ) -> None:
        self.model = model
        self.settings = settings
        self.device = device
        self.room_bytes = room_bytes
        self.progress = progress
        self._random = random.Random(0)

    def remembered(self, identity: object) -> KernelTimes | None:
        """Models of the same shapes and types share a record."""
        program, settings = self.model.program, self.settings
        shapes = [(w.type, w.experts, w.rows, w.columns) for w in program.weights]
        mode = (settings.k_type, settings.v_type, settings.exact)
        code = (FORMAT, __version__, sorted(_core.kernel_sources().items()))
        key = ascii((code, identity, shapes, program.caches, mode))
        path = _folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
        with suppress(ValueError, TypeError):
            return _from_table(json.loads(read_checked(path)))
        try:
            times = self.measure()
        except Error as error:
            log.debug(f"The model's kernels were not timed on {self.device}: {error}")
            return None
        keep_checked(path, json.dumps(asdict(times)).encode())
        return times

    def measure(self) -> KernelTimes:
        program, costs = self.model.program, self.model.layer_costs(self.settings)
        on_gpu = isinstance(self.device, Cuda)
        max_bytes = min(self.room_bytes * (2 if on_gpu else 4) // 5, MAX_SAMPLE_BYTES)
        layers = sample.dense_layers(program, costs, max_bytes)
        routed, experts = sample.expert_layers(program, costs, max_bytes)
        turns = routed * (EXPERT_TURNS // len(routed)) if on_gpu and routed else routed
        dense_s = head_s = experts_s = crowded_s = decode_kv_s = prompt_kv_s = Curve()
        if layers:
            with self._loaded(sample.with_dense(program, layers)) as loaded:
                if on_gpu:
                    decode_kv_s, prompt_kv_s = self._by_depth(*loaded)
                dense_s = self._by_rows(*loaded)
        if routed:
            experts_s, crowded_s = self._experts(
                sample.with_experts(program, layers, turns, experts)
            )
        if on_gpu:
            with self._loaded(sample.with_head(program, layers)) as loaded:
                head_s = self._by_rows(*loaded, max_rows=loaded[1].sequences)
        step_s, base = self._empty_steps(sample.empty(program, layers))

        def own(curve: Curve, count: int = 1) -> Curve:
            pairs = zip(curve, base, strict=False)
            return tuple(
                (rows, max(s - base_s, s / 10) / count) for (rows, s), (_, base_s) in pairs
            )

        return KernelTimes(
            layers=layers,
            expert_layers=routed,
            experts=experts,
            step_s=step_s,
            head_s=own(head_s),
            dense_s=own(dense_s),
            experts_s=own(experts_s, len(turns)),
            decode_kv_s=decode_kv_s,
            prompt_kv_s=prompt_kv_s,
            crowded_s=own(crowded_s, len(turns)),
        )

    def _experts(self, program: Program) -> tuple[Curve, Curve]:
        """For random tokens, and on the CPU also for tokens that all pick the same experts."""
        if isinstance(self.device, Cuda):
            with self._loaded(program) as loaded:
                return self._by_rows(*loaded, patience=EXPERTS_PATIENCE), Curve()
        spread, crowded = [], []
        for _ in range(CPU_LOADS):
            with self._loaded(program) as loaded:
                spread.append(self._by_rows(*loaded))
                crowded.append(self._by_rows(*loaded, max_rows=MAX_CROWD, alike=True))
        return tuple(map(min, *spread)), tuple(map(min, *crowded))

    def _empty_steps(self, program: Program) -> tuple[Curve, Curve]:
        """With their inputs, and without.

        So small a model has thousands of slabs for a large chunk, and a step visits them all for
        each sequence. Decode therefore gets a load of its own.
        """
        whole: dict[int, float] = {}
        own: dict[int, float] = {}
        for max_chunk in (ROWS[-1], _core.MAX_DECODE_ROWS):
            with self._loaded(program, max_chunk) as loaded:
                whole.update(self._by_rows(*loaded, with_inputs=True))
                own.update(self._by_rows(*loaded))
        return tuple(whole.items()), tuple(own.items())

    @contextmanager
    def _loaded(
        self, program: Program, max_chunk: int = ROWS[-1]
    ) -> Iterator[tuple[_core.Runtime, Settings]]:
        model, stage = DryRun(program), Stage(self.device, (0, len(program.layers)))
        for chunk, context, sequences in SHAPES:
            chunk = min(chunk, max_chunk)
            settings = replace(self.settings, chunk=chunk, context=context, sequences=sequences)
            sizes = model.sizes(settings, stage)
            pool_bytes = sizes.fixed_bytes + sizes.min_slabs * sizes.slab_bytes
            if pool_bytes + sizes.staging_bytes <= self.room_bytes:
                break
        else:
            raise OutOfMemoryError("a sample of its layers does not fit")

        def compile_units(units: Sequence[runtime.Unit], arch: int, _: Progress) -> list[bytes]:
            return compiler.compile_units(units, arch, self.progress)

        with closing(runtime.start(model, settings, [stage], compile_units)) as loaded:
            yield loaded, settings

    def _step_s(
        self,
        loaded: _core.Runtime,
        sequences: int,
        rows: int,
        alike: bool = False,
        with_inputs: bool = False,
    ) -> float:
        """One step in which each of so many sequences gets `rows` random tokens, or one token.

        The host's time for the embeddings varies between loads by more than a few layers take on a
        card, so it counts only `with_inputs`.
        """
        program = self.model.program
        known = range(program.weights[program.embedding["table"]].rows)
        drawn = [self._random.choice(known)] if alike else known
        entries = [(n, self._random.choices(drawn, k=rows), 1) for n in range(sequences)]
        loaded.reset_stats()
        began = time.perf_counter()
        loaded.submit(entries)
        return time.perf_counter() - began - (not with_inputs) * loaded.stats()["inputs_s"]

    def _by_rows(
        self,
        loaded: _core.Runtime,
        settings: Settings,
        max_rows: int = 0,
        patience: int = 1,
        **kind: bool,
    ) -> Curve:
        """Decode steps of ever more sequences, and then prompts, all with no history."""
        max_s = MAX_GPU_STEP_S if isinstance(self.device, Cuda) else MAX_CPU_STEP_S

        def samples(rows: int) -> list[float]:
            sequences, times = rows if rows <= settings.sequences else 1, list[float]()
            while not times or (sum(times) < POINT_S and len(times) < 20):
                for sequence in range(settings.sequences):
                    loaded.truncate(sequence, 0)
                times.append(self._step_s(loaded, sequences, rows // sequences, **kind))
            return times

        points: dict[int, list[float]] = {}
        for rows in (rows for rows in ROWS if rows <= min(max_rows or rows, settings.chunk)):
            # This pass only warms up, and finds where to stop.
            points[rows] = []
            if min(samples(rows)) > patience * max_s and rows > _core.MAX_DECODE_ROWS:
                break
        for _, (rows, times) in product(range(PASSES), points.items()):
            if sum(times) < 2 * max_s:
                times += samples(rows)
        return tuple((rows, statistics.median_low(times)) for rows, times in points.items())

    def _by_depth(self, loaded: _core.Runtime, settings: Settings) -> tuple[Curve, Curve]:
        """As one sequence grows: a decode step, and a token of a prompt, at each depth."""
        chunk, decode, prompt = min(settings.chunk, DEPTH_CHUNK), [], []

        def decode_s() -> float:
            return statistics.median(self._step_s(loaded, 1, 1) for _ in range(15))

        # The first chunk finds the card idle, and its memory untouched.
        self._step_s(loaded, 1, chunk)
        loaded.truncate(0, 0)
        decode.append((0, decode_s()))
        loaded.truncate(0, 0)
        began = time.perf_counter()
        while (depth := loaded.length(0)) + chunk + 16 <= settings.context:
            prompt.append((depth + chunk // 2, self._step_s(loaded, 1, chunk) / chunk))
            is_last = time.perf_counter() - began > DEPTH_S and len(prompt) > 2
            if is_last or len(prompt).bit_count() == 1:
                decode.append((depth + chunk, decode_s()))
            if is_last:
                break
        return tuple(decode), tuple(prompt)
