"""The machine as the planner sees it: probed, or described by a rig file."""

from .graph import GIB, MIB, Gpu, Host, Machine, Switch
from .rig import read_rig, rig_tables, rig_text

__all__ = ["GIB", "MIB", "Gpu", "Host", "Machine", "Switch", "read_rig", "rig_tables", "rig_text"]
