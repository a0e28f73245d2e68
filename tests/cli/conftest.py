from engine.conftest import own_machine

__all__ = ["own_machine"]
