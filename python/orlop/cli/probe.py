"""`orlop probe`: measure this machine."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import RigError
from .options import option
from .outputs import output_path
from .terminal import notice


def probe(
    invocation: typer.Context,
    out: Annotated[
        Path | None, option("--out", "-o", metavar="RIG", help="Also write the rig file here.")
    ] = None,
    threads: Annotated[int | None, option("-t", "--threads", min=1, help="CPU threads.")] = None,
) -> None:
    """Measure this machine and print its rig file."""
    from ..files.atomic import write_text
    from ..machine import probe, rig_text

    out = output_path(invocation, "out")
    text = rig_text(probe.probe(threads, fresh=True))
    if out is not None:
        try:
            write_text(out, text)
        except OSError as error:
            raise RigError(f"cannot write {out}: {error.strerror}; name another file") from error
        notice(f"Wrote {out}.")
    print(text, end="")
