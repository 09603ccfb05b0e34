"""What the wrappers call. No tensor outlives a call: CUDA graphs would raise for it.

Saved wrappers import `attach` from here, so its name and signature are fixed.
"""

from .wrapper import attach

__all__ = ["attach"]
