"""Opens a model, plans it for a machine, and starts its runtime."""

from .job import Job, make_job_plan
from .model import Model

__all__ = ["Job", "Model", "make_job_plan"]
