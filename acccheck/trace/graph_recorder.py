"""Runs a function on copies of its arguments, and writes down its ATen ops as a `Trace`.

`TraceRecorder` runs every op. `StandInRecorder` is for a graph that draws random numbers or has
effects, beside the user's job: it does neither, and goes on with stand-ins for their results.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from ..base.copies import copy_values, has_memory
from ..base.errors import reraise_interrupt
from ..base.skips import Reason, Skip, reason_for
from . import asserts, draws, effects, ops
from .draws import Draw
from .effects import EffectCall
from .graph_trace import Effect, Form, GraphOutputs, NameRef, Origin, Trace, TraceStep
from .ops import leaves, map_leaves
from .plain_ops import CONTROL
from .recorder import Recorder, ThreadLocalFakeMode

aten = torch.ops.aten

# These change no value, and the real call makes them too. An assert would be fatal on a GPU.
_LEFT_OUT = ("aten::_assert_async", "aten::_print", "aten::record_stream", "print")
_IMPURE_HIGHER_ORDER = ops.names(
    """triton_kernel_wrapper_mutation run_and_save_rng_state run_with_rng_state
    graphsafe_run_with_rng_state call_torchbind invoke_leaf_function"""
)
# A tensor is known by its memory and layout, so these make nothing new.
_NO_STEP = ("aten::detach", "aten::detach_", "aten::alias", "aten::lift_fresh", "aten::set_")
_INDUCTOR_DRAWS = ops.names("inductor_seed inductor_seeds inductor_random inductor_randint")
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
    stand_ins: bool = False,
    fake: bool = False,
) -> Run:
    """`function` maps arguments by name to values by label. No random generator advances.

    The `borrowed` arguments are copied only if the function turns out to write to one.
    `custom_ops` is for a user who has asked for the model to be run more than once. `stand_ins`
    chooses the `StandInRecorder`. A `fake` run computes nothing and takes no memory, and has an
    error if the function needs its data.
    """
    kind = StandInRecorder if stand_ins else TraceRecorder
    with contextlib.suppress(WritesBorrowed):  # leaving it frees the tensors of the first attempt
        return kind(max_bytes, custom_ops, fake).run(function, arguments, borrowed)
    return kind(max_bytes, custom_ops, fake).run(function, arguments, ())


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:300]}"


def active_recorder() -> TraceRecorder | None:
    modes = _get_current_dispatch_mode_stack()
    return next((mode for mode in reversed(modes) if isinstance(mode, TraceRecorder)), None)


def bytes_of(values: Collection[Any]) -> int:
    storages = (value.untyped_storage() for value in values if has_memory(value))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


class TraceRecorder(Recorder):
    """Makes a `Trace`, in which each step also names the FX node that it came from.

    Unlike a kernel's reference, a whole graph can do more than compute. Control flow is unrolled,
    and a tensor subclass is left to turn its ops into plain ones. An op that may have a side effect
    must not run a second time, and raises `Skip`; `StandInRecorder` goes on without it.
    """

    def __init__(self, max_bytes: int, custom_ops: bool, fake: bool) -> None:
        super().__init__()
        self.custom_ops = custom_ops  # whether they may run
        self.node, self.origin = "", Origin()
        # On a GPU a checkpoint repeats a draw by giving it the input `fwd_rng_state_N`, and then
        # `bwd_rng_state_N`. This is the name of the present node's, without the direction.
        self.generator = ""
        # From the sequence number of an autograd node to what made it.
        self.made_by: dict[int, Origin] = {}
        self._fake_mode = ThreadLocalFakeMode(allow_non_fake_inputs=True) if fake else None
        self._steps: list[TraceStep] = []
        self._effects: list[Effect] = []
        self._constants: dict[str, Tensor] = {}
        self._memory: dict[str, int] = {}
        self._forms: dict[str, Form] = {}
        self._guessed_from: int | None = None
        self._first_names: dict[int, str] = {}  # by storage
        self._random: set[int] = set()  # storages
        self._borrowed: set[int] = set()  # storages
        self._scalars: dict[str, Tensor] = {}  # the real 0-d inputs of a fake run, for `item()`
        self._floats: dict[float, str] = {}  # read by `item()`
        self._stems: Counter[str] = Counter()
        self._taken = {*_RESERVED, *keyword.kwlist}
        self._elements, self._op_raised = 0, False
        # The size of each storage that is alive, and a bound on their sum.
        self._sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._bytes, self._max_bytes = 0, max_bytes

    def run(self, function: Any, arguments: Mapping[str, Any], borrowed: Collection[str]) -> Run:
        """As `record`, but it raises `WritesBorrowed`."""
        inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        if mode := self._fake_mode:
            self._scalars = {k: v.detach() for k, v in inputs.items() if not v.dim()}
            inputs = {name: mode.from_tensor(value.detach()) for name, value in inputs.items()}
        else:
            own = {name: value for name, value in inputs.items() if name not in borrowed}
            if bytes_of(own.values()) > self._max_bytes:
                raise Skip(Reason.GRAPH_MEMORY)
            inputs |= zip(own, copy_values([*own.values()], margin=None), strict=True)
        self._taken.update(arguments)
        self._borrowed = {self._remember(v, k) for k, v in inputs.items() if k in borrowed}
        for name, tensor in inputs.items():
            self._bind(tensor, name)
        try:
            values, message = self.call(function, {**arguments, **inputs}), None
        except Exception as error:
            reraise_interrupt(error)
            if isinstance(error, (Skip, WritesBorrowed)) or reason_for(error).kind is Reason.MEMORY:
                raise
            values, message = {}, error_text(error)
        return self._finish(tuple(inputs), GraphOutputs.of(values), message)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            return None if op.name() in _LEFT_OUT else self._enter_higher_order(op, args, kwargs)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # DTensor works out the shape of a result
        if any(map(_has_own_dispatch, types)):
            if ops.draws(op, args, kwargs) and not all(t.is_cpu for t in ops.tensors_in(args)):
                # DTensor would move the device's real generator.
                raise Skip(Reason.GRAPH_EFFECTS, f"{op} on a tensor subclass")
            return NotImplemented
        name = op._schema.name
        # A sparse tensor has no one memory to be known by, so its `detach` is a step.
        is_same = name in _NO_STEP and args[0].layout == torch.strided
        if is_same or op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        return None if name in _LEFT_OUT else super().__torch_dispatch__(op, types, args, kwargs)

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if ops.is_custom(op) and not self._may_run(op):
            raise Skip(Reason.GRAPH_EFFECTS, op)
        step, draws = self._step(op, args, kwargs), ops.draws(op, args, kwargs)
        # An in-place view is recorded as a view. That leaves `resize_`, which counts as a write.
        written = ops.written_tensors(step.op, args, kwargs, layouts=True)
        step.writes = tuple(map(self.name_of, written))
        if not self._fake_mode and any(map(self._is_borrowed, written)):
            raise WritesBorrowed
        if draws and any(isinstance(value, torch.Generator) for value in leaves((args, kwargs))):
            raise Skip(Reason.GRAPH_EFFECTS, f"{op} with a generator of its own")
        reads_random = not self._random.isdisjoint(map(self._memory.get, step.uses))
        step.random = draws or reads_random or self._guessed_from is not None
        execute = self._on_stand_ins if step.random else self._execute
        try:
            result = execute(op, args, kwargs)
        except Exception:
            self._end_with(step)
            raise
        if casts := ops.implied_casts(op, args, kwargs, result):
            with self:
                args = [a.to(casts[at]) if at in casts else a for at, a in enumerate(args)]
            return self.record(op, args, kwargs)
        step.kwargs.update(ops.implied_keywords(op, args, kwargs, result))
        if result is None:
            # Foreach and fused optimizer ops bump version counters in their kernels, which has no
            # effect under a dispatch mode. Autograd would miss that a view's history has changed.
            torch.autograd.graph.increment_version(written)
        step.results = tuple(self._result(step.op, value) for value in leaves(result))
        if step.random:
            self._random.update(self._memory[name] for name in step.results + step.writes if name)
            is_sized = kwargs.get("output_size") is not None  # as `repeat_interleave` can be
            if self._guessed_from is None and ops.depends_on_data(op, args) and not is_sized:
                self._guessed_from = len(self._steps)
        self._steps.append(step)
        if self._bytes > self._max_bytes:
            self._bytes = sum(self._sizes.values())
            if self._bytes > self._max_bytes:
                raise Skip(Reason.GRAPH_MEMORY)
        return result

    def _execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A bad index raises at once, as it does on a CPU, so that the trace ends with its op."""
        if self._fake_mode and not _is_on_constants(op, args):
            if op is aten._local_scalar_dense.default and not self._was_written(args[0]):
                return self._scalars.get(self.name_of(args[0]), args[0]).item()
            with self._fake_mode:
                return op(*args, **kwargs)
        asserts.require_valid(op, args, kwargs)
        result = self._draws.run(op, args, kwargs)
        return result.zero_() if ops.is_uninitialized(op) else result

    def _on_stand_ins(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Stand-ins mean nothing, so an op that refuses them gives a blank of the right form.

        `cholesky`, for one, refuses zeros. The real values are tried when they are served.
        """
        try:
            return self._execute(op, args, kwargs)
        except (RuntimeError, IndexError) as error:
            reraise_interrupt(error)
            if self._fake_mode or reason_for(error).kind is Reason.MEMORY:
                raise
        return effects.blank_result(op, args, kwargs, None)

    def _step(self, op: Any, args: Any, kwargs: Any) -> TraceStep:
        args, kwargs = map_leaves((tuple(args), kwargs), self._refer)
        return TraceStep(_out_of_place(op), args, kwargs, (), (), *self._place())

    def _end_with(self, step: TraceStep) -> None:
        """Notes the call that has raised, as the last step of the trace."""
        self._steps.append(step)
        self._op_raised = True

    def _finish(self, inputs: tuple[str, ...], outcome: GraphOutputs, error: str | None) -> Run:
        outputs = {label: self.name_of(value) for label, value in outcome.values.items()}
        is_guess = self._guessed_from is not None
        random = frozenset(
            label
            for label, name in outputs.items()
            if self._memory[name] in self._random or (is_guess and name not in inputs)
        )
        trace = Trace(
            inputs,
            tuple(self._steps),
            outputs,
            self._memory,
            self._constants,
            tuple(self._effects),
            self._forms,
            self._guessed_from,
        )
        is_fake = self._fake_mode is not None
        return Run(trace, outcome, random, self._elements, error, self._op_raised, is_fake)

    def _may_run(self, op: Any) -> bool:
        return self.custom_ops and not effects.is_collective(effects.name_of(op))

    def _is_borrowed(self, tensor: Tensor) -> bool:
        return self._memory[self.name_of(tensor)] in self._borrowed

    def _was_written(self, tensor: Tensor) -> bool:
        number = self._memory[self.name_of(tensor)]
        return any(self._memory[name] == number for step in self._steps for name in step.writes)

    def _enter_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name() in _IMPURE_HIGHER_ORDER:
            raise Skip(Reason.GRAPH_EFFECTS, op.name())
        own = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        if (dense := CONTROL.get(op.name(), own)) is None:
            raise Skip(Reason.NO_REFERENCE, op.name())
        with self:
            return dense(*args, **kwargs)

    def _place(self) -> tuple[str, Origin]:
        if not self.node and (function := torch._C._current_autograd_node()) is not None:
            forward = self.made_by.get(function._sequence_nr(), Origin())
            return function.name(), Origin(forward.node, forward.source, backward=True)
        return self.node, self.origin

    def _result(self, op: Any, value: Any) -> str | None:
        if not isinstance(value, (Tensor, float)):
            return None
        name = self._fresh(op.overloadpacket.__name__.strip("_"))
        if isinstance(value, Tensor):
            self._bind(value, name)
            self._elements += 0 if op.is_view else value.numel()
        else:
            self._memory[name] = next(self._numbers)
            if not value.is_integer():  # a whole number is too likely to be some literal as well
                self._floats[value] = name
        return name

    def _refer(self, value: Any) -> Any:
        if isinstance(value, float) and value in self._floats:
            return NameRef(self._floats[value])
        return super()._refer(value)

    def _name_unseen(self, tensor: Tensor) -> str:
        """It is a constant, or a view of known memory that no op was seen to make, as by `set_`."""
        storage = self._identity(tensor)[0]
        if (name := self._first_names.get(storage)) is None:
            name = self._fresh("constant")
            self._constants[name] = copy_values([tensor], margin=None)[0]
        else:
            layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
            views: list[tuple[Any, ...]] = [(aten.as_strided.default, *layout)]
            if self._forms[name].dtype != tensor.dtype:
                views[:0] = (aten.as_strided.default, [0], [1], 0), (aten.view.dtype, tensor.dtype)
            for op, *args in views:
                step, name = self._step(op, (NameRef(name), *args), {}), self._fresh("view")
                step.results, step.random = (name,), storage in self._random
                self._steps.append(step)
                self._memory[name] = storage
        self._bind(tensor, name)
        return name

    def _bind(self, tensor: Tensor, name: str) -> None:
        storage = self._memory[name] = self._remember(tensor, name)
        self._forms[name] = Form.of(tensor)
        is_new = self._first_names.setdefault(storage, name) == name
        if is_new and not (self._fake_mode or storage in self._borrowed) and has_memory(tensor):
            memory = tensor.untyped_storage()
            self._sizes[memory] = memory.nbytes()
            self._bytes += memory.nbytes()

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._stems[stem] += 1
            name = f"{stem}_{self._stems[stem]}"
        self._taken.add(name)
        return name


def _is_on_constants(op: Any, args: Any) -> bool:
    """A fake run still computes these, such as the lookup of a seed, since their values matter."""
    if not (op.is_view or op is aten.clone.default):
        return False
    return not any(isinstance(tensor, FakeTensor) for tensor in ops.tensors_in(args))


def _has_own_dispatch(kind: Any) -> bool:
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@functools.cache
def _out_of_place(op: Any) -> Any:
    """The view that an op such as `t_` amounts to: a trace's tensors keep their layouts."""
    if torch.Tag.inplace_view not in op.tags or ops.base_name(op) in ("resize", "resize_as"):
        return op
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))
    return packet.int if packet is aten.transpose else getattr(packet, op._overloadname)


class StandInRecorder(TraceRecorder):
    """Notes each draw, and each op that must not run a second time, as an `Effect` of the trace.

    The run goes on with constant stand-ins for the results. Whatever depends on those is marked as
    `random`, and means nothing until the whole-graph check serves the real ones.
    """

    def __init__(self, max_bytes: int, custom_ops: bool, fake: bool) -> None:
        super().__init__(max_bytes, custom_ops, fake)
        self._seeds = 0  # the state of a pretended generator, which gives each draw the next number
        self._generator_states: dict[str, int] = {}

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "prims" and ops.base_name(op) in _INDUCTOR_DRAWS:
            return self._inductor_draw(op, args, kwargs)
        if ops.is_custom(op):
            if effects.name_of(op) == effects.WAIT:
                return args[0]
            if body := effects.triton_op_body(op):
                with self:
                    return body(*args, **kwargs)
            if not self._may_run(op) and op.namespace != "inductor":
                return self._stand_in(op, args, kwargs, seed=None)
        elif ops.draws(op, args, kwargs):
            if Draw.of(op, args, kwargs):
                return self._in_plain_ops(op, args, kwargs)
            if op.namespace != "prims":
                return self._stand_in(op, args, kwargs, seed=self._next_seeds(1)[0])
        return super().record(op, args, kwargs)

    def _enter_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A checkpoint saves the generator's state to repeat a draw. Here a number does.
        if op.name() == "run_and_save_rng_state":
            state = torch.tensor(self._seeds, device="cpu")
            return state, self._from_state(self._seeds, args, kwargs)
        if op.name() == "run_with_rng_state":
            return self._from_state(int(args[0]), args[1:], kwargs)
        if op.name() == "graphsafe_run_with_rng_state" and self.generator:
            keywords = {name: value for name, value in kwargs.items() if name != "rng_state"}
            first = self._generator_states.setdefault(self.generator, self._seeds)
            return self._from_state(first, args, keywords)
        if op.name() == "triton_kernel_wrapper_mutation":
            # Triton does not say what a kernel writes. A borrowed input is taken to be only read.
            return self._leave_out(effects.triton_call(kwargs, self._is_borrowed), [])
        return super()._enter_higher_order(op, args, kwargs)

    def _from_state(self, state: int, args: Any, kwargs: Any) -> Any:
        before, self._seeds = self._seeds, state
        with self:
            result = args[0](*args[1:], **kwargs)
        self._seeds = max(before, self._seeds)
        return result

    def _stand_in(self, op: Any, args: Any, kwargs: Any, seed: int | None) -> Any:
        result = effects.blank_result(op, args, kwargs, self._fake_mode)
        call = EffectCall.of(op, args, kwargs)
        fresh = ops.results_of(result, call.written)[: -len(call.written) or None]
        self._leave_out(call, fresh, run=effects.runner(op, args, kwargs, call), seed=seed)
        return result

    def _in_plain_ops(self, op: Any, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            trial = draws.trial(op, args, kwargs)
            try:
                trial()
            except RuntimeError:
                self._end_with(self._step(op, args, kwargs))
                raise
        with self:
            return draws.in_plain_ops(op, args, kwargs, functools.partial(self._draw, trial=trial))

    def _inductor_draw(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        if (name := ops.base_name(op)) in ("inductor_seed", "inductor_seeds"):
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

    def _draw(self, draw: Draw, like: Tensor, seed: Any = None, trial: Any = None) -> list[Tensor]:
        """A `draws.Drawer`. Without a `seed`, the draw takes the next."""
        seed = self._next_seeds(1)[0] if seed is None else seed
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        with _disable_current_modes():
            form = Form.of(like)
            forms = [replace(form, dtype=torch.int64 if draw.kind == draws.INTEGER else dtype)]
            forms += [form, Form((), (), torch.bool, like.device)] if draw.has_formula else []
            results = [effects.blank(own, self._fake_mode) for own in forms]
            if self._fake_mode is None:
                results[0].fill_(draw.scalars.get("low", 0.5))
        call = EffectCall(draw.kind, list(draw.tensors.values()), draw.scalars, [])
        formula = draw.name if draw.has_formula else ""
        self._leave_out(call, results, seed=seed, formula=formula, trial=trial)
        return results

    def _leave_out(self, call: EffectCall, fresh: Sequence[Tensor], **details: Any) -> None:
        """Notes an effect. What it would write is copied into place by steps of the trace."""
        operands = tuple(map(self.name_of, call.operands))
        contents = [effects.blank(Form.dense(tensor), self._fake_mode) for tensor in call.written]
        stem = call.name.rpartition(":")[2].strip("_")
        names = tuple(self._fresh(stem) for _ in (*fresh, *contents))
        for name, tensor in zip(names, (*fresh, *contents), strict=True):
            self._bind(tensor, name)
            self._random.add(self._memory[name])
        targets = set(map(id, call.written))
        written = tuple(at for at, tensor in enumerate(call.operands) if id(tensor) in targets)
        node, origin = self._place()
        effect = call.name, operands, call.scalars, names, len(self._steps), origin, node
        self._effects.append(Effect(*effect, written=written, overlaps=call.overlaps, **details))
        for tensor, content in zip(call.written, contents, strict=True):
            self.record(aten.copy_.default, (tensor, content), {})
