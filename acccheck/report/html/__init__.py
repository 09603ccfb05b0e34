"""`acccheck report --html`: one page that needs no other file and no network."""

from .page import render

__all__ = ["render"]
