"""The `orlop` command. Each command imports its heavy parts only when it runs."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from .. import system
from ..errors import Error, printable
from ..interrupts import INTERRUPTED
from . import bench, cache, doctor, plan, probe, run, serve
from .options import with_groups
from .serve_line import ParseError
from .terminal import show_notices

PIPE_CLOSED = 141

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(with_groups(run.run))
app.command(cls=plan.PlanCommand)(with_groups(plan.plan))
for command in (probe.probe, bench.bench, doctor.doctor, cache.pull, cache.rm):
    app.command()(with_groups(command))
app.command("list")(cache.list_models)
app.command(cls=serve.ServeCommand)(with_groups(serve.serve))


@app.callback(invoke_without_command=True)
def top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run GGUF language models that do not fit in GPU memory, with no tuning flags."""
    if version:
        from .. import __version__

        print(f"orlop {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    system.prepare_output()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply may hold characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    with show_notices():
        sys.exit(_status(sys.argv[1:] if arguments is None else arguments))


def _status(arguments: Sequence[str]) -> int:
    group = typer.main.get_command(app)
    try:
        with group.make_context("orlop", list(arguments)) as context:
            group.invoke(context)
        sys.stdout.flush()
    except typer.Exit as end:
        return end.exit_code
    except typer.TyperException as error:
        name = getattr(getattr(error, "ctx", None), "command_path", "orlop")
        _complain(f"{error.format_message().rstrip('.')}; see `{name} --help`")
        return error.exit_code
    except Error as error:
        _complain(str(error))
        return 2 if isinstance(error, ParseError) else 1
    except MemoryError:
        _complain("the host ran out of memory; free some, or lower -c")
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except OSError as error:
        if system.is_closed_pipe(error):
            _discard_output()
            return PIPE_CLOSED
        _complain(f"{error.strerror or error}; check {error.filename or 'where the output goes'}")
        _discard_output()
        return 1
    return 0


def _complain(message: str) -> None:
    print(f"orlop: {printable(message)}", file=sys.stderr)


def _discard_output() -> None:
    """Python flushes once more as it exits, and would report the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
