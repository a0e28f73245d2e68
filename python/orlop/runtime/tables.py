"""The lookup grids of the IQ types, which come from the gguf package."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from .. import _core

GRID_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def grid(type_name: str) -> NDArray[np.int8]:
    """The grid of one of GRID_TYPES, flattened."""
    from gguf import quants

    unit = getattr(quants, type_name)
    unit.init_grid()
    return np.ascontiguousarray(unit.grid, dtype=np.int8).ravel()


def share_tables(type_names: Iterable[str]) -> None:
    """Give the CPU kernels the grids that these types need."""
    for name in set(type_names).intersection(GRID_TYPES):
        _core.set_table(name, grid(name))
