"""`orlop probe`: measure this machine."""

from dataclasses import replace
from pathlib import Path

import typer

from ..errors import RigError
from ..options.declare import option
from .outputs import output_path
from .terminal import notice

DRIVE_FILE = option(
    None,
    "-m --model",
    "Measure this file's drive, and not that of the largest cached model.",
    metavar="FILE",
)


def probe(
    invocation: typer.Context,
    out: Path | None = option(None, "--out -o", "Also write the rig file here.", metavar="RIG"),
    threads: int | None = option(None, "-t --threads", "CPU threads.", min=1),
    model: Path | None = DRIVE_FILE,
) -> None:
    """Measure this machine and print its rig file."""
    from ..files.atomic import write_text
    from ..machine import drive, probe, rig_text

    out = output_path(invocation, "out")
    read = drive.measure_anew(model)
    machine = probe.probe(threads, fresh=True)
    text = rig_text(
        replace(machine, host=replace(machine.host, disk_gbs=read[1] if read else None))
    )
    if out is not None:
        try:
            write_text(out, text)
        except OSError as error:
            raise RigError(f"cannot write {out}: {error.strerror}; name another file") from error
        notice(f"Wrote {out}.")
    print(text, end="")
