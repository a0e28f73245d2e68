"""The machine as the planner sees it: probed, or described by a rig file."""

from .graph import GIB, MIB, Gpu, Host, Machine
from .rig import read_rig, rig_tables, rig_text

__all__ = ["GIB", "MIB", "Gpu", "Host", "Machine", "read_rig", "rig_tables", "rig_text"]
