"""How hard a model may be asked to think."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
