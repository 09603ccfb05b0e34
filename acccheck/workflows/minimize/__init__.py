"""Shrinks a failure to a few lines of plain PyTorch: ops first, then shapes, then values."""
