"""`orlop doctor`: what this machine has, and what costs speed."""

import json
from dataclasses import asdict
from pathlib import Path

from ..errors import printable
from .options import Json
from .probe import DRIVE_FILE


def doctor(model: Path | None = DRIVE_FILE, as_json: Json = False) -> None:
    """Show the driver, cards, links, CPU and drive, and what about them costs speed."""
    from .. import __version__
    from ..files.cache import cache_dir
    from ..machine.checkup import check

    found = check(model=model)
    found.facts = {"orlop": __version__, **found.facts, "Cache": str(cache_dir())}
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    width = max(map(len, found.facts))
    for name, fact in found.facts.items():
        print(f"{name:{width}}  {printable(fact)}")
    print("\nWhat costs speed:" if found.problems else "\nFound nothing that costs speed.")
    for problem in found.problems:
        print(f"  - {printable(problem)}")
