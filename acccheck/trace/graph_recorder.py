"""Runs a function on copies of its arguments, and writes down its ATen ops as a `Trace`.

`TraceRecorder` runs every op. `StandInRecorder` is for a graph that draws random numbers or has
effects, beside the user's job: it does neither, and goes on with stand-ins for their results.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import keyword
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from ..base.comparing import any_set
from ..base.copies import copy_values, description, has_memory
from ..base.errors import reraise_interrupt
from ..base.skips import Reason, Skip, reason_for
from . import asserts, draws, effects, ops
from .draws import Draw
from .effects import EffectCall
from .graph_trace import Effect, Form, GraphOutputs, NameRef, Origin, Trace, TraceStep
from .ops import leaves, map_leaves
from .plain_ops import CONTROL
from .recorder import OpCall, Recorder, ThreadLocalFakeMode

aten = torch.ops.aten

# These change no value, and the real call makes them too. An assert would be fatal on a GPU.
_LEFT_OUT = ("aten::_assert_async", "aten::_print", "aten::record_stream", "print")
_IMPURE_HIGHER_ORDER = ops.names(
    """triton_kernel_wrapper_mutation run_and_save_rng_state run_with_rng_state
    graphsafe_run_with_rng_state call_torchbind invoke_leaf_function"""
)
# A tensor is known by its memory and layout, so these make nothing new.
_NO_STEP = ("aten::detach", "aten::detach_", "aten::alias", "aten::lift_fresh", "aten::set_")
# Names that the source of a trace has another use for.
_RESERVED = ("torch", "aten", "prims", "inf", "nan", "device", "complex", "graph", "_")


@dataclass(frozen=True)
class Run:
    """One eager run of a function: the trace of its ops, and the values that it gave."""

    trace: Trace
    outcome: GraphOutputs
    random: frozenset[str]  # the labels of values that depend on random numbers
    elements: int  # computed by all steps together
    error: str | None = None  # what it raised; the trace then ends with the op that did
    op_raised: bool = False  # whether that came from an op's own kernel
    is_fake: bool = False  # whether the tensors of the outcome have no data

    @property
    def is_rejected(self) -> bool:
        """Whether eager refuses these very inputs, and no stand-in had a part in that."""
        return self.op_raised and not (self.is_fake or self.trace.steps[-1].random)


class WritesBorrowed(Exception):
    """The function was about to write to an argument that is not a copy."""


def record(
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    arguments: Mapping[str, Any],
    *,
    borrowed: Collection[str] = (),
    max_bytes: int = 4 << 30,
    custom_ops: bool = False,
    kind: type[TraceRecorder] | None = None,
    fake: bool = False,
) -> Run:
    """`function` maps arguments by name to values by label. No random generator advances.

    The `borrowed` arguments are copied only if the function turns out to write to one.
    `custom_ops` is for a user who has asked for the model to be run more than once. `kind` is a
    subclass of the recorder. A `fake` run computes nothing and takes no memory, and has an error if
    the function needs its data.
    """
    make = kind or TraceRecorder
    if fake:
        mode = ThreadLocalFakeMode(allow_non_fake_inputs=True)
        tensors = {k: v.detach() for k, v in arguments.items() if isinstance(v, Tensor)}
        working = {**arguments, **{k: mode.from_tensor(v) for k, v in tensors.items()}}
        recorder = make(working, borrowed, 0, mode)
        recorder.scalars = {k: v for k, v in tensors.items() if not v.dim()}
    else:
        names = [name for name in arguments if name not in borrowed]
        if bytes_of([arguments[name] for name in names]) > max_bytes:
            raise Skip(Reason.GRAPH_MEMORY)
        copies = copy_values([arguments[name] for name in names], margin=None)
        working = {**arguments, **dict(zip(names, copies, strict=True))}
        recorder = make(working, borrowed, max_bytes - bytes_of(copies))
    recorder.custom_ops = custom_ops
    try:
        with recorder:
            values = function(working)
    except WritesBorrowed:
        return record(function, arguments, max_bytes=max_bytes, custom_ops=custom_ops, kind=kind)
    except Exception as error:
        reraise_interrupt(error)
        if isinstance(error, Skip) or reason_for(error).kind is Reason.MEMORY:
            raise
        return recorder.finish(GraphOutputs({}), error_text(error))
    return recorder.finish(GraphOutputs.of(values))


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:300]}"


def active_recorder() -> TraceRecorder | None:
    modes = _get_current_dispatch_mode_stack()
    return next((mode for mode in reversed(modes) if isinstance(mode, TraceRecorder)), None)


def bytes_of(values: Collection[Any]) -> int:
    storages = {_identity(v): v.untyped_storage().nbytes() for v in values if has_memory(v)}
    return sum(storages.values())


@dataclass
class _Storage:
    number: int
    size: int
    views: dict[Any, str] = field(default_factory=dict)  # from layout to name
    random: bool = False
    borrowed: bool = False
    watch: Any = None  # forgets the storage when it is freed


class TraceRecorder(Recorder):
    """Makes a `Trace`, in which each step also names the FX node that it came from.

    Unlike a kernel's reference, a whole graph can do more than compute. Control flow is unrolled,
    and a tensor subclass is left to turn its ops into plain ones. An op that may have a side effect
    must not run a second time, and raises `Skip`; `StandInRecorder` goes on without it.
    """

    custom_ops = False  # whether they may run

    def __init__(
        self,
        inputs: Mapping[str, Any],
        borrowed: Collection[str],
        max_bytes: int,
        fake_mode: ThreadLocalFakeMode | None = None,
    ) -> None:
        super().__init__()
        self.scalars: dict[str, Tensor] = {}  # the real 0-d inputs of a fake run, for `item()`
        self._fake_mode = fake_mode
        self._effects: list[Effect] = []
        self._forms: dict[str, Form] = {}
        self._guessed_from: int | None = None
        self._op_raised = False
        self.node, self.origin = "", Origin()
        # On a GPU a checkpoint repeats a draw by giving it the input `fwd_rng_state_N`, and then
        # `bwd_rng_state_N`. This is the name of the present node's, without the direction.
        self.generator = ""
        self._generator_states: dict[str, int] = {}
        # From the sequence number of an autograd node to what made it.
        self.made_by: dict[int, Origin] = {}
        self._steps: list[TraceStep] = []
        self._constants: dict[str, Tensor] = {}
        self._memory: dict[str, int] = {}
        self._storages: dict[int, _Storage] = {}
        self._floats: dict[float, str] = {}  # read by item()
        self._numbers = itertools.count()
        self._stems: Counter[str] = Counter()
        self._elements = 0
        self._bytes_left = max_bytes
        self._inputs = tuple(name for name, value in inputs.items() if isinstance(value, Tensor))
        self._taken = {*inputs, *_RESERVED, *keyword.kwlist}
        for name in self._inputs:
            storage = self._bind(inputs[name], name, counted=False)
            storage.borrowed |= name in borrowed and fake_mode is None
        self._borrowed = {self._memory[name] for name in borrowed if name in self._inputs}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._enter_higher_order(op, args, kwargs)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # DTensor works out the shape of a result
        if any(kind is not FakeTensor and _has_own_dispatch(kind) for kind in types):
            tensors = ops.tensors_in(args)
            if ops.draws(op, args, kwargs) and not all(tensor.is_cpu for tensor in tensors):
                # DTensor would move the device's real generator.
                raise Skip(Reason.GRAPH_EFFECTS, f"{op} on a tensor subclass")
            return NotImplemented
        name = op._schema.name
        # A sparse tensor has no one memory to be known by, so its `detach` is a step.
        if op.namespace in ("profiler", "prim") or (name in _NO_STEP and _is_dense(args[0])):
            return op(*args, **kwargs)
        if name in _LEFT_OUT:
            return None
        if (result := self._without_effect(op, args, kwargs)) is not None:
            return result[0]
        if ops.is_custom(op) and not (ops.is_composite(op) or self._may_run(op)):
            raise Skip(Reason.GRAPH_EFFECTS, op)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def record(self, call: OpCall) -> Any:
        op, args, kwargs = call.op, call.args, call.kwargs
        referred = map_leaves(tuple(args), self._refer), map_leaves(kwargs, self._refer)
        given = leaves((args, kwargs))
        # An in-place view is recorded as a view. That leaves `resize_`, which counts as a write.
        written = call.written or ops.written_tensors(_out_of_place(op), args, kwargs, layouts=True)
        if any(self._storages[_identity(tensor)].borrowed for tensor in written):
            raise WritesBorrowed
        if call.draws and any(isinstance(value, torch.Generator) for value in given):
            raise Skip(Reason.GRAPH_EFFECTS, f"{op} with a generator of its own")
        writes = tuple(map(self._name_of, written))
        step = functools.partial(TraceStep, _out_of_place(op), *referred)
        random = call.draws or self._guessed_from is not None or any(map(self._is_random, given))
        try:
            result = self._on_stand_ins(call) if random else self.execute(call)
        except Exception:
            self._end_with(op, args, kwargs, writes, random)
            raise
        if casts := ops.implied_casts(op, args, kwargs, result):
            with self:
                args = [a.to(casts[at]) if at in casts else a for at, a in enumerate(args)]
            return self.record(call._replace(args=args))
        referred[1].update(ops.implied_keywords(op, args, kwargs, result))
        if not op._schema.returns:
            # Foreach and fused optimizer ops bump version counters in their kernels, which has no
            # effect under a dispatch mode. Autograd would miss that a view's history has changed.
            torch.autograd.graph.increment_version(written)
        results = tuple(self._result(_out_of_place(op), value, random) for value in leaves(result))
        for tensor in written if random else ():
            self._storages[_identity(tensor)].random = True
        is_sized = kwargs.get("output_size") is not None  # as `repeat_interleave` can be
        if random and self._guessed_from is None and ops.depends_on_data(op, args) and not is_sized:
            self._guessed_from = len(self._steps)
        self._steps.append(step(results, writes, *self._place(), random))
        if self._bytes_left < 0:
            raise Skip(Reason.GRAPH_MEMORY)
        return result

    def execute(self, call: OpCall) -> Any:
        """A bad index raises at once, as it does on a CPU, so that the trace ends with its op."""
        if self._fake_mode and not _is_on_constants(call):
            if call.op is aten._local_scalar_dense.default and not self._was_written(call.args[0]):
                return self.scalars.get(self._name_of(call.args[0]), call.args[0]).item()
            with self._fake_mode:
                return call.op(*call.args, **call.kwargs)
        result = super().execute(call)
        alarms, self.alarms = self.alarms, []
        if any_set(alarms):
            asserts.reject(call.op, call.args, call.kwargs)
        return result.zero_() if ops.is_uninitialized(call.op) else result

    def _on_stand_ins(self, call: OpCall) -> Any:
        """Stand-ins mean nothing, so an op that refuses them gives a blank of the right form.

        `cholesky`, for one, refuses zeros. The real values are tried when they are served.
        """
        try:
            return self.execute(call)
        except (RuntimeError, IndexError) as error:
            reraise_interrupt(error)
            if self._fake_mode or reason_for(error).kind is Reason.MEMORY:
                raise
        forms = effects.fake_result(call.op, call.args, call.kwargs, None)
        return map_leaves(forms, lambda f: f.empty().zero_() if isinstance(f, Form) else f)

    def _end_with(
        self, op: Any, args: Any, kwargs: Any, writes: tuple[str, ...] = (), random: bool = False
    ) -> None:
        """Notes the call that has raised, as the last step of the trace."""
        args, kwargs = map_leaves((tuple(args), kwargs), self._refer)
        step = TraceStep(_out_of_place(op), args, kwargs, (), writes, *self._place(), random)
        self._steps.append(step)
        self._op_raised = True

    def finish(self, outcome: GraphOutputs, error: str | None = None) -> Run:
        outputs = {label: self._name_of(value) for label, value in outcome.values.items()}
        random = frozenset(
            label
            for label, value in outcome.values.items()
            if self._storages[_identity(value)].random
            or (self._guessed_from is not None and outputs[label] not in self._inputs)
        )
        trace = Trace(
            *(self._inputs, tuple(self._steps), outputs, self._memory, self._constants),
            *(tuple(self._effects), self._forms, self._guessed_from),
        )
        self._storages.clear()
        is_fake = self._fake_mode is not None
        return Run(trace, outcome, random, self._elements, error, self._op_raised, is_fake)

    def _without_effect(self, op: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
        """A subclass may give a result here, in a tuple, in place of running the op."""
        return None

    def _may_run(self, op: Any) -> bool:
        return self.custom_ops and not effects.is_collective(effects.name_of(op))

    def _was_written(self, tensor: Tensor) -> bool:
        number = self._memory[self._name_of(tensor)]
        return any(self._memory[name] == number for step in self._steps for name in step.writes)

    def _enter_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name() in _LEFT_OUT:
            return None
        if op.name() in _IMPURE_HIGHER_ORDER:
            raise Skip(Reason.GRAPH_EFFECTS, op.name())
        own = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        dense = CONTROL.get(op.name(), own)
        if dense is None:
            raise Skip(Reason.NO_REFERENCE, op.name())
        with self:
            return dense(*args, **kwargs)

    def _place(self) -> tuple[str, Origin]:
        if not self.node and (function := torch._C._current_autograd_node()) is not None:
            forward = self.made_by.get(function._sequence_nr(), Origin())
            return function.name(), Origin(forward.node, forward.source, backward=True)
        return self.node, self.origin

    def _result(self, op: Any, value: Any, random: bool) -> str | None:
        if not isinstance(value, (Tensor, float)):
            return None
        name = self._fresh(op.overloadpacket.__name__.strip("_"))
        if isinstance(value, float):
            self._memory[name] = next(self._numbers)
            # A whole number is too likely to be some literal as well.
            if not value.is_integer():
                self._floats[value] = name
        else:
            self._bind(value, name).random |= random
            self._elements += 0 if op.is_view else value.numel()
        return name

    def _refer(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return NameRef(self._name_of(value))
        if isinstance(value, float) and (name := self._floats.get(value)):
            return NameRef(name)
        return value

    def _is_random(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._storages[_identity(value)].random

    def _name_of(self, tensor: Tensor) -> str:
        storage = self._storages.get(_identity(tensor))
        if storage is None:
            name = self._fresh("constant")
            self._bind(tensor, name)
            self._constants[name] = copy_values([tensor], margin=None)[0]
            return name
        return storage.views.get(_layout(tensor)) or self._unseen_view(tensor, storage)

    def _unseen_view(self, tensor: Tensor, storage: _Storage) -> str:
        """One that no op was seen to make, as by `set_`."""
        (dtype, *_), name = next(iter(storage.views.items()))
        steps: list[tuple[Any, tuple[Any, ...]]] = []
        if dtype != tensor.dtype:
            steps += [(aten.as_strided.default, ([0], [1], 0)), (aten.view.dtype, (tensor.dtype,))]
        layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
        for op, args in (*steps, (aten.as_strided.default, layout)):
            base, name = name, self._fresh("view")
            self._memory[name] = storage.number
            step = TraceStep(
                op, (NameRef(base), *args), {}, (name,), (), *self._place(), storage.random
            )
            self._steps.append(step)
        self._bind(tensor, name)
        return name

    def _bind(self, tensor: Tensor, name: str, *, counted: bool = True) -> _Storage:
        identity = _identity(tensor)
        if identity not in self._storages:
            owner = tensor.untyped_storage() if has_memory(tensor) else tensor
            counted = counted and not (self._fake_mode or isinstance(owner, Tensor))
            size = owner.nbytes() if counted else 0  # type: ignore[operator]
            watch = weakref.ref(owner, lambda _: self._forget(identity))
            self._storages[identity] = _Storage(next(self._numbers), size, watch=watch)
            self._bytes_left -= size
        storage = self._storages[identity]
        storage.views[_layout(tensor)] = name
        self._forms[name] = Form.of(tensor)
        self._memory[name] = storage.number
        return storage

    def _forget(self, identity: int) -> None:
        if storage := self._storages.pop(identity, None):
            self._bytes_left += storage.size

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._stems[stem] += 1
            name = f"{stem}_{self._stems[stem]}"
        self._taken.add(name)
        return name


def _is_on_constants(call: OpCall) -> bool:
    """A fake run still computes these, such as the lookup of a seed, since their values matter."""
    tensors = list(ops.tensors_in(leaves((call.args, dict(call.kwargs)))))
    is_real = bool(tensors) and not any(isinstance(tensor, FakeTensor) for tensor in tensors)
    return is_real and (call.op.is_view or call.op is aten.clone.default) and not call.written


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if has_memory(tensor) else id(tensor)


def _layout(tensor: Tensor) -> object:
    if not has_memory(tensor):
        return None
    return *description(tensor).values(), tensor.storage_offset()


@functools.cache
def _out_of_place(op: Any) -> Any:
    """The view that an op such as `t_` amounts to: a trace's tensors keep their layouts."""
    if torch.Tag.inplace_view not in op.tags or ops.base_name(op) in ("resize", "resize_as"):
        return op
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))
    return packet.int if packet is aten.transpose else getattr(packet, op._overloadname)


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
        if name in ("inductor_seed", "inductor_seeds"):
            numbers = self._next_seeds(args[0] if name == "inductor_seeds" else 1)
            seeds = torch.arange(numbers.start, numbers.stop, device=args[-1])
            return seeds if name == "inductor_seeds" else seeds[0]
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
