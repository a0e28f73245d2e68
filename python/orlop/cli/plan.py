"""`orlop plan`: what goes where, and why."""

import json
from typing import Annotated

from .options import Json, Planning, Source, option
from .terminal import Meter


def plan(
    source: Source,
    planning: Planning,
    machine: Annotated[
        str | None, option("--machine", metavar="RIG", help="Plan for a rig file, with no GPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what goes where, why, and the predicted speed, without loading the model."""
    from ..engine import make_job_plan

    job = planning.job(machine)
    with Meter() as meter:
        model = source.open(meter)
    result = make_job_plan(model, job)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        from .plan_view import show_plan

        show_plan(model.file.name, result)
