"""Decides what goes where. Pure: it takes sizes and a machine, and does no I/O."""

from ..options import Constraints, Workload
from .choose import make_plan
from .plan import Plan
from .saved import restore_plan

__all__ = ["Constraints", "Plan", "Workload", "make_plan", "restore_plan"]
