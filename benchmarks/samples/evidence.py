"""Tells a real miscompile from a false alarm, with no help from acccheck's verdict.

A failure counts as a miscompile only if both of these hold: plain `torch.compile` is measurably
wrong on that sample, and `MISCOMPILES` gives the cause. The measurement alone is not enough, since
it would also flag a different choice among ties.
"""

import fnmatch

import torch

from . import draw

# From a pattern of `name:dtype` to what torch 2.13 does wrong. The causes are model-labelled, from
# the generated code of each.
MISCOMPILES = {
    "linalg.matrix_norm:*float16": (
        "the backward recomputes the sums in float32 and compares them with their saved 16-bit "
        "extreme; none is equal, so the gradient is NaN"
    ),
    "*.[Aa]vg*[Pp]ool[123]d:*": (
        "with ceil_mode, the backward divides a window that overhangs the input by the whole "
        "kernel size"
    ),
    "*.[Ff]ractional*[Pp]ool3d:*": (
        "the lowering reads each plane's three random samples in the reverse of eager's order"
    ),
}

# An element is wrong if it is this many times further from float64 than the sum of eager's error
# there, eager's typical error, and one rounding of the largest element.
_FACTOR = 8


def cause(sample: draw.Sample) -> str:
    key = f"{sample.name}:{sample.dtype}"
    return next((why for glob, why in MISCOMPILES.items() if fnmatch.fnmatchcase(key, glob)), "")


def measure(sample: draw.Sample, compiler) -> str:
    """How the unchecked compiled sample is wrong, or nothing if it is as good as eager."""
    eager, compiled = draw.results([sample]), draw.results([sample], compiler)
    again = _with_other_noise(sample)
    try:
        exact = draw.results([sample], wide=True)
    except (RuntimeError, TypeError):  # Some samples name a dtype among their arguments.
        exact = eager
    found = [
        f"{label}: {text}"
        for label in eager
        if label in compiled
        and not difference(again[label], eager[label], eager[label])
        and (text := difference(compiled[label], eager[label], exact.get(label, eager[label])))
    ]
    return "; ".join(found)


def _with_other_noise(sample: draw.Sample) -> dict[str, torch.Tensor]:
    """An eager run with other random numbers, and with uninitialized memory filled."""
    case = draw.build(sample)
    torch.manual_seed(sample.seed + 1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return draw.call([case], sample, lambda function: function)
    finally:
        torch.use_deterministic_algorithms(False)


def difference(compiled: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> str:
    if (compiled.dtype, compiled.shape) != (eager.dtype, eager.shape):
        return f"{compiled.dtype} {list(compiled.shape)} for {eager.dtype} {list(eager.shape)}"
    rounds = eager.is_floating_point() or eager.is_complex()
    epsilon = torch.finfo(eager.dtype).eps if rounds else 0.0
    got, wanted, truth = (_flat(t) for t in (compiled, eager, exact))
    if truth.shape != wanted.shape:
        truth = wanted
    finite = wanted.isfinite() & truth.isfinite()
    if rounds and finite.any():
        errors = (wanted - truth).abs()
        noise = errors + errors[finite].median() + epsilon * truth[finite].abs().max()
    else:
        noise = 0.0
    wrong = ~(_same(got, wanted) | _same(got, truth) | ((got - truth).abs() <= _FACTOR * noise))
    if not wrong.any():
        return ""
    at = int(wrong.nonzero()[0])
    return (
        f"{int(wrong.sum())} of {len(wrong)} elements, such as {got[at].item():.6g} where eager has"
        f" {wanted[at].item():.6g} and float64 {truth[at].item():.6g}"
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().double()


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())
