"""Plans and loads an engine, with its host cache counted in the plan."""

import logging
from concurrent.futures import ThreadPoolExecutor

from .. import _core
from ..files import ModelFile
from ..loading import Drafting, Job, Model
from ..loading.host_budget import UNCAPPED_BYTES, plan_around_cache, with_cache
from ..loading.start import start
from ..options import Serving
from ..planner import Plan
from ..progress import Progress, silent
from ..runtime import Settings
from ..text import ChatTemplate, Tokenizer
from .engine import Engine
from .speculation import BlockDrafter, Drafter, Speculator

log = logging.getLogger("orlop")


def load_engine(
    model: Model,
    job: Job,
    progress: Progress = silent,
    chat: bool = False,
    serving: Serving | None = None,
) -> Engine:
    """Plan and load. With `chat`, a missing or broken template fails before the weights load.

    The number of slots is the workload's `sequences`.
    """
    serving = serving or Serving()
    # This finds shapes that disagree, before any time or memory goes into the vocabulary.
    model.dry_run.layer_costs(Settings(context=1, chunk=1))
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(_tokenizer, model.file, chat)
        plan, charged_bytes = plan_around_cache(model, job, serving.cache_ram_mib)

        def report(activity: str, done: int, total: int) -> None:
            if tokenizer.done():
                tokenizer.result()
            progress(activity, done, total)

        if tokenizer.done():
            tokenizer.result()
        runtime, plan = start(model, job, plan, report)
        try:
            plan = with_cache(plan, serving.cache_ram_mib, charged_bytes)
            cache_bytes = UNCAPPED_BYTES if serving.cache_ram_mib == -1 else plan.layout.cache_bytes
            speculator = _speculator(model, job.drafting, plan, runtime)
            return Engine(
                model, plan, runtime, tokenizer.result(), progress, serving, cache_bytes, speculator
            )
        except BaseException:
            runtime.close()
            raise


def _speculator(
    model: Model, drafting: Drafting, plan: Plan, runtime: _core.Runtime
) -> Speculator | None:
    drafter: Drafter | None = None
    placed, least = plan.layout.drafter, drafting.min_probability
    if placed is not None and model.nextn is not None:
        drafter = BlockDrafter(runtime.drafter(), placed.settings, least, model.nextn, runtime)
    elif placed is not None and model.drafter is not None:
        small = model.drafter.program
        known = min(model.dry_run.program.vocabulary, small.vocabulary)
        drafter = Drafter(runtime.drafter(), placed.settings, small.trained_context, known, least)
    rows = runtime.max_verify_rows()
    if drafter is not None and not rows:
        log.warning("The drafter is idle, because a step has no room for its tokens; raise -ub.")
    return Speculator(drafting, rows, drafter) if rows and (drafter or drafting.lookup) else None


def _tokenizer(file: ModelFile, chat: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_file(file)
    if chat:
        ChatTemplate.from_file(file, tokenizer)
    return tokenizer
