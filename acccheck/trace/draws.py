"""Writes eager's random ops in terms of the few kinds of number that compiled code draws.

Inductor never draws a dropout mask or an exponential variate. It draws uniform, normal or integer
numbers, and computes the rest from them. With each op written in the same way, eager can be given
the compiled run's numbers, and all that is computed from them is still eager's own.

Ops that are not listed here, such as `multinomial` and `randperm`, are always library calls in
compiled code, and are served as custom ops are.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import ops
from .recorder import PrivateDraws

UNIFORM, NORMAL, INTEGER = "rand", "randn", "randint"
KINDS = (UNIFORM, NORMAL, INTEGER)
MASKS = ("bernoulli", "native_dropout")
_RRELU = "rrelu_with_noise"
# Only these ops stand between the numbers of a mask and their comparison with the probability.
PLUMBING = ops.names("convert_element_type _to_copy permute clone view reshape")


class Draw(NamedTuple):
    """One call of a random op, in the form in which eager's and the compiled code's are alike."""

    name: str  # the same for in-place, functional and `_like` variants
    kind: str  # of the numbers that it is computed from
    scalars: dict[str, Any]  # the parameters of its distribution that are numbers
    tensors: dict[str, Tensor]  # and those that are tensors

    @classmethod
    def of(cls, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Draw | None:
        """None for a call that Inductor never generates code for."""
        name = ops.base_name(op).removesuffix("_functional").removesuffix("_like")
        given = functools.partial(ops.argument, op, args, kwargs)
        if op.namespace == "prims" and name in ("inductor_seed", "inductor_seeds"):
            return cls(INTEGER, INTEGER, {"low": torch.iinfo(torch.int64).min}, {})
        if name == _RRELU:  # its last result holds the slopes, wherever the input is negative
            return cls("uniform", UNIFORM, {"from": given("lower"), "to": given("upper")}, {})
        if name not in _DISTRIBUTIONS or op.namespace not in ("aten", "prims"):
            return None
        kind, names = _DISTRIBUTIONS[name]
        parameters = {key: given(key) for key in names.split()}
        if op.namespace == "prims":
            # Decompositions call this one for standard normal numbers, and no other.
            return cls(NORMAL, NORMAL, {}, {}) if parameters == {"mean": 0, "std": 1} else None
        if name == "bernoulli" and not ops.takes(op, "p"):
            parameters["p"] = args[0]
        if name == INTEGER:
            parameters["low"] = parameters["low"] or 0
        tensors = {k: v for k, v in parameters.items() if isinstance(v, Tensor)}
        scalars = {k: v for k, v in parameters.items() if k not in tensors}
        if name in MASKS and scalars:
            scalars = {"threshold": 1 - scalars["p"] if name == "bernoulli" else scalars["p"]}
        types = [tensor.dtype for tensor in ops.tensors_in(args)] + [given("dtype")]
        is_complex = any(isinstance(dtype, torch.dtype) and dtype.is_complex for dtype in types)
        if (is_complex and name not in MASKS) or (name == INTEGER and tensors):
            return None
        return cls(name, kind, scalars, tensors)

    @property
    def has_formula(self) -> bool:
        """Whether its result is computed from the numbers, and does not tell what they were."""
        return self.name not in (*KINDS, *MASKS)


# Gives numbers of a draw's kind, with the shape, layout and device of a tensor. A draw that has a
# formula may be a library call in compiled code, depending on torch's version and options. For such
# a one there follow that call's result, and a 0-d flag that says whether there was one.
Drawer = Callable[[Draw, Tensor], list[Tensor]]


def origin_key(node: str, source: str | None) -> str:
    """Names the place of a draw: the user's line, and the node of Dynamo's graph or subgraph."""
    return f"{os.path.basename(source)} {node.rpartition('.')[2]}" if node and source else ""


def in_plain_ops(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], drawer: Drawer) -> Any:
    """The result of a random op that is a `Draw`, computed from `drawer`."""
    given = functools.partial(ops.argument, op, args, kwargs)
    if ops.base_name(op) in (_RRELU, f"{_RRELU}_functional"):
        return _rrelu(op, given)
    draw = Draw.of(op, args, kwargs)
    assert draw is not None
    like = _result_like(op, given, draw)
    if "threshold" in draw.scalars:
        (numbers,) = drawer(draw._replace(scalars=draw.scalars | {"dtype": like.dtype}), like)
        result = numbers > draw.scalars["threshold"]
        if draw.name == "native_dropout":
            return args[0] * result * (1 / (1 - args[1]) if args[1] < 1 else 0.0), result
    elif draw.name == "bernoulli":
        result = drawer(draw, like)[0] < draw.tensors["p"]
    elif not draw.has_formula:
        (result,) = drawer(draw, like)
    else:
        numbers, of_library, is_library = drawer(draw, like)
        parameters = map((draw.scalars | draw.tensors).get, _DISTRIBUTIONS[draw.name][1].split())
        own = _FORMULAS[draw.name](numbers, like.dtype, *parameters)
        result = torch.where(is_library, of_library, own.to(like.dtype))
    if written := ops.written_tensors(op, args, kwargs):
        return written[0].copy_(result)
    return result.to(like.dtype)


def trial(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., object]:
    """A function that raises what eager's kernel would for this call, and holds no tensor of it.

    A formula accepts what the kernel rejects, such as `rand_like` of integers or a probability of
    2. So the kernel itself is run, on two elements on the CPU, where an assert is no fatal error.
    The function may be given the tensors of the call's `Draw`, whose extremes it then tries.
    """
    draw = Draw.of(op, args, kwargs)
    small = {p.name: _small(ops.argument(op, args, kwargs, p.name)) for p in op._schema.arguments}
    names = [name if name in small else "self" for name in (draw.tensors if draw else ())]
    if isinstance(small.get("dtype"), int):  # the schema's default
        del small["dtype"]
    small |= {name: value for name, value in _SMALL.items() if name in small}

    def run(*tensors: Tensor) -> object:
        given = dict(small)
        for name, tensor in zip(names, tensors, strict=False):
            if tensor.numel():
                given[name] = torch.stack(tensor.to(small[name].dtype).aminmax()).cpu()
        positional = [given.pop(p.name) for p in op._schema.arguments if not p.kwarg_only]
        return PrivateDraws().run(op, positional, given)

    return run


def _small(value: Any) -> Any:
    """A CPU may lack a kernel for a 16-bit type that the real device has."""
    if isinstance(value, Tensor):
        return torch.ones(2, dtype=_small(value.dtype), device="cpu")
    return torch.float32 if value in ops.HALF_TYPES else value


def _result_like(op: Any, given: Callable[[str], Any], draw: Draw) -> Tensor:
    """An empty tensor of the result's type, laid out in the order in which Inductor draws."""
    dtype = torch.int64 if isinstance(dtype := given("dtype"), int) else dtype
    size = given("shape") if op.namespace == "prims" else given("size")
    if ops.written_names(op, (), {}) == ("out",):
        return torch.empty(given("out").shape, dtype=given("out").dtype, device=given("out").device)
    if size is not None:
        dtype = dtype or (torch.int64 if draw.kind == INTEGER else None)
        return torch.empty(size, dtype=dtype, device=given("device"))
    own = given("input") if draw.name == "native_dropout" else given("self")
    if own is None or (draw.name == "bernoulli" and not ops.takes(op, "p")):
        first, *_ = tensors = list(draw.tensors.values())
        return first.new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    layout = given("memory_format") or torch.preserve_format
    return torch.empty_like(own, memory_format=layout, dtype=dtype, device=given("device"))


def _rrelu(op: Any, given: Callable[[str], Any]) -> Any:
    x = given("self")
    slopes = torch.empty_like(x).uniform_(given("lower"), given("upper"))
    noise = torch.where(x <= 0, slopes, 1)
    if not op._schema.is_mutable:
        return x * noise, noise
    given("noise").copy_(noise)
    target = x if "self" in ops.written_names(op, (), {}) else given("out")
    return x * noise if target is None else target.copy_(x * noise)


def _exponential(numbers: Tensor, dtype: torch.dtype, rate: float) -> Tensor:
    """Releases of torch differ in whether they take the logarithm of u or of 1 - u, and either is
    right. So this one formula is torch's own, with our numbers for those that it would draw."""

    class Given(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return numbers if func is torch.rand_like else func(*args, **(kwargs or {}))

    with Given():
        return inspect.unwrap(torch._refs.exponential)(numbers, rate)


# From an op to the kind of its numbers, and the names of its parameters in its schema.
_DISTRIBUTIONS = {
    UNIFORM: (UNIFORM, ""),
    NORMAL: (NORMAL, ""),
    INTEGER: (INTEGER, "low high"),
    "bernoulli": (UNIFORM, "p"),
    "native_dropout": (UNIFORM, "p"),
    "uniform": (UNIFORM, "from to"),
    "exponential": (UNIFORM, "lambd"),
    "cauchy": (UNIFORM, "median sigma"),
    "geometric": (UNIFORM, "p"),
    "normal": (NORMAL, "mean std"),
    "log_normal": (NORMAL, "mean std"),
}
# Each takes the numbers, the result's dtype and the parameters. Compiled code may round the numbers
# of the first two to that dtype, so they do.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "uniform": lambda u, dtype, low, high: u.to(dtype) * (high - low) + low,
    "normal": lambda z, dtype, mean, std: z.to(dtype) * std + mean,
    "log_normal": lambda z, _, mean, std: (z * std + mean).exp(),
    "exponential": _exponential,
    "cauchy": lambda u, _, median, sigma: (math.pi * (u - 0.5)).tan() * sigma + median,
    "geometric": lambda u, _, p: (torch.log1p(-u) / math.log1p(-p)).floor() + 1,
}
_SMALL = {"size": [2], "shape": [2], "device": torch.device("cpu")} | dict.fromkeys(
    ("pin_memory", "memory_format", "generator")
)
