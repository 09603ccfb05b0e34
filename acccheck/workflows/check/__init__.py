"""`acccheck.check` and `acccheck.explain`: one call of one model, against the user's own code."""

from .explaining import explain
from .run import check

__all__ = ["check", "explain"]
