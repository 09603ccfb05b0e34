"""The calls that must not run twice: custom ops, collectives, users' Triton kernels, and draws.

Eager and the compiled code spell one such call differently: `all_reduce` becomes `all_reduce_`, and
a keyword becomes a position. `EffectCall` is the form in which the two can be paired.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ..base.errors import reraise_interrupt
from ..base.skips import Reason, Skip
from . import ops
from .graph_trace import Form, NameRef, Step, overlaps
from .recorder import ThreadLocalFakeMode

TRITON = "triton::"
WAIT = "_c10d_functional::wait_tensor"

# The namespaces of collectives, as `name_of` gives them.
_COLLECTIVE = ops.names("c10d c10d_functional _c10d_functional symm_mem _dtensor fsdp")
# These draws overwrite their first argument, or only take its shape.
_FILLS = ops.names("uniform normal exponential cauchy geometric log_normal random")


class EffectCall(NamedTuple):
    """One call that must not run twice, in the form in which eager's and the wrapper's agree."""

    name: str  # such as "mylib::rope", the same for in-place and `out=` variants
    operands: list[Tensor]
    scalars: dict[str, Any]  # the arguments that are numbers or text
    written: list[Tensor]

    @property
    def overlaps(self) -> frozenset[tuple[int, int]]:
        """The pairs of operands that share an element."""
        pairs = overlaps({str(at): tensor for at, tensor in enumerate(self.operands)})
        return frozenset((int(first), int(second)) for first, second in pairs)

    @classmethod
    def of(cls, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> EffectCall:
        name = name_of(op)
        formals = (formal.name for formal in op._schema.arguments if not formal.is_out)
        named = {formal: ops.argument(op, args, kwargs, formal) for formal in formals}
        if op.namespace == "aten" and name.removeprefix("aten::") in _FILLS:
            named.pop("self", None)
        scalars = {k: v for k, v in named.items() if isinstance(v, (int, float, str))}
        return cls(name, ops.tensors_in(named), scalars, ops.written_tensors(op, args, kwargs))

    @classmethod
    def of_triton(cls, kernel: Any, arguments: Sequence[Any]) -> EffectCall:
        """`arguments` are in the order of the kernel's parameters. It may write to any tensor."""
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        tensors = ops.tensors_in(arguments)
        return cls(TRITON + kernel.__name__, tensors, {}, tensors)


def name_of(op: Any) -> str:
    namespace = op.namespace.removesuffix("_autograd")
    name = ops.base_name(op)
    if namespace == "aten":
        name = name.removesuffix("_functional")
    return f"{namespace}::{name}"


def is_effect(op: Any) -> bool:
    """Whether some call of this op is one. Attention, for one, draws only with dropout."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace == "inductor":
        return False
    return ops.is_custom(op) or ops.has_tag(op, torch.Tag.nondeterministic_seeded)


def is_collective(name: str) -> bool:
    return name.partition("::")[0] in _COLLECTIVE


def blank(form: Form, mode: ThreadLocalFakeMode | None) -> Tensor:
    """Zeros that stand in for a result. They are fake in a fake run."""
    with mode or contextlib.nullcontext():
        return form.empty().zero_()


def blank_result(op: Any, args: Any, kwargs: Any, mode: ThreadLocalFakeMode | None) -> Any:
    """The op's result, from its fake implementation, with a `blank` for each new tensor."""
    faking = mode or ThreadLocalFakeMode(allow_non_fake_inputs=True)
    originals: dict[int, Tensor] = {}

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        made = value if isinstance(value, FakeTensor) else faking.from_tensor(value.detach())
        originals[id(made)] = value
        return made

    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            return originals[id(value)] if id(value) in originals else blank(Form.of(value), mode)
        # A plain number from one of torch's own ops follows from sizes, as flash attention's do.
        if value is not None and (ops.is_custom(op) or not isinstance(value, int)):
            raise Skip(Reason.GRAPH_EFFECTS, f"{op}, which returns a number")
        return value

    args, kwargs = ops.map_leaves((args, kwargs), fake)
    try:
        with faking:
            result = op(*args, **kwargs)
    except RuntimeError as error:
        reraise_interrupt(error)
        raise Skip(Reason.GRAPH_EFFECTS, f"{op}, whose result's size depends on data") from None
    return ops.map_leaves(result, stand_in)


def runner(op: Any, args: Any, kwargs: Any, call: EffectCall) -> Callable[..., list[Tensor]] | None:
    """Makes the call on other operands, and holds none of these. None if it may never be made."""
    refs = {id(tensor): NameRef(at) for at, tensor in enumerate(call.operands)}
    has_out = any(id(tensor) not in refs for tensor in ops.tensors_in((args, kwargs)))
    if has_out or is_collective(call.name) or not ops.is_custom(op):
        return None
    step = Step(op, *ops.map_leaves((args, kwargs), lambda leaf: refs.get(id(leaf), leaf)))

    def run(operands: list[Tensor]) -> list[Tensor]:
        args, kwargs = step.bind(dict(enumerate(operands)))
        return ops.results_of(op(*args, **kwargs), ops.written_tensors(op, args, kwargs))

    return run


def triton_call(keywords: Mapping[str, Any], is_only_read: Callable[[Tensor], bool]) -> EffectCall:
    """From the keywords of `triton_kernel_wrapper_mutation`, by which a graph calls a kernel."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel: Any = kernel_side_table.get_kernel(keywords["kernel_idx"])
    call = EffectCall.of_triton(kernel, [keywords["kwargs"].get(name) for name in kernel.arg_names])
    return call._replace(written=[tensor for tensor in call.written if not is_only_read(tensor)])


def triton_op_body(op: Any) -> Any:
    """The Python function behind a `torch.library.triton_op`, which the compiler traces into."""
    if op.name() not in getattr(torch._library.triton, "triton_ops_to_kernels", ()):
        return None
    return torch._library.custom_ops._maybe_get_opdef(op)._init_fn  # type: ignore[union-attr]
