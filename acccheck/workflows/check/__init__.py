"""`acccheck.check`: one call of one model, checked at every level, with a row for each node."""

from .run import check

__all__ = ["check"]
