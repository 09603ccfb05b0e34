"""The jobs that a user starts by name: check, compare, minimize, stress and sweep.

No workflow imports another. Those that run kernels in a child process share `worker.py`.
"""
