"""The state of a run: which settings are in force, what was found, and how the job ends."""
