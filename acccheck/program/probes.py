"""Finds out what, besides a bug, could make a call differ from one run of a program to another.

`noting_reads` watches the calls of the eager run, and `JitterMode` those of the jittered run. Both
add their facts to the call's record. Neither is in the real run.
"""

from __future__ import annotations

import contextlib
import cProfile
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..base.comparing import has_nan, is_finite
from ..base.copies import has_memory
from ..trace import ops
from ..trace.ops import OpKind
from ..trace.rules import classify, reduced_precision, rule_of

# How far an operand is moved, at most. For float32 that is 256 times its rounding, so that it is
# most unlikely to move a result less than a compiler's rounding does.
_FINE, _COARSE_UNITS = 2.0**-15, 2
# These ops make a choice too, but do not count as `decides`. Either their results are continuous,
# or they compute gradients, which `differentiates` covers.
_GENTLE = (
    *("threshold", "threshold_backward", "hardtanh_backward", "_low_memory_max_pool_with_offsets"),
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    *(f"adaptive_max_pool{n}d" for n in (2, 3)),
)

# The profiler knows a built-in function only by such a name.
_CLOCK = re.compile(r"<built-in method (time\.(?!sleep)\w+|now|utcnow|today|posix\.times)>")
_NETWORK, _DROPOUT = re.compile(r"\b_socket\."), re.compile(r"<built-in method torch\.\w*dropout")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


@contextlib.contextmanager
def noting_reads(facts: dict[str, Any]) -> Iterator[None]:
    """Notes the names in the Python code that runs inside, and whether it asks the world outside.

    The program's own profiler, if it has one, is left alone, and nothing is noted.
    """
    profile = cProfile.Profile()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: facts.update(_read_by(profile.getstats())))
        with contextlib.suppress(ValueError):  # from Python 3.12, another thread's is in the way
            if sys.getprofile() is None:
                stack.enter_context(profile)
        yield


def _read_by(entries: list[Any]) -> dict[str, Any]:
    names: set[str] = set()
    builtins = [entry.code for entry in entries if isinstance(entry.code, str)]
    asks = "the network" if any(map(_NETWORK.search, builtins)) else None
    for entry in entries:
        if isinstance(code := entry.code, types.CodeType) and not _is_stdlib(code.co_filename):
            texts = (text for text in code.co_consts if isinstance(text, str))
            names.update(code.co_names, code.co_freevars, filter(str.isidentifier, texts))
            called = (call.code for call in entry.calls or () if isinstance(call.code, str))
            is_torchs = code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)
            if not is_torchs and any(map(_CLOCK.match, called)):
                asks = "the clock"
    return {"names": sorted(names), "asks": asks, "drops": any(map(_DROPOUT.match, builtins))}


def _is_stdlib(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return is_standard and not file.startswith(_INSTALLED)


@dataclass
class _ClassifiedOp:
    name: str
    kind: OpKind


class JitterMode(TorchDispatchMode):
    """Moves the operands of every op that can round, by somewhat more than rounding would.

    How far the program's numbers then move is the yardstick for the other runs: a compiler's
    rounding moves them less. A fixed tolerance could not do that job, since the inverse of a
    singular matrix, or a long training run, turns one ulp into any difference at all.

    It also notes what a single jittered run cannot measure, in `facts`:

    - `is_coarse`: some op rounds to 16 bits or to TF32.
    - `decides`: some op makes a choice from floats, as `argmax` does. A choice that the jitter
      happens to leave alone may still flip in another run.
    - `differentiates`: a backward pass runs. A gradient jumps where a ReLU's input passes zero.
    - `draws`: some op draws random numbers, perhaps from a generator of the program's own.
    - `is_open`: some result is not pinned down. A sort may order equal keys in any way, a value
      may overflow in one order of operations only, and a NaN may have either sign.
    - `has_custom_ops`: some op may do more than compute its result.
    """

    supports_higher_order_operators = True

    def __init__(self, facts: dict[str, Any], generators: dict[torch.device, Any]) -> None:
        super().__init__()
        self._facts, self._generators = facts, generators
        facts.update(is_coarse=False, decides=False, differentiates=False, draws=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # flex attention and `cond` trace their bodies even in eager

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            self._facts["decides"] = True  # its body is unseen
            return op(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in kinds):
            return NotImplemented  # the subclass comes back with its plain tensors
        if ops.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        step = _ClassifiedOp(ops.base_name(op), classify(op, args, kwargs))
        self._facts["differentiates"] |= torch._C._current_graph_task_id() >= 0
        self._facts["draws"] |= ops.draws(op, args, kwargs)
        has_floats, is_custom = any(map(_has_floats, ops.tensors_in(args))), ops.is_custom(op)
        to_whole = step.kind is OpKind.CAST and _is_whole(kwargs.get("dtype"))
        chooses = has_floats and (to_whole or step.kind is OpKind.DISCRETE)
        rounds = has_floats and step.kind not in ops.EXACT_KINDS
        reads_values = has_floats and ops.depends_on_data(op, args)
        self._facts["decides"] |= (chooses or reads_values) and step.name not in _GENTLE
        if (chooses or rounds) and not (is_custom or reads_values):
            result = self._jittered(op, step, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if step.kind is OpKind.EMPTY and _has_floats(result) and result.itemsize > 1:
            result.fill_(torch.nan)  # any value would be right
        if is_custom and op.namespace != "profiler":
            self._facts["has_custom_ops"] = True
        elif not self._facts.get("is_open"):
            self._facts["is_open"] = _is_open(op, step, args, kwargs, result)
        return result

    def _jittered(self, op: Any, step: _ClassifiedOp, args: Any, kwargs: Any) -> Any:
        written = ops.written_tensors(op, args, kwargs, layouts=True)

        def moved(value: Any) -> Any:
            is_read = _has_floats(value) and not any(value is own for own in written)
            return self._moved(value, step) if is_read else value

        try:
            result = op(*ops.map_leaves(args, moved), **kwargs)
        except RuntimeError:  # it may refuse a probability above 1, for one
            return op(*args, **kwargs)
        for tensor in filter(_has_floats, written if step.kind is not OpKind.DISCRETE else ()):
            with torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined]
                tensor.copy_(self._moved(tensor, step))
        return result

    def _moved(self, tensor: Tensor, step: _ClassifiedOp) -> Tensor:
        device, unit = tensor.device, torch.finfo(tensor.dtype).eps
        if tensor.dtype == torch.float32:
            unit = reduced_precision(step, device) or unit
        self._facts["is_coarse"] |= unit > _FINE
        if tensor.itemsize == 1:
            return tensor
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        amount = max(_FINE, _COARSE_UNITS * unit)
        factors = torch.empty_like(tensor, dtype=torch.float32)
        factors.uniform_(1 - amount, 1 + amount, generator=self._generators[device])
        moved = (tensor * factors).to(tensor.dtype)
        return moved.where(moved.isfinite(), tensor)


def _is_open(op: Any, step: _ClassifiedOp, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether another right implementation of this call could give a very different result."""
    if step.name in ("sort", "topk") and not kwargs.get("stable"):
        values = result[0].movedim(ops.argument(op, args, kwargs, "dim"), -1)
        return bool(values.dim() and (values[..., 1:] == values[..., :-1]).any())
    operands = [tensor for tensor in ops.tensors_in(args) if _has_floats(tensor)]
    if rule_of(step).shows_sign:
        return has_nan(operands)
    results = filter(_has_floats, ops.tensors_in(result))
    rounds = step.kind not in ops.EXACT_KINDS
    return rounds and not all(map(is_finite, results)) and all(map(is_finite, operands))


def _has_floats(value: Any) -> bool:
    is_plain = has_memory(value) and not value.is_nested
    return is_plain and (value.is_floating_point() or value.is_complex())


def _is_whole(dtype: torch.dtype | None) -> bool:
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
