"""The calls that must not run twice: custom ops, collectives, users' Triton kernels, and draws.

Eager and the compiled code spell one such call differently: `all_reduce` becomes `all_reduce_`, and
a keyword becomes a position. `EffectCall` is the form in which the two can be paired.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ..base.errors import reraise_interrupt
from ..base.skips import Reason, Skip
from . import ops
from .graph_trace import Form, overlaps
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
        named = {
            p.name: ops.argument(op, args, kwargs, p.name)
            for p in op._schema.arguments
            if not p.is_out
        }
        if op.namespace == "aten" and name.removeprefix("aten::") in _FILLS:
            named.pop("self", None)
        scalars = {k: v for k, v in named.items() if isinstance(v, (int, float, str))}
        operands = list(ops.tensors_in(list(named.values())))
        return cls(name, operands, scalars, ops.written_tensors(op, args, kwargs))

    @classmethod
    def of_triton(cls, kernel: Any, arguments: Sequence[Any]) -> EffectCall:
        """`arguments` are in the order of the kernel's parameters. It may write to any tensor."""
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        tensors = list(ops.tensors_in(arguments))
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


def fake_result(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mode: ThreadLocalFakeMode | None
) -> Any:
    """The op's result, from its fake implementation, with a `Form` for each new tensor."""
    mode = mode or ThreadLocalFakeMode(allow_non_fake_inputs=True)
    originals: dict[int, Tensor] = {}

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        made = value if isinstance(value, FakeTensor) else mode.from_tensor(value.detach())
        originals[id(made)] = value
        return made

    def form(value: Any) -> Any:
        if isinstance(value, Tensor):
            return originals[id(value)] if id(value) in originals else Form.of(value)
        # A plain number from one of torch's own ops follows from sizes, as flash attention's do.
        if value is not None and (ops.is_custom(op) or not isinstance(value, int)):
            raise Skip(Reason.GRAPH_EFFECTS, f"{op}, which returns a number")
        return value

    given = ops.map_leaves((tuple(args), dict(kwargs)), fake)
    try:
        with mode:
            result = op(*given[0], **given[1])
    except RuntimeError as error:
        reraise_interrupt(error)
        raise Skip(Reason.GRAPH_EFFECTS, f"{op}, whose result's size depends on data") from None
    return ops.map_leaves(result, form)


def runner(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], call: EffectCall
) -> Callable[[list[Tensor]], list[Tensor]] | None:
    """Makes the call on other operands, and holds none of these. None if it may never be made."""
    given = list(ops.tensors_in(ops.leaves((args, dict(kwargs)))))
    positions = {id(tensor): at for at, tensor in enumerate(call.operands)}
    if (
        is_collective(call.name)
        or not ops.is_custom(op)
        or any(id(t) not in positions for t in given)
    ):
        return None
    template = ops.map_leaves(
        (tuple(args), dict(kwargs)),
        lambda leaf: _Operand(positions[id(leaf)]) if isinstance(leaf, Tensor) else leaf,
    )

    def run(operands: list[Tensor]) -> list[Tensor]:
        own = ops.map_leaves(template, lambda x: operands[x] if type(x) is _Operand else x)
        return ops.results_of(op(*own[0], **own[1]), ops.written_tensors(op, *own))

    return run


class _Operand(int):
    """The position of an operand, in place of its tensor."""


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
