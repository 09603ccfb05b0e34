"""What every other layer may use: errors, skips and the guard, the log, files, and tensors."""

# Reports and dumps record it.
__version__ = "0.3.0"
