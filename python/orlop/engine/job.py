"""Gathers what the planner needs: the model's sizes, a machine and the user's wishes."""

import json
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from .. import models
from ..errors import PlanError, UsageError
from ..files import ModelFile, open_model, resolve
from ..files.remote import open_header
from ..machine import Machine, probe, read_rig
from ..paths import user_path
from ..planner import Constraints, Plan, Workload, make_plan, restore_plan
from ..planner.drafter import DrafterWish, plan_with_drafter
from ..progress import Progress, silent
from ..runtime import DryRun
from ..text_files import UnreadableError, read_text
from .speculation.options import NEXTN, Drafting, check_vocabularies

log = logging.getLogger("orlop")

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    file: ModelFile
    dry_run: DryRun
    drafter: DryRun | None = None
    nextn: models.Nextn | None = None
    """What `drafter` runs, if that is the model's own block."""

    @classmethod
    def open(
        cls,
        name: File,
        progress: Progress = silent,
        *,
        offline: bool = False,
        hf_file: str | None = None,
        hf_token: str | None = None,
        header_only: bool = False,
    ) -> Self:
        """With `header_only`, a GGUF file on Hugging Face stays there, and can only be planned."""
        file = None
        if header_only and not offline and isinstance(name, str):
            file = open_header(name, progress, hf_file, hf_token)
            if file is None:
                log.warning(f"{name} has no GGUF file, so its weights are fetched and converted.")
        if file is None:
            path = resolve(
                _checked(name),
                progress=progress,
                offline=offline,
                hf_file=hf_file,
                hf_token=hf_token,
            )
            file = open_model(path)
        return cls(file, DryRun(models.build(file)))

    def with_drafter(self, drafting: Drafting, progress: Progress = silent, **how: Any) -> Self:
        """`how` is for `open`."""
        if drafting.model is not None:
            other = self.open(drafting.model, progress, **how)
            check_vocabularies(self.file, other.file)
            return replace(self, drafter=other.dry_run)
        if drafting.nextn and (nextn := models.build_nextn(self.file)):
            return replace(self, drafter=DryRun(nextn.program), nextn=nextn)
        if drafting.nextn:
            log.warning(f"--spec-type {NEXTN} is skipped: {self.file.name} has no nextn block.")
        return self


@dataclass(frozen=True)
class Job:
    """Everything but the model. It is checked first, so that a slip costs no download."""

    workload: Workload
    constraints: Constraints
    rig: Machine | None = None
    emulated: bool = False
    saved_plan: object = None
    drafting: Drafting = field(default_factory=Drafting)

    @classmethod
    def from_files(
        cls,
        workload: Workload,
        constraints: Constraints,
        *,
        machine: File | None = None,
        emulate: File | None = None,
        plan: File | None = None,
        drafting: Drafting | None = None,
    ) -> Self:
        if machine is not None and emulate is not None:
            raise UsageError("--machine and --emulate both name a rig; give one of them")
        path = emulate if machine is None else machine
        rig = None if path is None else read_rig(_checked(path))
        saved = None if plan is None else _read_plan(user_path(_checked(plan)))
        return cls(workload, constraints, rig, emulate is not None, saved, drafting or Drafting())

    def machine(self) -> Machine:
        if self.rig is not None:
            return probe.emulate(self.rig) if self.emulated else self.rig
        return probe.probe(self.constraints.threads, gpus=self.constraints.allows_gpus)


def make_job_plan(model: Model, job: Job, machine: Machine | None = None) -> Plan:
    """Plan for `machine`, or else for the job's, and log the plan's notices."""

    def plan_on(machine: Machine) -> Plan:
        inputs = (model.dry_run, machine, job.workload, job.constraints, model.file.size_bytes)
        if job.saved_plan is None:
            return make_plan(*inputs)
        return restore_plan(job.saved_plan, *inputs)

    machine, drafting = machine or job.machine(), job.drafting
    if model.drafter is None:
        plan = plan_on(machine)
    else:
        hidden_width = model.nextn.hidden_width if model.nextn else 0
        wish = DrafterWish(model.drafter, hidden_width, drafting.context, drafting.on_cpu)
        plan = plan_with_drafter(plan_on, model.dry_run, machine, wish)
    if plan.layout.settings.k_type == "q4_0":
        log.warning("Keys in q4_0 can make answers much worse; -ctk q8_0 costs almost nothing.")
    for notice in plan.notices:
        log.warning(notice)
    return plan


def _checked(name: File) -> File:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a file is named by {type(name).__name__}; pass a string or a path")
    return name


def _read_plan(path: Path) -> object:
    advice = "`orlop plan MODEL --json` writes one"
    try:
        saved = json.loads(read_text(path))
    except UnreadableError as error:
        raise PlanError(f"cannot read the plan {path}: {error}; {advice}") from error
    except json.JSONDecodeError as error:
        raise PlanError(f"{path} is not a saved plan: {error}; {advice}") from None
    except (ValueError, RecursionError):
        saved = None
    if not isinstance(saved, dict):
        raise PlanError(f"{path} is not a saved plan; {advice}")
    return saved
