"""`orlop plan`: what goes where, and why."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from ..errors import UsageError, joined
from ..options.declare import option
from .options import Json, ModelSource, Planning
from .outputs import output_path, write_output
from .serve_line import declared_flags, translate
from .speculation import Speculation
from .terminal import Meter

log = logging.getLogger("orlop")


class PlanCommand(TyperCommand):
    """Also reads a line that was written for `orlop serve` or llama-server."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        serving = declared_flags(ctx.parent.command.get_command(ctx, "serve"), ctx)
        known = [
            replace(it, declared=False, reason="only `orlop serve` reads it") for it in serving
        ]
        known += declared_flags(self, ctx)
        translation = translate(args, {}, known)
        if translation.refusals:
            raise UsageError(joined(translation.refusals))
        for notice in translation.notices:
            log.warning(notice)
        return super().parse_args(ctx, translation.arguments)


def plan(
    invocation: typer.Context,
    source: ModelSource,
    planning: Planning,
    speculation: Speculation,
    machine: str | None = option(
        None, "--machine", "Plan for a rig file, with no GPU.", metavar="RIG"
    ),
    html: Path | None = option(
        None, "--html", "Also write the plan as a web page.", metavar="FILE"
    ),
    cache_ram_mib: int = option(
        0,
        "-cram --cache-ram",
        "Count the host memory that `serve` keeps for idle sequences.",
        metavar="MIB",
        min=-1,
    ),
    as_json: Json = False,
) -> None:
    """Show what goes where, why, and the predicted speed, without loading the model."""
    from ..loading.host_budget import plan_around_cache, with_cache
    from ..loading.popularity import with_saved_skew
    from ..planner.advice import best_changes

    html = output_path(invocation, "html")
    job = planning.job(machine, speculation.drafting())
    with Meter() as meter:
        model = source.open(meter, header_only=True)
        model = source.add_drafter(model, job, meter, header_only=True)
        job = with_saved_skew(model, job)
        model, (result, charged_bytes) = model.fitting(
            lambda it: plan_around_cache(it, job, cache_ram_mib, meter)
        )
    result = with_cache(result, cache_ram_mib, charged_bytes)
    advised = html is not None or not as_json
    changes = best_changes(model.dry_run, result, job.constraints) if advised else []
    if html is not None:
        from .plan_page import plan_page

        write_output(html, plan_page(model.file.name, result, changes))
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        from .plan_view import show_plan

        show_plan(model.file.name, result, changes)
