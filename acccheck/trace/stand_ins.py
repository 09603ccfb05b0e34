"""Records a graph that draws random numbers or has effects, and does neither."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..base.skips import Reason, Skip
from . import draws, effects, ops
from .draws import Draw
from .effects import EffectCall
from .graph_recorder import TraceRecorder, WritesBorrowed
from .graph_trace import Effect, Form
from .ops import map_leaves
from .recorder import OpCall

aten = torch.ops.aten

_INDUCTOR_DRAWS = ops.names("inductor_seed inductor_seeds inductor_random inductor_randint")


class StandInRecorder(TraceRecorder):
    """Notes each draw, and each op that must not run a second time, as an `Effect` of the trace.

    The run goes on with constant stand-ins for the results. Whatever depends on those is marked as
    `random`, and means nothing until the whole-graph check serves the real ones.
    """

    _seeds = 0  # the state of a pretended generator, which gives each draw the next number

    def _enter_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name() in ("run_and_save_rng_state", "run_with_rng_state"):
            return self._with_rng_state(op.name() == "run_with_rng_state", list(args), kwargs)
        if op.name() == "graphsafe_run_with_rng_state" and self.generator:
            state = self._generator_states.setdefault(self.generator, self._seeds)
            keywords = {name: value for name, value in kwargs.items() if name != "rng_state"}
            return self._with_rng_state(True, [state, *args], keywords)
        if op.name() == "triton_kernel_wrapper_mutation":
            return self._leave_out(effects.triton_call(kwargs, self._is_borrowed), [])
        return super()._enter_higher_order(op, args, kwargs)

    def _without_effect(self, op: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """What stands in for the result of a draw or an effect. None for an ordinary op."""
        if op.namespace == "prims" and (name := ops.base_name(op)) in _INDUCTOR_DRAWS:
            return (self._inductor_draw(name, op, args, kwargs),)
        if ops.is_composite(op) or not (ops.is_custom(op) or ops.draws(op, args, kwargs)):
            return None
        if effects.name_of(op) == effects.WAIT:
            return (args[0],)
        seed = None
        if not ops.is_custom(op):
            if Draw.of(op, args, kwargs):
                return (self._in_plain_ops(op, args, kwargs),)
            if op.namespace == "prims":
                return None
            seed = self._next_seeds(1)[0]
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
        self._leave_out(call, fresh, run=effects.runner(op, args, kwargs, call), seed=seed)
        return (result,)

    def _in_plain_ops(self, op: Any, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            trial = draws.trial(op, args, kwargs)
            try:
                trial()
            except RuntimeError:
                self._end_with(op, args, kwargs)
                raise

        def drawer(draw: Draw, like: Tensor) -> list[Tensor]:
            return self._draw(draw, like, self._next_seeds(1)[0], trial)

        with self:
            return draws.in_plain_ops(op, args, kwargs, drawer)

    def _inductor_draw(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor:
        if name.startswith("inductor_seed"):
            numbers = self._next_seeds(args[0] if name.endswith("s") else 1)
            seeds = torch.arange(numbers.start, numbers.stop, device=args[-1])
            return seeds if name.endswith("s") else seeds[0]
        size, seed, kind = (ops.argument(op, args, kwargs, n) for n in ("size", "seed", "mode"))
        kind, bounds = (kind, {}) if kind else (draws.INTEGER, {"low": args[0], "high": args[1]})
        like = torch.empty(size, dtype=torch.float32, device=seed.device)
        return self._draw(Draw(kind, kind, bounds, {}), like, int(seed.flatten()[0]))[0]

    def _next_seeds(self, count: int) -> range:
        self._seeds += count
        return range(self._seeds - count, self._seeds)

    def _draw(self, draw: Draw, like: Tensor, seed: int, trial: Any = None) -> list[Tensor]:
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        with _disable_current_modes():
            layout = torch.empty_strided(like.shape, like.stride(), device="meta")
            form = Form(
                tuple(like.shape), torch.empty_like(layout).stride(), like.dtype, like.device
            )
            forms = [replace(form, dtype=torch.int64 if draw.kind == draws.INTEGER else dtype)]
            forms += [form, Form((), (), torch.bool, like.device)] if draw.has_formula else []
            results = [self._blank(own) for own in forms]
            if self._fake_mode is None:
                results[0].fill_(draw.scalars.get("low", 0.5))
        call = EffectCall(draw.kind, list(draw.tensors.values()), draw.scalars, [])
        formula = draw.name if draw.has_formula else ""
        self._leave_out(call, results, seed=seed, formula=formula, trial=trial)
        return results

    def _blank(self, value: Any) -> Any:
        if not isinstance(value, Form):
            return value
        with self._fake_mode or contextlib.nullcontext():
            return value.empty().zero_()

    def _leave_out(self, call: EffectCall, fresh: Sequence[Tensor], **details: Any) -> None:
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
        self._effects.append(
            Effect(*effect, node, written=written, overlaps=call.overlaps, **details)
        )
        for tensor, content in zip(call.written, contents, strict=True):
            self.record(OpCall(aten.copy_.default, (tensor, content), {}, [tensor], draws=False))

    def _with_rng_state(self, is_repeat: bool, args: list[Any], kwargs: Any) -> Any:
        """A checkpoint saves the generator's state to repeat a draw. Here a number does."""
        state = args.pop(0) if is_repeat else torch.tensor(self._seeds, device="cpu")
        before, self._seeds = self._seeds, int(state)
        with self:
            result = args[0](*args[1:], **kwargs)
        self._seeds = max(before, self._seeds)
        return result if is_repeat else (state, result)

    def _is_borrowed(self, tensor: Tensor) -> bool:
        """Triton does not say what a kernel writes, so such an input is taken to be only read."""
        return self._memory[self._name_of(tensor)] in self._borrowed
