"""Opens a model, plans it for a machine, and starts its runtime."""

from ..options import Drafting
from .job import Job, make_job_plan
from .model import Model

__all__ = ["Drafting", "Job", "Model", "make_job_plan"]
