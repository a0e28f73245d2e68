"""Takes a model from its file to its replies."""

from .engine import Engine
from .job import Job, Model, make_job_plan
from .load import load_engine
from .reply import Completion
from .speculation import Drafting

__all__ = ["Completion", "Drafting", "Engine", "Job", "Model", "load_engine", "make_job_plan"]
