"""Whole models against llama.cpp. Each file of recorded/ is a case; record.py writes them."""

import hashlib

import numpy as np
import pytest

from harness import feed
from models.record import RECORDED, expand
from orlop import models
from orlop.files import open_model
from orlop.runtime import Settings, Stage
from synth_gguf.write import write_tiny

# In deviations of a position's logits. Leaving a block out costs 0.11 or more. Single positions
# may be far off, where rounding flips the choice of an expert.
QUANTISED_TOLERANCE = 0.06
# With weights expanded to floats, as llama.cpp had them, only the KV cache is rounded.
FLOAT_TOLERANCE = 0.005
# The simulator takes seconds to build each model's kernels, so it runs the others only under -k.
SIMULATED = ("deepseek2-v3", "gemma4-e", "qwen3-30b-a3b", "qwen3.5-27b")


class Case:
    def __init__(self, preset, folder):
        self.preset = preset
        self.path = folder / "model.gguf"
        write_tiny(self.path, preset)
        self.program = models.build(open_model(self.path))
        with np.load(RECORDED / f"{preset}.npz") as recorded:
            self.recorded = dict(recorded)
        self.tokens = self.recorded["tokens"].tolist()

    def check(self, logits, tolerance=QUANTISED_TOLERANCE):
        """The last quarter is judged alone as well, since only it is sure to outrun windows."""
        assert np.isfinite(logits).all()
        expected = self.recorded["logits"][: len(logits)].astype(float)
        difference = logits[:, self.recorded["columns"]] - expected
        errors = np.sqrt(np.mean(difference**2, axis=1)) / expected.std(axis=1)
        medians = np.median(errors), np.median(errors[-len(errors) // 4 :])
        print(f"median {medians[0]:.4f}, at the end {medians[1]:.4f}, worst {errors.max():.4f}")
        assert max(medians) < tolerance, self.hint()

    def hint(self):
        same = hashlib.sha256(self.path.read_bytes()).hexdigest() == self.recorded["model_sha256"]
        return "the model is as recorded" if same else "the model has changed: run record.py"


@pytest.fixture(scope="module", params=sorted(path.stem for path in RECORDED.glob("*.npz")))
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def spare_the_simulator(case, backend, pytestconfig):
    if backend.simulated and case.preset not in SIMULATED and not pytestconfig.option.keyword:
        pytest.skip("too slow to build for the simulator")


def test_logits_match_llama_cpp(case, backend):
    tokens = case.tokens
    if backend.simulated:  # one pass, which has every kind of step
        tokens, chunkings = tokens[:48], [[37, 8]]
    else:
        chunkings = [[len(tokens)], [7, 1, 35, 2, 19, 16], []]
    for steps in chunkings:
        settings = Settings(context=len(tokens), chunk=max(steps, default=1), threads=2)
        with backend.start(case.program, settings) as runtime:
            case.check(feed(runtime, tokens, steps))


def test_float_weights_match_llama_cpp_closely(case, backend, tmp_path):
    if backend.simulated:
        pytest.skip("too slow to build for the simulator")
    expand(case.path, tmp_path / "floats.gguf")
    program = models.build(open_model(tmp_path / "floats.gguf"))
    count = len(case.tokens)
    with backend.start(program, Settings(context=count, chunk=count, exact=True)) as runtime:
        case.check(feed(runtime, case.tokens, [count]), FLOAT_TOLERANCE)


def test_exact_logits_do_not_depend_on_steps_neighbours_or_placement(case, backend):
    if backend.simulated:
        tokens, steps, shared = case.tokens[:6], [], [(3, 2), (1, 1), (2, 1)]
    else:
        tokens, steps = case.tokens, [7, 1, 35, 2, 19]
        shared = [(5, 21), (1, 1), (40, 3), (1, 17), (1, 1), (32, 1)]
    settings = Settings(context=1024, chunk=len(tokens), sequences=2, exact=True, threads=2)
    layers = case.program.layers
    with backend.start(case.program, settings) as runtime:
        expected = feed(runtime, tokens, [len(tokens)])
        case.check(expected)
        if not backend.simulated:
            np.testing.assert_array_equal(feed(runtime, tokens, steps, sequence=1), expected)

    routed = tuple(i for i, ops in enumerate(layers) if any(op["op"] == "experts" for op in ops))
    stage = Stage(backend.card, (0, len(layers)), cached_layers=routed)
    with backend.start(case.program, settings, stage) as runtime:
        rows, mine, other = [], tokens, tokens[::-1]
        for count, other_count in shared:
            runtime.step([(0, other[:other_count], 0), (1, mine[:count], count)])
            rows.append(runtime.logits())
            mine, other = mine[count:], other[other_count:]
        np.testing.assert_array_equal(np.concatenate(rows), expected)
