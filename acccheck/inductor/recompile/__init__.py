"""Compiling a graph or a slice again, without the user's program noticing."""
