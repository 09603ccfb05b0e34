"""Checks the user's own kernels, Functions and custom ops as the job calls them, on its inputs.

`intercepts` sees the calls that have a registered reference, and `comparison` judges one.
"""
