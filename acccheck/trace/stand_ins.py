"""Records a graph that draws random numbers or has effects, and does neither."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..base.skips import Reason, Skip
from . import draws, effects, ops
from .effects import EffectCall
from .graph_recorder import TraceRecorder, WritesBorrowed
from .graph_trace import Effect, Form
from .ops import map_leaves
from .recorder import OpCall

aten = torch.ops.aten


class StandInRecorder(TraceRecorder):
    """Notes each draw, and each op that must not run a second time, as an `Effect` of the trace.

    The run goes on with constant stand-ins for the results. Whatever depends on those is marked as
    `random`, and means nothing until the whole-graph check serves the real ones.
    """

    _seeds = 0
    _state: int | None = None  # of the generator, under a checkpoint

    def _enter_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name() in ("run_and_save_rng_state", "run_with_rng_state"):
            return self._with_rng_state(op.name() == "run_with_rng_state", list(args), kwargs)
        if op.name() == "triton_kernel_wrapper_mutation":
            return self._leave_out(effects.triton_call(kwargs, self._is_borrowed), [], None)
        return super()._enter_higher_order(op, args, kwargs)

    def _without_effect(self, op: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """What stands in for the result of a draw or an effect. None for an ordinary op."""
        if op.namespace == "prims":
            return self._inductor_draw(ops.base_name(op), op, args, kwargs)
        if ops.is_composite(op) or not (ops.is_custom(op) or ops.draws(op, args, kwargs)):
            return None
        if effects.name_of(op) == effects.WAIT:
            return (args[0],)
        if not ops.is_custom(op):
            with self:
                if (result := draws.in_plain_ops(op, args, kwargs, self._draw)) is not None:
                    return (result,)
        elif body := effects.triton_op_body(op):
            with self:
                return (body(*args, **kwargs),)
        elif self._may_run(op):
            return None
        elif op.namespace == "inductor":
            raise Skip(Reason.GRAPH_EFFECTS, op)
        result = map_leaves(effects.fake_result(op, args, kwargs, self._fake_mode), self._blank)
        call = EffectCall.of(op, args, kwargs)
        fresh = ops.results_of(result, call.written)[: -len(call.written) or None]
        self._leave_out(call, fresh, effects.runner(op, args, kwargs, call))
        return (result,)

    def _inductor_draw(self, name: str, op: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """Inductor's seeds are numbered, so that a draw that is repeated can be recognised."""
        if name in ("inductor_seeds", "inductor_seed"):
            count = args[0] if name.endswith("s") else 1
            self._seeds += count
            seeds = torch.arange(self._seeds - count, self._seeds, device=args[-1])
            return (seeds if name.endswith("s") else seeds[0],)
        if name not in ("inductor_random", "inductor_randint"):
            return None
        size, seed, kind = (ops.argument(op, args, kwargs, n) for n in ("size", "seed", "mode"))
        bounds = {} if kind else {"low": args[0], "high": args[1]}
        like = torch.empty(size, device=seed.device)
        return (self._draw(kind or draws.INTEGER, like, seed=int(seed.flatten()[0]), **bounds),)

    def _draw(self, kind: str, like: Tensor, /, seed: int | None = None, **scalars: Any) -> Tensor:
        dtype = torch.int64 if kind == draws.INTEGER else torch.float32
        with _disable_current_modes():
            layout = torch.empty_strided(like.shape, like.stride(), device="meta")
            form = Form(tuple(like.shape), torch.empty_like(layout).stride(), dtype, like.device)
            numbers = self._blank(form)
            if self._fake_mode is None:
                numbers.fill_(scalars.get("low", 0.5))
        self._leave_out(EffectCall(kind, [], scalars, []), [numbers], None, self._state or seed)
        return numbers

    def _blank(self, value: Any) -> Any:
        if not isinstance(value, Form):
            return value
        with self._fake_mode or contextlib.nullcontext():
            return value.empty().zero_()

    def _leave_out(
        self, call: EffectCall, fresh: Sequence[Tensor], run: Any, seed: int | None = None
    ) -> None:
        """Notes an effect. What it would write is copied into place by steps of the trace."""
        if any(self._is_borrowed(t) and not self._fake_mode for t in call.written):
            raise WritesBorrowed
        operands = tuple(map(self._name_of, call.operands))
        contents = [self._blank(Form.dense(tensor)) for tensor in call.written]
        stem = call.name.rpartition(":")[2].strip("_")
        names = tuple(self._fresh(stem) for _ in (*fresh, *contents))
        for name, tensor in zip(names, (*fresh, *contents), strict=True):
            self._bind(tensor, name).random = True
        written = tuple(
            at for at, t in enumerate(call.operands) if any(t is w for w in call.written)
        )
        node, origin = self._place()
        effect = call.name, operands, call.scalars, names, len(self._steps), origin
        self._effects.append(Effect(*effect, node, seed, written, call.overlaps, run))
        for tensor, content in zip(call.written, contents, strict=True):
            self.record(OpCall(aten.copy_.default, (tensor, content), {}, [tensor], draws=False))

    def _with_rng_state(self, is_repeat: bool, args: list[Any], kwargs: Any) -> Any:
        """A checkpoint saves the generator's state to repeat a draw. Here a number does."""
        self._seeds += 1
        state = args.pop(0) if is_repeat else torch.tensor(-self._seeds, device="cpu")
        self._state = int(state)
        try:
            with self:
                result = args[0](*args[1:], **kwargs)
        finally:
            self._state = None
        return result if is_repeat else (state, result)

    def _is_borrowed(self, tensor: Tensor) -> bool:
        """Triton does not say what a kernel writes, so such an input is taken to be only read."""
        return self._memory[self._name_of(tensor)] in self._borrowed
