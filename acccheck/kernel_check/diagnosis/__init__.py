"""Looks into a failed kernel: which op is wrong, and what the wrong elements have in common."""
