"""Engines in a placement of the test's choice."""

import os
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from engine.loading import Call, words
from orlop import runtime
from orlop.engine import load_engine
from orlop.engine.request import Failed
from orlop.errors import DeviceError
from orlop.loading import Job, Model
from orlop.machine import read_rig
from orlop.options import Serving
from orlop.planner import Constraints, Workload
from planner.samples import rig_file, tiny

EVERY = os.environ.get("ORLOP_FAULTS") == "all"
CACHED = {"cached_layers": (0, 1), "cache_limit_slabs": 6}
HOST_KV = {"host_kv_layers": (0, 1)}
LONG = words(0, 66)
SESSION = (LONG, words(1, 3), [*LONG[:65], 7], words(2, 2), words(3, 2), [*LONG, 9])
"""On two slots, it fills a page, shares it, parks it and brings it back."""


@dataclass
class Placement:
    preset: str
    stage: dict = field(default_factory=dict)
    """Replaces what the planner chose."""
    exact: bool = False
    cards: int = 1

    def load(self, card=None, path=None):
        rig, start = read_rig(rig_file(16 << 20)), runtime.start
        gpus = [replace(rig.gpus[0], device=card or runtime.Cuda(n)) for n in range(self.cards)]
        shares = (1, 1) if self.cards > 1 else None
        job = Job(
            Workload(192, 2, exact=self.exact),
            Constraints(threads=1, chunk=48, shares=shares),
            replace(rig, gpus=tuple(gpus)),
        )

        def start_as_told(model, settings, stages, *rest):
            if self.stage:
                stages = [replace(stage, slabs=None, **self.stage) for stage in stages]
            return start(model, settings, stages, *rest)

        with patch.object(runtime, "start", start_as_told):
            model = Model.open(path or tiny(self.preset))
            return load_engine(model, job, serving=Serving(cache_ram_mib=8))


def ask(engine, prompt):
    """Numbers that depend on the whole context, or else the error."""
    try:
        call = Call(engine, prompt, 2, logit_bias={5: 1e4}, logprobs=8)
    except DeviceError as error:
        return error
    if isinstance(call.end, Failed):
        return call.end.error
    return [[value for _, value in token.logprobs.top] for token in call.reply]
