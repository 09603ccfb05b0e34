"""How far an edit moved a kernel's results."""

import math
import sys

import torch


def difference(right, wrong):
    """How far two lists of tensors are apart, or None if they have the same bits."""
    pairs = [(a, b, _ordinal(a) != _ordinal(b)) for a, b in zip(right, wrong, strict=True)]
    pairs = [(a, b, changed) for a, b, changed in pairs if changed.any()]
    if not pairs:
        return None
    return {
        "changed": sum(int(changed.sum()) for _, _, changed in pairs),
        "elements": sum(a.numel() for a, _, _ in pairs),
        "ulps": max(int((_ordinal(a) - _ordinal(b)).abs().max()) for a, b, _ in pairs),
        "of_largest": max(_relative(a, b, changed) for a, b, changed in pairs),
        "dtypes": sorted({str(a.dtype).removeprefix("torch.") for a, _, _ in pairs}),
    }


def _ordinal(tensor):
    """Neighbouring floats get neighbouring integers, and so do the two zeros."""
    if not tensor.is_floating_point():
        return (tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor).long()
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    bits = tensor.view(word).long()
    return torch.where(bits < 0, torch.iinfo(word).min - bits - 1, bits)


def _relative(right, wrong, changed):
    largest = right.double().nan_to_num(0, 0, 0).abs().max().clamp(min=sys.float_info.min)
    gaps = (right.double() - wrong.double())[changed].abs().nan_to_num(math.inf)
    return float(gaps.max() / largest)


def one_unit(fault):
    """No element moved further than rounding the other way would have moved it."""
    return fault["ulps"] <= 1 and all("float" in dtype for dtype in fault["dtypes"])
