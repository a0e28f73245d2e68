import pytest

from orlop import _core
from planner.samples import folder


@pytest.fixture(autouse=True, scope="module")
def own_machine():
    """No GPU, so that tests mean the same everywhere, and a probe cache of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORLOP_CACHE", str(folder()))
        patch.setattr(_core, "driver_version", lambda: None)
        yield
