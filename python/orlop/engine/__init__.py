"""Takes a model from its file to its replies."""

from .engine import Engine, load_engine
from .job import Job, Model, make_job_plan
from .reply import Completion

__all__ = ["Completion", "Engine", "Job", "Model", "load_engine", "make_job_plan"]
