"""What every other layer may use: errors, skips and the guard, the log, files, and tensors."""
