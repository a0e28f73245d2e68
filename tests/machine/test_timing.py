"""The probe of a model's own kernels."""

import json
from contextlib import closing, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness import feed
from orlop.errors import DeviceError
from orlop.loading import Job, Model, make_job_plan
from orlop.machine import GIB, sample, timing
from orlop.machine.compile import compile_units
from orlop.machine.graph import KernelTimes
from orlop.planner import Constraints, Workload, make_plan
from orlop.planner.cost import CostModel
from orlop.runtime import Cpu, Cuda, DryRun, Settings, Stage, Virtual, start
from planner.samples import DENSE, EXPERTS, HYBRID, card, desktop, hollow, program, tiny
from synth_gguf.families import tables
from synth_gguf.models import PRESETS

SETTINGS = Settings(context=64, chunk=8)


@pytest.mark.parametrize("preset", [*PRESETS, *tables()])
def test_the_samples_of_every_family_can_be_laid_out(preset):
    whole = program(preset)
    costs = DryRun(whole).layer_costs(SETTINGS)
    layers = sample.dense_layers(whole, costs, GIB)
    routed, experts = sample.expert_layers(whole, costs, GIB)
    assert layers and bool(routed) == any(cost.experts for cost in costs)

    def weights_bytes(cut):
        return DryRun(cut).sizes(SETTINGS, Stage(Cuda(), (0, len(cut.layers)))).weights_bytes

    start_bytes = weights_bytes(sample.empty(whole, layers))
    dense_bytes = sum(cost.dense_bytes for cost in costs[:layers])
    assert start_bytes > 0
    assert weights_bytes(sample.with_head(whole, layers)) >= start_bytes + costs[-1].dense_bytes
    assert weights_bytes(sample.with_dense(whole, layers)) <= start_bytes + 1.1 * dense_bytes
    cut = DryRun(sample.with_experts(whole, layers, routed, experts)).layer_costs(SETTINGS)
    assert [c.expert_bytes for c in cut[1:-1]] == [costs[n].expert_bytes for n in routed]


@pytest.mark.parametrize("preset", [*PRESETS, *tables()])
def test_a_sample_reads_only_what_it_wrote(preset, monkeypatch):
    """Leftovers could overflow, and a GeForce card's products would then be timed twice over."""
    whole = program(preset)
    # As in the published models, the product nearest in size is one that adds to the residual.
    monkeypatch.setattr(sample, "SMALL_WEIGHTS", whole.values[0] ** 2)
    dense = sample.with_dense(whole, len(whole.layers))
    model = DryRun(replace(dense, head=whole.head, logits=whole.logits))
    # With a seed, this device fills idle memory with NaN.
    stage = Stage(Virtual(delay_seed=1), (0, len(dense.layers)))
    with closing(start(model, SETTINGS, [stage], compile_units)) as runtime:
        assert np.isfinite(feed(runtime, range(17), [8, 8])).all()


def test_a_sample_has_the_models_mix_of_layers_and_fits_its_room():
    model = hollow(HYBRID, 64).dry_run
    assert sample.dense_layers(model.program, model.layer_costs(SETTINGS), GIB) == 4
    model = hollow(EXPERTS, 48).dry_run
    layers, experts = sample.expert_layers(model.program, model.layer_costs(SETTINGS), GIB // 8)
    assert (layers, experts) == ((24,), 43)


@pytest.fixture
def quick(monkeypatch, tmp_path):
    monkeypatch.setenv("ORLOP_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "SHAPES", ((32, 256, 2),))
    for name in ("POINT_S", "DEPTH_S", "MIN_MODEL_BYTES"):
        monkeypatch.setattr(timing, name, 0)


@pytest.mark.parametrize("preset", [EXPERTS, "qwen3.8-flash-next"])
def test_each_processor_gets_its_curves(backend, quick, preset):
    if backend.name not in ("cpu", "cuda"):
        pytest.skip("the probe is the same for every architecture, and slow to simulate")
    times = timing.Timer(Model.open(tiny(preset)).dry_run, SETTINGS, backend.device, GIB).measure()
    curves = [times.step_s, times.dense_s, times.experts_s]
    on_gpu = [times.head_s, times.decode_kv_s, times.prompt_kv_s]
    assert all(on_gpu) == (not times.crowded_s) == (backend.device != Cpu())
    assert all(len(curve) > 1 for curve in curves)
    assert all(seconds > 0 for curve in curves + on_gpu for _, seconds in curve)


def test_times_are_kept_until_forgotten_and_a_failure_only_costs_them(quick, monkeypatch):
    model, machine = Model.open(tiny(EXPERTS)).dry_run, desktop(host_gib=4)
    timed = timing.with_kernel_times(machine, model, SETTINGS)
    assert timed.host.kernels is not None
    as_json = json.loads(json.dumps(timing.time_tables(timed)))
    assert timing.with_time_tables(machine, as_json) == timed

    def fail(timer):
        raise DeviceError("no memory")

    monkeypatch.setattr(timing.Timer, "measure", fail)
    assert timing.with_kernel_times(machine, model, SETTINGS) == timed
    assert timing.with_kernel_times(machine, model, replace(SETTINGS, exact=True)) == machine
    timing.forget()
    assert timing.with_kernel_times(machine, model, SETTINGS) == machine


class Scripted(timing.Timer):
    """A step takes `seconds(rows)`, times the next of `slowdowns` for each load."""

    def __init__(self, device, seconds, slowdowns):
        super().__init__(DryRun(program(EXPERTS)), SETTINGS, device, GIB)
        self.seconds, self.slowdowns = seconds, iter(slowdowns)

    def _loaded(self, program):
        loaded = SimpleNamespace(truncate=lambda *_: None, slowdown=next(self.slowdowns))
        return nullcontext((loaded, Settings(context=4096, chunk=4096)))

    def _step_s(self, loaded, sequences, rows, alike=False):
        return loaded.slowdown * self.seconds(rows)


def test_a_slow_cards_experts_are_timed_beyond_the_steps_that_mostly_read():
    timer = Scripted(Cuda(), lambda rows: min(rows, 64) / 500 + rows / 16000, [1])
    experts_s, _ = timer._experts(None)
    assert experts_s[-1] == (4096, pytest.approx(0.384))


@pytest.mark.parametrize("slowdowns", [(1.5, 1.5, 1), (1, 1.5, 1.5)])
def test_slow_loads_do_not_set_the_cpus_rate(slowdowns):
    for curve in Scripted(Cpu(), lambda rows: rows / 1000, slowdowns)._experts(None):
        assert curve[:2] == ((1, 0.001), (2, 0.002))


def test_a_rig_that_is_only_described_is_not_timed(quick):
    job = Job(Workload(64), Constraints(), desktop(host_gib=4))
    assert make_job_plan(Model.open(tiny(EXPERTS)), job).layout.machine.host.kernels is None


def test_predictions_follow_the_times_and_not_the_data_sheet():
    times = KernelTimes(
        *(36, (), 0),
        step_s=((1, 1e-4), (2048, 2e-3)),
        head_s=((1, 1e-3), (16, 2e-3)),
        dense_s=((1, 0.02), (512, 0.3), (2048, 1.05)),
        experts_s=(),
        decode_kv_s=((0, 0.02), (2048, 0.021), (4096, 0.022)),
        prompt_kv_s=((1024, 5e-4), (3072, 6e-4)),
    )
    for gpu in (card(16), card(16, bandwidth_gbs=900, tflops=200)):
        machine = desktop(replace(gpu, kernels=times))
        plan = make_plan(hollow(DENSE, 36).dry_run, machine, Workload(16384), Constraints())
        costs = CostModel(plan.layout, None)
        assert sum(costs.decode(8192).values()) == pytest.approx(0.0251, rel=0.01)
        assert sum(costs.prefill(2048, 4096).values()) == pytest.approx(1.053 + 0.41, rel=0.01)
