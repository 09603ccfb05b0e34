"""A foreach op as one plain op for each tensor, which the verdict's rules then apply to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .ops import base_name, names

# What optimizers are made of. The plain op takes the same arguments, but for addcmul's `value`.
_UNROLLED = names("add sub mul div addcmul addcdiv lerp pow sqrt rsqrt reciprocal neg abs")


@functools.lru_cache(maxsize=4096)
def plain_op(op: Any) -> Callable[..., Any] | None:
    """None for any op that is to be recorded as it is."""
    name, _, overload = op.__name__.partition(".")
    if getattr(op, "namespace", None) != "aten" or not name.startswith("_foreach_"):
        return None
    packs_scalars = overload == "Tensor" and base_name(op).startswith("addc")
    if base_name(op) not in _UNROLLED or overload.endswith("out") or packs_scalars:
        return None
    return getattr(torch.ops.aten, name.removeprefix("_foreach_"))  # type: ignore[no-any-return]


def unrolled(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    """What `op` returns."""
    plain, results = plain_op(op), []
    assert plain is not None
    count = next(len(given) for given in args if isinstance(given, (list, tuple)))
    for at in range(count):
        own = [given[at] if isinstance(given, (list, tuple)) else given for given in args]
        value = {"value": own.pop()} if len(own) == 4 else {}
        results.append(plain(*own, **value, **kwargs))
    return results if op._schema.returns else None
