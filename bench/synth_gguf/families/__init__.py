"""Tiny models that have no full-size preset. Each module here defines `TABLES`, by name."""

import importlib
import pkgutil

from ..tables import Table


def tables() -> dict[str, Table]:
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return {
        name: table
        for module in modules
        for name, table in importlib.import_module(module).TABLES.items()
    }
