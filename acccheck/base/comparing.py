"""Compares tensors element by element, in few passes and with temporaries of bounded size.

Every checked launch comes through here, so the common case, an output that is right, is made cheap.
`verdict/metrics.py` measures the difference once something is wrong.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .copies import unpacked

# Elements compared at a time. On a CPU the temporaries then stay in the cache; on a GPU the
# launches stay few.
_CPU_CHUNK = 1 << 17
_GPU_CHUNK = 1 << 24
# By its size in bytes, the integer type that holds an element's bits.
WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_TYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool}


class Band(NamedTuple):
    """The values within ``relative * |value| + absolute`` of ``value``.

    ``value`` may be wider than the output; the band's ends are then rounded as the output was.
    """

    value: Tensor
    relative: float = 0.0
    absolute: Tensor | None = None

    def times(self, factor: float) -> Band:
        absolute = self.absolute if self.absolute is None or factor == 1 else self.absolute * factor
        return Band(self.value, self.relative * factor, absolute)


class Fit(enum.IntEnum):
    """The answer of `all_inside`. It is false only if an element is outside its band."""

    OUTSIDE = 0
    INSIDE = 1
    INSIDE_MAYBE_NAN = 2


def plain(tensor: Tensor) -> Tensor:
    """The same numbers in a form that all ops take: dense, real, and not float8."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = unpacked(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype.itemsize == 1 and tensor.is_floating_point():
        return tensor.float()
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return tensor.long()
    return tensor


def same(actual: Tensor, expected: Tensor) -> Tensor:
    """Equality, where a NaN equals a NaN and the sign of a zero is ignored."""
    equal = actual == expected
    if actual.is_floating_point() or actual.is_complex():
        equal |= actual.isnan() & expected.isnan()
    return equal


def inside(actual: Tensor, band: Band) -> Tensor:
    """A mask of the elements that lie in the band. Both sides must be `plain`."""
    actual = _comparable(actual, band)
    equal = same(actual, band.value.to(actual.dtype))
    if not band.relative and band.absolute is None:
        return equal
    return equal | (_nearest(actual, band) == actual)


def outside(actual: Tensor, band: Band) -> Tensor | None:
    """Which `plain` elements are not in the band. None if all are."""
    if actual.is_cpu and all_inside([actual], [band]):
        return None
    actual, value = plain(actual), plain(band.value)
    mask = torch.empty_like(actual, dtype=torch.bool)
    absolute = () if band.absolute is None else (band.absolute.expand(actual.shape),)
    for flags, part, centre, *rest in pieces(mask, actual, value, *absolute):
        torch.logical_not(inside(part, Band(centre, band.relative, *rest)), out=flags)
    return mask if actual.is_cpu or mask.any() else None


def all_inside(
    outputs: Sequence[Tensor], bands: Sequence[Band], alarms: Sequence[Tensor] = ()
) -> Fit:
    """Whether every output is in its band and no alarm is set; one host sync if all are finite."""
    doubtful = []
    fit = Fit.INSIDE
    for output, band in zip(outputs, bands, strict=True):
        if output.shape != band.value.shape:
            return Fit.OUTSIDE
        for chunk, part in _open_parts(output, band):
            actual = _comparable(chunk, part)
            if not actual.is_cpu:
                doubtful.append((actual, part))
            elif not _is_surely_inside(actual, part):
                if not inside(actual, part).all():
                    return Fit.OUTSIDE
                fit = Fit.INSIDE_MAYBE_NAN
    if len(doubtful) == 1 and not alarms:
        if torch.equal(doubtful[0][0], _nearest(*doubtful[0])):
            return fit
    elif not any_set([*alarms, *((own != _nearest(own, part)).any() for own, part in doubtful)]):
        return fit
    # NaNs and infinities fail the short comparison even where they are right.
    wrong = any_set([*alarms, *(~inside(actual, part).all() for actual, part in doubtful)])
    return Fit.OUTSIDE if wrong else Fit.INSIDE_MAYBE_NAN


def is_equal(actual: Tensor, expected: Tensor) -> bool:
    """Whether all elements are the `same`."""
    return bool(all_inside([actual], [Band(expected)]))


def has_same_bits(first: Tensor, second: Tensor) -> bool:
    """For tensors of one dtype. Unlike `is_equal`, it tells zeros apart by their sign."""

    def bits(tensor: Tensor) -> Tensor:
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return tensor.view(WORD_TYPES[tensor.element_size()])

    return torch.equal(bits(first), bits(second))


def any_set(flags: Sequence[Tensor]) -> bool:
    """Whether any of these 0-d flags is true, with one sync for each device."""
    if len(flags) == 1:
        return bool(flags[0])
    return any(
        any(torch.stack([flag for flag in flags if flag.device == device]).tolist())
        for device in {flag.device for flag in flags}
    )


def has_nan(values: Sequence[Any]) -> bool:
    """Whether any tensor holds a NaN. `max` propagates one, in one pass with no temporary."""
    tensors = [plain(value) for value in values if isinstance(value, Tensor)]
    peaks = [t.max() for t in tensors if t.is_floating_point() and t.numel()]
    return any(math.isnan(peak) for peak in peaks if peak.is_cpu) or any_set(
        [peak.isnan() for peak in peaks if not peak.is_cpu]
    )


def extremes(tensors: Sequence[Tensor]) -> list[tuple[float, ...]]:
    """The least and the greatest element of each float tensor, or nothing if it is empty.

    It takes one pass over each, and one sync for all on a device.
    """
    ranges = [plain(tensor).aminmax() if tensor.numel() else None for tensor in tensors]
    ends = [end for pair in ranges if pair for end in pair]
    device = next((end.device for end in ends if not end.is_cpu), None)
    numbers = iter(
        torch.stack([e.to(device) for e in ends]).tolist() if device else map(float, ends)
    )
    return [(next(numbers), next(numbers)) if pair else () for pair in ranges]


def nonfinite_kind(ends: Sequence[float]) -> str:
    """For a tensor's `extremes`: "nan" if it has one, else "inf" if it has one, else ""."""
    return "nan" if any(map(math.isnan, ends)) else "inf" if any(map(math.isinf, ends)) else ""


def is_finite(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() and nonfinite_kind(extremes([tensor])[0]))


def pieces(*tensors: Tensor, limit: int | None = None) -> Iterator[Sequence[Tensor]]:
    """Splits tensors of one shape into matching views of at most `limit` elements.

    Working on one piece at a time bounds the size of temporaries. Nothing is copied, whatever the
    strides. The default limit suits the device.
    """
    return (parts for _, parts in located_pieces(*tensors, limit=limit))


def located_pieces(
    *tensors: Tensor, limit: int | None = None
) -> Iterator[tuple[tuple[int, ...], Sequence[Tensor]]]:
    """As `pieces`, each after the index that its first element has in the whole."""
    first = tensors[0]
    limit = limit or (_CPU_CHUNK if first.is_cpu else _GPU_CHUNK)
    if first.numel() <= limit:
        yield (0,) * first.dim(), tensors
        return
    dim = max(range(first.dim()), key=lambda d: (first.shape[d] > 1, first.stride()[d]))
    step = max(1, limit * first.size(dim) // first.numel())
    for number, parts in enumerate(zip(*(t.split(step, dim) for t in tensors), strict=True)):
        for corner, inner in located_pieces(*parts, limit=limit):
            yield (*corner[:dim], corner[dim] + number * step, *corner[dim + 1 :]), inner


def _open_parts(actual: Tensor, band: Band) -> Iterable[tuple[Tensor, Band]]:
    """The `plain` chunks of an output, or none if it is plainly identical to the value."""
    if actual.dtype not in _PLAIN_TYPES or actual.layout != torch.strided:
        actual, band = plain(actual), band._replace(value=plain(band.value))
    # On a CPU this stops at the first difference, so it costs little when it does not help.
    if actual.is_cpu and band.absolute is None:
        value = band.value
        if torch.equal(actual, value if value.dtype == actual.dtype else value.to(actual.dtype)):
            return ()
    size = actual.numel()
    return () if not size else ((actual, band),) if size <= _CPU_CHUNK else _chunks(actual, band)


def _comparable(actual: Tensor, band: Band) -> Tensor:
    """An integer or boolean output that may flip has a band of floats."""
    is_mixed = band.value.is_floating_point() and not actual.is_floating_point()
    return actual.to(band.value.dtype) if is_mixed else actual


def _is_surely_inside(actual: Tensor, band: Band) -> bool:
    """A quick test for the CPU, which a NaN fails. The absolute part alone mostly decides."""
    value, relative, absolute = band
    if absolute is None and not relative:
        return torch.equal(actual, value.to(actual.dtype))
    if value.dtype != actual.dtype:
        return _nearest(actual, band).sub_(actual).abs_().amax().item() <= 0
    excess = (actual - value).abs_()
    if absolute is not None and excess.sub_(absolute).amax().item() <= 0:
        return True
    return excess.sub_(value.abs(), alpha=relative).amax().item() <= 0


def _nearest(actual: Tensor, band: Band) -> Tensor:
    """The point of the band that is nearest to each element. A NaN equals no such point."""
    value, relative, absolute = band
    if absolute is None and not relative:
        return value if value.dtype == actual.dtype else value.to(actual.dtype)
    radius, scale = (value.abs(), relative) if absolute is None else (absolute, 1)
    if absolute is not None and relative:
        radius = torch.add(absolute, value.abs(), alpha=relative)
    # On a GPU, `out` rounds the ends without a launch of its own.
    low = torch.sub(value, radius, alpha=scale, out=torch.empty_like(value, dtype=actual.dtype))
    high = torch.add(value, radius, alpha=scale, out=torch.empty_like(low))
    return torch.clamp(actual, low, high, out=low)


def _chunks(actual: Tensor, band: Band) -> Iterator[tuple[Tensor, Band]]:
    absolute = () if band.absolute is None else (band.absolute.expand(actual.shape),)
    for part, value, *rest in pieces(actual, band.value, *absolute):
        yield part, Band(value, band.relative, *rest)
