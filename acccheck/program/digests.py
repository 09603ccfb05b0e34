"""Digests of all that a compiled function can reach, small enough to write down at every call.

A tensor's digest is a few numbers, enough to tell equal from near, and near from far. A checksum
of the bytes tells whether two tensors are equal. For their distance, each is projected on the same
random directions. A projection is linear, so the difference of two tensors' projections is the
projection of their difference, and its length is about that of the difference. That holds whatever
the tensors are, where sums or norms would miss a permutation.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import math
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..base.comparing import plain
from ..base.contents import Children, contents, fact, is_users_class, is_users_file
from ..base.devices import has_float64
from ..base.isolation import unobserved
from ..base.skips import Skip, SkipReason
from ..trace.graph_trace import overlaps
from ..trace.subclasses import awaited, flattened, is_wrapper

# A digest is a dict for a tensor with elements, a float for a float, and otherwise text.
Digest = Any

# With this many directions, a distance is nearly always right to within a factor of two.
_DIRECTIONS, _SAMPLES = 32, 8
# A direction's entry is the product of three random signs, for an element's piece, row and column.
# So a projection is one matmul for each piece, and no direction is ever stored.
_ROWS, _COLUMNS = 2048, 256
_LARGEST = 1e150  # its square is finite


def digest(tensor: Tensor, suffix: str = "") -> Digest:
    """Digests a plain tensor. Modes must be off. `suffix` goes after its dtype and shape."""
    if tensor.is_nested or tensor.is_quantized or _is_batched(tensor):
        return f"a tensor{suffix}"
    device = "" if tensor.is_cpu else f" on {tensor.device}"
    form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}{device}{suffix}"
    is_dense = tensor.layout == torch.strided
    if tensor.is_meta or not tensor.numel() or (is_dense and not tensor.untyped_storage().nbytes()):
        return form
    flat = plain(Tensor.detach(tensor).resolve_neg()).as_subclass(Tensor).flatten()
    flat = flat if has_float64(flat.device) else flat.cpu()
    checksum, extremes = 0, 0
    sums = torch.zeros(_DIRECTIONS + 1, dtype=torch.float64, device=flat.device)
    for number, piece in enumerate(flat.split(_ROWS * _COLUMNS)):
        own = piece.clone(memory_format=torch.contiguous_format).cpu()
        checksum = zlib.crc32(own.view(torch.uint8).numpy(), checksum)
        wide = piece.double()
        if piece.is_floating_point():
            # A NaN, an infinity or a mask's fill value would drown the rest, so only their places
            # and signs are kept.
            limit = min(torch.finfo(piece.dtype).max / 2, _LARGEST)
            if not (is_ordinary := wide.abs() < limit).all():
                kinds = (wide.nan_to_num(0.0).sign() + 2).masked_fill(is_ordinary, 0)
                extremes = zlib.crc32(kinds.byte().cpu().numpy(), extremes + number + 1)
                wide = wide.where(is_ordinary, 0)
        sums[:-1] += _projections(wide, number)
        sums[-1] += wide.dot(wide)
    *projections, squares = sums.tolist()
    step = math.ceil(len(flat) / _SAMPLES)
    return {
        "form": form,
        "strides": list(tensor.stride()) if is_dense else [],
        "is_whole": not flat.is_floating_point(),
        "is_half": tensor.is_floating_point() and tensor.itemsize <= 2,
        "checksum": checksum,
        "extremes": extremes,
        "norm": math.sqrt(squares),
        "projections": [float(f"{value:.9g}") for value in projections],
        "step": step,
        "samples": [float(f"{value:.9g}") for value in flat[::step].tolist()],
    }


def _is_batched(tensor: Tensor) -> bool:
    """Under `vmap` or `torch.func.grad`, a tensor has no memory of its own."""
    return tensor.layout == torch.strided and not torch._C._has_storage(tensor)


def _projections(piece: Tensor, number: int) -> Tensor:
    rows = torch.nn.functional.pad(piece, (0, -len(piece) % _COLUMNS)).view(-1, _COLUMNS)
    signs = _signs(0, _COLUMNS + _ROWS, piece.device)
    by_row = rows @ signs[:_COLUMNS] * signs[_COLUMNS : _COLUMNS + len(rows)]
    return by_row.sum(0) * _signs(number + 1, 1, piece.device)[0]


@functools.lru_cache(maxsize=1024)
def _signs(seed: int, count: int, device: torch.device) -> Tensor:
    bits = numpy.random.default_rng(seed).integers(2, size=(count, _DIRECTIONS))
    return torch.from_numpy(2.0 * bits - 1).to(device)


def is_tensor(digest: Digest) -> bool:
    return isinstance(digest, dict)


def is_same(first: Digest, second: Digest) -> bool:
    if is_tensor(first) and is_tensor(second):
        return all(first[key] == second[key] for key in ("form", "checksum"))
    return repr(first) == repr(second)  # a NaN is the same as a NaN


def size(digest: Digest) -> float:
    """The norm of a tensor or a float, and else 0."""
    if isinstance(digest, float):
        return abs(digest) if math.isfinite(digest) else 0.0
    return digest["norm"] if is_tensor(digest) else 0.0


def distance(got: Digest, wanted: Digest) -> float | None:
    """About the relative RMS difference. None if they differ in more than their numbers."""
    if is_same(got, wanted):
        return 0.0
    if isinstance(got, float) and isinstance(wanted, float):
        gap = abs(got - wanted)
    elif is_tensor(got) and is_tensor(wanted) and got["form"] == wanted["form"]:
        if got["extremes"] != wanted["extremes"]:
            return math.inf
        gap = math.dist(got["projections"], wanted["projections"]) / math.sqrt(_DIRECTIONS)
    else:
        return None
    return gap / (max(size(got), size(wanted)) or 1) if math.isfinite(gap) else math.inf


def describe(got: Digest, wanted: Digest) -> str:
    """Says how they differ, as the rest of a sentence that starts with their path."""
    if not (is_tensor(got) and is_tensor(wanted) and got["form"] == wanted["form"]):
        return f"is {_short(got)}, and {_short(wanted)} in eager"
    pairs = enumerate(zip(got["samples"], wanted["samples"], strict=True))
    samples = [
        f"flat index {at * got['step']}: actual={own:.9g}, expected={eagers:.9g}"
        for at, (own, eagers) in pairs
        if not is_same(own, eagers)
    ]
    norms = f"norm: actual={got['norm']:.9g}, expected={wanted['norm']:.9g}"
    amount = f"by about {distance(got, wanted):.1e}"
    if got["extremes"] != wanted["extremes"]:
        amount = "in where it is not finite"
    return f"({got['form']}) differs {amount}. Sample values: [{'; '.join(samples[:3]) or norms}]"


def is_zeros(digest: Digest) -> bool:
    return is_tensor(digest) and not (digest["norm"] or digest["extremes"])


def _short(digest: Digest) -> str:
    if is_tensor(digest):
        return f"{digest['form']}{' of zeros' * is_zeros(digest)}"
    return f"{'missing' if digest is None else digest!s:.200}"


# What a digest may be of, besides the value at its path.
GRADIENT, TANGENT, MEMORY, CLASS = "gradient", "tangent", "memory", "class"


class StateKey(NamedTuple):
    """Says what a digest is of. `StateKey("model.weight", GRADIENT)` is that weight's gradient."""

    path: str
    aspect: str = ""
    call: int = 0  # in a backward pass, the number of the call that had a tensor at that path

    def __str__(self) -> str:
        text = f"the {self.aspect} of {self.path}" if self.aspect else self.path
        return f"{text} of call {self.call}" if self.call else text


# On what `torch.compile` returned, this attribute holds what it was given.
UNCOMPILED = "_acccheck_uncompiled"

# Their objects describe how code is compiled, which differs from run to run.
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton.", "acccheck.")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LONGEST_TEXT = 2000


class ReachableState:
    """All that the roots reach at one moment: tensors, Python values, and which tensors alias.

    It holds the user's tensors, so only its `digests` may be kept.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.digests: dict[StateKey, Digest] = {}
        self.tensors: dict[str, Tensor] = {}  # each under the first path to it
        self._paths: dict[int, str] = {}
        self._parts: dict[str, Tensor] = {}
        with torch._C.DisableTorchFunction():
            for path, value in contents(roots, into_code=True, amend=_amended):
                self._add(path, value)
            with unobserved():
                for first, second in overlaps(self._parts):
                    self.digests.setdefault(StateKey(second, MEMORY), f"shared with {first}")

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, Tensor):
            self._add_tensor(path, awaited(value))
        elif isinstance(value, numpy.ndarray) and value.dtype.char in "?bBhHiIlLqQefdFD":
            copy = value.astype(value.dtype.newbyteorder("="), order="C", subok=False)
            self.digests |= digests_of(StateKey(path), torch.from_numpy(copy))
        elif isinstance(value, float):
            self.digests[StateKey(path)] = float(value)
        elif (text := value if isinstance(value, enum.Enum) else fact(value)) is not None:
            if len(text := str(text)) > _LONGEST_TEXT:
                text = f"{text[:200]}... ({zlib.crc32(text.encode(errors='replace')):x})"
            self.digests[StateKey(path)] = text
        if is_users_class(type(value)) and not isinstance(value, Tensor):
            self.digests[StateKey(path, CLASS)] = type(value).__name__

    def _add_tensor(self, path: str, tensor: Tensor) -> None:
        if (first := self._paths.setdefault(id(tensor), path)) != path:
            self.digests[StateKey(path, MEMORY)] = f"that of the very tensor {first}"
            if StateKey(first) in self.digests:
                self.digests[StateKey(path)] = self.digests[StateKey(first)]
            return
        if torch.nn.parameter.is_lazy(tensor):
            self.digests[StateKey(path)] = "not initialized"
            return
        self.tensors[path] = tensor
        self.digests |= digests_of(StateKey(path), tensor)
        parts = flattened({path: tensor}).items()
        self._parts |= {at: part for at, part in parts if is_tensor(self.digests[StateKey(at)])}
        if tensor.is_leaf and tensor.requires_grad:
            self.digests |= digests_of(StateKey(path, GRADIENT), tensor.grad)
        if forward_ad._current_level >= 0:
            tangent = forward_ad.unpack_dual(tensor).tangent
            self.digests |= digests_of(StateKey(path, TANGENT), tangent)


def digests_of(key: StateKey, tensor: Tensor | None) -> dict[StateKey, Digest]:
    """The digest of a tensor, or of each tensor that a subclass wraps. None has no digest."""
    if tensor is None:
        return {}
    with unobserved(), torch._C._DisableFuncTorch():
        kind = type(tensor := awaited(tensor))
        suffix = "" if kind in (Tensor, torch.nn.Parameter) else f", a {kind.__name__}"
        suffix += ", which requires grad" * tensor.requires_grad
        try:
            parts = flattened({key.path: tensor}).items()
            return {key._replace(path=path): digest(part, suffix) for path, part in parts}
        except RuntimeError as error:  # as for an output that a CUDA graph has overwritten
            raise Skip(SkipReason(None, f"{key} cannot be read: {error!s:.100}")) from None


def _as_in_eager(step: str, child: Any) -> Any:
    """By design, Dynamo makes an optimizer capturable and moves its step counts to the device."""
    if step == ".param_groups":
        return [{k: item for k, item in group.items() if k != "capturable"} for group in child]
    return {key: _with_plain_step(own) for key, own in child.items()} if step == ".state" else child


def _with_plain_step(state: Any) -> Any:
    step = state.get("step") if isinstance(state, dict) else None
    return state | {"step": float(step)} if isinstance(step, Tensor) else state


def _amended(value: Any, children: Children) -> Children:
    """Adds what a function can change unseen by `contents`, and drops the compiler's own state."""
    if isinstance(value, Tensor):
        attributes = {} if is_wrapper(value) else vars(value)
        return [(f".{name}", item) for name, item in attributes.items() if "dynamo" not in name]
    if isinstance(value, torch.library.CustomOpDef):
        return [("", value._init_fn)]
    if type(value).__module__.startswith(_COMPILERS):
        return [pair for pair in children if pair[0] == "._orig_mod"]
    if isinstance(value, torch.nn.Module):
        # The keys of a table of hooks count all hooks of the process, ours included.
        hooks = ((f".{name}", list(vars(value).get(name, {}).values())) for name in _HOOKS)
        return [*children, *(pair for pair in hooks if pair[1])]
    if isinstance(value, torch.optim.Optimizer):
        return [(step, _as_in_eager(step, child)) for step, child in children]
    if callable(value) and UNCOMPILED in getattr(value, "__dict__", ()):
        return [("", vars(value)[UNCOMPILED])]
    if isinstance(value, types.FunctionType):
        return [*children, *_in_modules(value, children)]
    return [*children, *_in_slots(value)] if is_users_class(type(value)) else children


def _in_modules(function: types.FunctionType, children: Children) -> Iterator[tuple[str, Any]]:
    """What the function names in the user's other modules, as in `config.steps += 1`."""
    for step, child in children:
        is_module = isinstance(child, types.ModuleType) and vars(child).get("__file__")
        if is_module and is_users_file(child.__file__):
            names = (name for name in function.__code__.co_names if name in vars(child))
            yield from ((f"{step}.{name}", vars(child)[name]) for name in names)


def _in_slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in filter(is_users_class, type(value).__mro__):
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot):
                with contextlib.suppress(AttributeError):  # it is empty
                    yield f".{name}", slot.__get__(value)
