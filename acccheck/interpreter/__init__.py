"""Triton kernels on a CPU: Triton's own interpreter, corrected where it differs from a GPU.

This package is copied into dump folders under another name, so its imports are relative.
"""

# Under ACCCHECK_INTERPRET=1, this imports the modules below, which must not be half done by then.
import triton  # noqa: F401

from .builder import DeviceAssertError
from .programs import install, launch

__all__ = ["DeviceAssertError", "install", "launch"]
