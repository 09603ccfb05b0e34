"""Whether a kernel's outputs differ from its reference's by more than rounding.

The package is copied into dump folders under another name, so it imports only torch, itself and
the other modules that travel with it, and those relatively.
"""

from ..trace.record import draw
from .handwritten import judge_handwritten
from .judge import Judge
from .metrics import Mismatch, Sample, Verdict, psnr_db

__all__ = ["Judge", "Mismatch", "Sample", "Verdict", "draw", "judge_handwritten", "psnr_db"]
