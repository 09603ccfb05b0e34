"""A tensor's memory as a kernel sees it: where it lies, copies of it, and poison for outputs.

A kernel cannot tell these copies from the originals.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor

Key = TypeVar("Key")

# Kernels are compiled for aligned pointers; this covers AVX-512 and Triton's 16 bytes.
_ALIGNMENT = 64
# Two numbers to a byte, none of them NaN. No op takes them, so they are handled as bytes.
_PACKED = (torch.float4_e2m1fn_x2,)


def has_memory(value: Any) -> bool:
    """False for numbers, and for sparse, meta and opaque (mkldnn) tensors."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta


def storage_key(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    # A fake tensor's storage has no address.
    return storage._cdata if type(tensor) is FakeTensor else storage.data_ptr()  # type: ignore[no-any-return]


def address(value: Any) -> int | None:
    """The `storage_key` of any value of a running wrapper, or None if it has no memory."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.untyped_storage().data_ptr() or None  # type: ignore[no-any-return]
    return None


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from a tensor's first element to the end of its last."""
    item = tensor.element_size()
    start = int(tensor.storage_offset()) * item
    if tensor.is_contiguous() or tensor.numel() == 0:
        return start, start + tensor.numel() * item
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * item


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the spans of two tensors of one storage meet."""
    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    return a_start < b_end and b_start < a_end


def raw_bytes(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage(), start, (end - start,), (1,))  # type: ignore[call-overload]


def copy_values(
    values: Sequence[Any], *, device: torch.device | str | None = None, margin: int | None = 0
) -> list[Any]:
    """Copies the tensors, keeping strides, alignment, aliasing, and the neg and conj bits.

    Of a storage, the part that its tensors span is copied, and `margin` bytes on either side;
    None copies all of it. Other values pass through.
    """
    copies = list(values)
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor) and not (has_memory(value) or value.is_meta):
            copies[index] = value.detach().to(device or value.device, copy=True)
    for group in by_storage(dict(enumerate(values))):
        tensors = list(group.values())
        start, end = extent(tensors, margin)
        memory = raw_bytes(tensors[0], start, end).to(device or tensors[0].device, copy=True)
        for index, tensor in group.items():
            offset = (span(tensor)[0] - start) // tensor.element_size() if tensor.numel() else 0
            copies[index] = tensor_on(memory, offset=offset, **description(tensor))
    return copies


def bytes_to_copy(values: Sequence[Any], margin: int | None = 0) -> int:
    """What `copy_values` allocates for these values."""
    extents = (extent([*group.values()], margin) for group in by_storage(dict(enumerate(values))))
    return sum(end - start for start, end in extents)


def by_storage(values: Mapping[Key, Any]) -> list[dict[Key, torch.Tensor]]:
    """The tensors among the values, under their keys, in one group for each storage."""
    groups: defaultdict[object, dict[Key, torch.Tensor]] = defaultdict(dict)
    for key, value in values.items():
        if has_memory(value):
            groups[value.device, storage_key(value)][key] = value
    return list(groups.values())


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage as a flat view, made with an ordinary op that a recorder sees."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def same_view(whole: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The view that lies in `whole` where `tensor` lies in its own storage."""
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """`copy_values` for one tensor, at a tenth of the cost where a clone is the same."""
    plain = not (tensor.data_ptr() % _ALIGNMENT or tensor.is_neg() or tensor.is_conj())
    return tensor.clone() if plain and tensor.is_contiguous() else copy_values([tensor])[0]


def description(tensor: torch.Tensor) -> dict[str, Any]:
    """What `tensor_on` needs besides the memory and the offset."""
    return {
        "dtype": tensor.dtype,
        "size": tuple(tensor.shape),
        "stride": tensor.stride(),
        "neg": tensor.is_neg(),
        "conj": tensor.is_conj(),
    }


def tensor_on(
    memory: torch.Tensor,
    *,
    dtype: torch.dtype,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    neg: bool,
    conj: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), offset, size, stride)  # type: ignore[call-overload]
    tensor = tensor.conj() if conj else tensor
    return torch._neg_view(tensor) if neg else tensor


def extent(tensors: Sequence[torch.Tensor], margin: int | None) -> tuple[int, int]:
    """The bytes of their storage that hold these tensors and a margin, from an aligned start."""
    total = tensors[0].untyped_storage().nbytes()
    if margin is None:
        return 0, total
    spans = [span(tensor) for tensor in tensors if tensor.numel()] or [(0, 0)]
    start = max(0, min(start for start, _ in spans) - margin)
    return start - start % _ALIGNMENT, min(total, max(end for _, end in spans) + margin)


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


def like_a_kernel() -> contextlib.AbstractContextManager[object]:
    """For writing to the wrapper's buffers without autograd's version counters noticing."""
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[return-value]
