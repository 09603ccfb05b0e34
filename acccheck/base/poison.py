"""Filling an output before its launch, so that a missing store shows."""

from __future__ import annotations

import torch


def takes_nan(output: torch.Tensor) -> bool:
    """Any other output's poison can be the right value, so it takes two launches to be sure."""
    return output.is_floating_point() or output.is_complex()


def poison(output: torch.Tensor, integer: int = 1) -> None:
    """Fills an output before its launch, so that stale memory cannot pass for a missing store.

    An integer output may be used as an index, so it gets zeros and ones, starting with `integer`.
    """
    if takes_nan(output):
        output.fill_(torch.nan)
    else:
        output.fill_(integer)
        if output.numel() > 1:
            longest = max(range(output.dim()), key=output.size)
            output.movedim(longest, 0)[1::2].fill_(1 - integer)
