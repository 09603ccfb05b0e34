"""Checks each launch of a wrapper against an eager replay of its slice of the graph.

No tensor outlives a call, since the warm-up of a CUDA graph would raise for it.
"""
