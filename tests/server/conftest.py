import pytest

from orlop.engine import load_engine
from orlop.loading import Job, Model
from orlop.planner import Constraints, Workload
from planner.samples import DENSE, rig_file, tiny
from server.scripted import CONTEXT, hosted


@pytest.fixture(scope="session")
def loaded():
    job = Job.from_files(Workload(CONTEXT), Constraints(threads=1), emulate=rig_file())
    with load_engine(Model.open(tiny(DENSE)), job) as engine:
        yield engine


@pytest.fixture(scope="module")
def shared_site(loaded):
    with hosted(loaded, keep_alive_s=0.02) as site:
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.engine.reset()
    return shared_site
