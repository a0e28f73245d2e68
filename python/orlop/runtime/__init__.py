"""The typed face of the Rust runtime: what it is told, and what its dry run answers."""

from .dry_run import DryRun, LayerCost, Sizes
from .placement import Cpu, Cuda, Settings, Stage, Virtual
from .start import Compiler, Unit, start

__all__ = [
    "Compiler",
    "Cpu",
    "Cuda",
    "DryRun",
    "LayerCost",
    "Settings",
    "Sizes",
    "Stage",
    "Unit",
    "Virtual",
    "start",
]
