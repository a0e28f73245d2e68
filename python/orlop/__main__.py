"""The `orlop` process, and `python -m orlop`."""

from .interrupts import run_interruptibly


def main() -> None:
    run_interruptibly(_command)


def _command() -> None:
    from . import cli

    cli.main()


if __name__ == "__main__":
    main()
