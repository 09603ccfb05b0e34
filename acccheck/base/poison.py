"""Filling an output before its launch, so that a missing store shows."""

from __future__ import annotations

import torch

# Two numbers to a byte, none of them NaN. No op takes them, so they are handled as bytes.
_PACKED = (torch.float4_e2m1fn_x2,)


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _PACKED else tensor


def takes_nan(output: torch.Tensor) -> bool:
    """Any other output's poison can be the right value, so it takes two launches to be sure."""
    return output.dtype not in _PACKED and (output.is_floating_point() or output.is_complex())


def poison(output: torch.Tensor, integer: int = 1) -> None:
    """Fills an output before its launch, so that stale memory cannot pass for a missing store.

    An integer output may be used as an index, so it gets zeros and ones, starting with `integer`.
    """
    if takes_nan(output):
        output.fill_(torch.nan)
    else:
        output = unpacked(output).fill_(integer)
        if output.numel() > 1:
            longest = max(range(output.dim()), key=output.size)
            output.movedim(longest, 0)[1::2].fill_(1 - integer)
