"""Adds the files of a new format version: `PYTHONPATH=tests:bench python -m formats.add`."""

import json

from engine.loading import Call
from formats.frozen import CHECKPOINT, MODELS, PROMPT, SAVED, engine, model
from orlop.engine import slot_file
from orlop.loading import Job, Model, make_job_plan
from orlop.planner import Constraints, Workload, plan

CONSTRAINTS = Constraints(
    chunk=32, gpu_layers=4, shares=(1, 1), kv_gpu_layers=1, host_expert_layers=2, expert_cache_mib=1
)


def main():
    for kind in MODELS:
        if not (path := SAVED / f"{kind}-{slot_file.VERSION}.slot").exists():
            with engine(kind) as llm:
                assert Call(llm, PROMPT, 1, checkpoints=[CHECKPOINT]).reply
                llm.save_slot(0, path).result()
    if not (path := SAVED / f"plan-{plan.FORMAT}.json").exists():
        job = Job.from_files(Workload(256, 2), CONSTRAINTS, machine=SAVED / "rig-1.toml")
        made = make_job_plan(Model.open(model("windowed")), job)
        path.write_text(json.dumps(made.to_dict(), indent=2) + "\n")


if __name__ == "__main__":
    main()
