"""Compares a compiled call with eager piece by piece, going on from the call's own values."""
