"""What a dump's `replay.py` runs. This layer and those below it are copied into each dump."""
