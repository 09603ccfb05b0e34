"""Cutting a recorded reference into pieces of bounded size."""
