"""The settings in force, and the state of the run that they govern."""
