from orlop import _core
from orlop.options import Drafting, Workload
from orlop.options.declare import options_of


def test_the_options_know_the_runtimes_limits():
    """They cannot import them, since `orlop --help` must not load the extension."""
    assert options_of(Workload)["sequences"].high <= _core.MAX_SEQUENCES
    assert options_of(Workload)["context"].high <= _core.MAX_CONTEXT
    assert Drafting().max_tokens == _core.MAX_DECODE_ROWS - 1
