"""The recorded program: the ATen ops of one run, as data that can be sliced and run again.

A `Step` is one call, and a list of steps is a program. The functions here slice, rename and run any
such list. A `Trace` is the program of a whole graph. Autograd, autocast, control flow and
AOTAutograd's wrappers have all been resolved, so the traces of different stages of the compiler
take the same arguments and give the same labelled values, its `GraphOutputs`. The verdict's `Tape`
is a program of the same steps, with facts about rounding beside them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.copies import by_storage, has_memory, overlap, same_view, span, whole_storage
from ..base.skips import Reason, Skip
from . import asserts, ops
from .ops import HALF_TYPES, is_uninitialized, leaves, map_leaves
from .subclasses import flattened


@dataclass(frozen=True, slots=True)
class NameRef:
    """Stands for a value in a step's arguments: an input, a constant or an earlier result."""

    name: Any  # a string in a trace, and the number of a slot in a tape


@dataclass(frozen=True)
class Origin:
    """The node of Dynamo's graph that a step serves. It is the same at every stage."""

    node: str = ""
    source: str | None = None  # file:line
    backward: bool = False


@dataclass(frozen=True, slots=True)
class Form:
    """What a tensor is apart from its elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Form:
        stride = tensor.stride() if tensor.layout == torch.strided else ()
        return cls(tuple(tensor.shape), stride, tensor.dtype, tensor.device)

    @classmethod
    def dense(cls, tensor: Tensor) -> Form:
        """That of a contiguous copy."""
        stride = torch.empty(tensor.shape, device="meta").stride()
        return cls(tuple(tensor.shape), stride, tensor.dtype, tensor.device)

    @property
    def kind(self) -> tuple[int, torch.dtype, torch.device]:
        """The same for two tensors of which one could be a reshape of the other."""
        return math.prod(self.shape), self.dtype, self.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def holding(self, tensor: Tensor) -> Tensor:
        """The same elements in this shape and layout. It copies them only if it must."""
        if Form.of(tensor) == self:
            return tensor
        return self.empty().copy_(tensor.reshape(self.shape))


@dataclass(frozen=True, eq=False)
class Effect:
    """A call that the run left out, since it draws random numbers or may not run twice.

    Its results are inputs of the trace, for which the run had only stand-ins. The whole-graph check
    gives them the values that they had in the compiled call.
    """

    name: str  # an op, as `effects.name_of` gives it, or one of `draws.KINDS`
    operands: tuple[str, ...]
    scalars: dict[str, Any]
    results: tuple[str, ...]  # what it returned, then the new contents of what it wrote
    position: int  # the number of steps before it
    origin: Origin
    node: str = ""
    seed: int | None = None  # of a draw, which shares it only with a repetition of itself
    written: tuple[int, ...] = ()  # positions among the operands
    overlaps: frozenset[tuple[int, int]] = frozenset()  # between operands
    # Makes the call after all, from operands that it may write to, and gives the results.
    run: Callable[[list[Tensor]], list[Tensor]] | None = None
    # Of a draw: the op, if its result is a formula of the numbers; and `draws.trial` of the call.
    formula: str = ""
    trial: Callable[..., object] | None = None


@dataclass
class Step:
    """One call of an op, with a `NameRef` in place of each tensor.

    For `y = x.add(w, alpha=2)` it is `Step(aten.add.Tensor, (NameRef("x"), NameRef("w")),
    {"alpha": 2}, ("y",))`. Its arguments are never changed, since what follows from them is cached.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Any, ...] = ()  # their names
    writes: tuple[Any, ...] = ()  # the names of the arguments that it overwrites

    @cached_property
    def uses(self) -> list[Any]:
        """The name of each tensor argument, in order."""
        return [v.name for v in leaves((self.args, self.kwargs)) if type(v) is NameRef]

    @cached_property
    def reads(self) -> tuple[Any, ...]:
        """The same without repeats."""
        return tuple(dict.fromkeys(self.uses))

    def option(self, name: str) -> Any:
        """The argument with this name in the op's schema, or its default, or None."""
        return ops.argument(self.op, self.args, self.kwargs, name)

    def bind(self, values: Mapping[Any, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The arguments, with these values in place of their names."""
        if self._is_flat:  # as nearly every call is, and this is much faster
            return [values[a.name] if type(a) is NameRef else a for a in self.args], self.kwargs
        return self._with_names(values.__getitem__)

    def using(self: AnyStep, names: Iterable[Any], **changes: Any) -> AnyStep:
        """The same call with these names in place of its `uses`, one by one."""
        given = map(NameRef, names)
        args, kwargs = self._with_names(lambda _: next(given))
        return replace(self, args=args, kwargs=kwargs, **changes)

    def _with_names(self, value_of: Callable[[Any], Any]) -> Any:
        call = self.args, self.kwargs
        return map_leaves(call, lambda leaf: value_of(leaf.name) if type(leaf) is NameRef else leaf)

    @cached_property
    def _is_flat(self) -> bool:
        """Whether each name is a positional argument by itself."""
        return len(self.uses) == sum(type(argument) is NameRef for argument in self.args)


AnyStep = TypeVar("AnyStep", bound=Step)


def renamed_step(step: AnyStep, names: Mapping[Any, Any]) -> AnyStep:
    if names.keys().isdisjoint((*step.uses, *step.results)):
        return step
    uses, results, writes = (
        tuple(names.get(name, name) for name in own)
        for own in (step.uses, step.results, step.writes)
    )
    return step.using(uses, results=results, writes=writes)


def needed_for(
    steps: Sequence[AnyStep], names: Iterable[Any], storage_of: Callable[[Any], int]
) -> list[AnyStep]:
    """The steps that make these values or write to their memory, with all that those need."""
    needed, kept = set(names), []
    storages = set(map(storage_of, needed))
    for step in reversed(steps):
        if needed.intersection(step.results) or storages.intersection(map(storage_of, step.writes)):
            kept.append(step)
            needed.update(step.reads)
            storages.update(map(storage_of, step.reads))
    return kept[::-1]


def dead_after(steps: Sequence[Step], kept: Iterable[Any]) -> list[list[Any]]:
    """For each step, the names that no later step reads, other than those to be `kept`."""
    last = {name: at for at, step in enumerate(steps) for name in (*step.reads, *step.results)}
    dead: list[list[Any]] = [[] for _ in steps]
    for name in last.keys() - {None, *kept}:
        dead[last[name]].append(name)
    return dead


@dataclass
class TraceStep(Step):
    """A step of a graph. It has a name, or None, for each of `leaves(result)`."""

    node: str = ""  # the FX node of the stage's own graph
    origin: Origin = Origin()
    random: bool = False  # whether its results depend on random numbers, or on an `Effect`

    def run(self, values: dict[str, Any]) -> None:
        """Adds its results to `values`. A bad index raises, on any device."""
        args, kwargs = self.bind(values)
        asserts.require_valid(self.op, args, kwargs)
        for name, value in zip(self.results, leaves(self.op(*args, **kwargs)), strict=False):
            if name:
                values[name] = value


@dataclass(frozen=True)
class Trace:
    """The steps of one run of a graph, from named inputs to labelled outputs.

    It holds no tensor but its constants, so it serves for later calls with inputs of the same
    forms. `trace.only(["output 0"]).run(arguments)` computes one output again, in eager.
    """

    inputs: tuple[str, ...]
    steps: tuple[TraceStep, ...]
    outputs: dict[str, str]  # from label to name
    memory: dict[str, int]  # names with one number share a storage
    constants: dict[str, Tensor] = field(default_factory=dict)
    # A dump stores none of the fields below.
    effects: tuple[Effect, ...] = ()
    forms: dict[str, Form] = field(default_factory=dict)
    # From this step on, a size or a branch went by a stand-in, so a real run may do other ops.
    guessed_from: int | None = None

    @cached_property
    def written(self) -> set[str]:
        """The inputs and constants whose storage a step writes to."""
        storages = {self.memory[name] for step in self.steps for name in step.writes}
        return {name for name in (*self.inputs, *self.constants) if self.memory[name] in storages}

    @cached_property
    def derived(self) -> dict[Any, Any]:
        """A cache for what others work out from the trace alone. It must hold no tensor."""
        return {}

    def only(self, labels: Iterable[str]) -> Trace:
        """The part of the trace that these outputs need."""
        outputs = {label: self.outputs[label] for label in labels}
        steps = needed_for(self.steps, outputs.values(), self.memory.__getitem__)
        names = {*outputs.values(), *(name for step in steps for name in step.reads)}
        inputs = tuple(name for name in self.inputs if name in names)
        constants = {name: value for name, value in self.constants.items() if name in names}
        return replace(self, inputs=inputs, steps=(*steps,), outputs=outputs, constants=constants)

    def with_stand_ins(self) -> Trace:
        """The trace with zeros for the results of its effects, as constants."""
        used = {name for step in self.steps for name in step.uses}.union(self.outputs.values())
        served = (name for effect in self.effects for name in effect.results if name in used)
        zeros = {name: self.forms[name].empty().zero_() for name in served}
        return replace(self, constants=zeros | self.constants, effects=())

    def run(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by label. The arguments stay as they are."""
        values = self._start(arguments)
        for _ in self._perform(values):
            pass
        return {label: values[name] for label, name in self.outputs.items()}

    def as_function(self, arguments: Mapping[str, Any]) -> tuple[Callable[..., Any], list[Tensor]]:
        """A pure function that gives the outputs in order, and the tensors to call it with."""
        names = (*self.inputs, *self.constants)
        lifted = replace(self, inputs=names, constants={})

        def function(*inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(lifted.run(dict(zip(names, inputs, strict=True))).values())

        values = {**arguments, **self.constants}
        return function, [values[name] for name in names]

    def intermediates(self, arguments: Mapping[str, Any]) -> Iterator[tuple[TraceStep, str, Any]]:
        """Each result with its step and name, as it is made. A later step may overwrite it.

        Random steps are left out, so no generator advances.
        """
        fixed = replace(self, steps=tuple(s for s in self.steps if not s.random))
        values = fixed._start(arguments)
        for step in fixed._perform(values):
            for name in filter(values.__contains__, step.results):
                value = values[name]
                yield step, name, value.zero_() if is_uninitialized(step.op) else value

    def _start(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        constants = self.with_stand_ins().constants if self.effects else self.constants
        values = {**constants, **{name: arguments[name] for name in self.inputs}}
        return values | _writable({name: values[name] for name in sorted(self.written)})

    def _perform(self, values: dict[str, Any]) -> Iterator[TraceStep]:
        for step, dead in zip(self.steps, self._dead_after, strict=True):
            step.run(values)
            yield step
            for name in dead:
                values.pop(name, None)

    @cached_property
    def _dead_after(self) -> list[list[str]]:
        return dead_after(self.steps, self.outputs.values())


def _writable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that keep layout and overlap, made with ordinary ops, which a verdict can follow."""
    copies = {name: value.clone() for name, value in tensors.items() if not has_memory(value)}
    for group in by_storage(tensors):
        first = min(group.values(), key=Tensor.element_size)
        whole = whole_storage(first).clone()
        for name, tensor in group.items():
            typed, ratio = whole, tensor.element_size() // first.element_size()
            if tensor.dtype != first.dtype:
                typed = whole[: len(whole) // ratio * ratio].view(tensor.dtype)
            copies[name] = same_view(typed, tensor)
    return copies


# A label is one of these, followed by the output's position or the input's name.
OUTPUT, INPUT, GRADIENT = "output ", "input ", "gradient of "


@dataclass(frozen=True)
class GraphOutputs:
    """What a caller can see of one call of a graph: its values, and how they share memory."""

    values: dict[str, Tensor]  # by label
    aliases: frozenset[tuple[str, str]] = frozenset()  # an output, and what shares its memory
    with_history: frozenset[str] = frozenset()  # the outputs through which a gradient can flow
    detached: frozenset[str] = frozenset()  # the outputs that do not require grad
    identical: frozenset[tuple[str, str]] = frozenset()  # two outputs that are one Python object
    views: frozenset[str] = frozenset()  # the outputs that are views of another tensor

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> GraphOutputs:
        """Whole numbers count as tensors. A float, whose rounding is unknown, is left out."""
        flat = flattened(values)
        tensors = {k: _as_tensor(v) for k, v in flat.items() if isinstance(v, (Tensor, int))}
        pairs = overlaps({k: v for k, v in tensors.items() if not k.startswith(GRADIENT)})
        given = {label: value for label, value in values.items() if isinstance(value, Tensor)}
        outputs = {label: value for label, value in given.items() if label.startswith(OUTPUT)}
        return cls(
            tensors,
            frozenset(pair for pair in pairs if pair[0].startswith(OUTPUT)),
            frozenset(label for label, value in outputs.items() if value.grad_fn is not None),
            frozenset(label for label, value in given.items() if not value.requires_grad),
            frozenset(p for p in pairs if outputs.get(p[0], False) is outputs.get(p[1])),
            frozenset(label for label, value in outputs.items() if value._is_view()),
        )


def _as_tensor(value: Tensor | int) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, device="cpu")
    # The recorder knows a sparse tensor by the object itself, which must therefore be kept.
    return value.detach() if has_memory(value) else value


def labelled(result: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What a call returned, and its tensor inputs as it left them."""
    values = {f"{OUTPUT}{index}": value for index, value in enumerate(tree_leaves(result))}
    return values | {INPUT + name: v for name, v in inputs.items() if isinstance(v, Tensor)}


def sharing_storage(values: Mapping[str, Any]) -> list[list[str]]:
    """The groups of two or more tensors that live in one storage."""
    groups = (group for group in by_storage(values) if len(group) > 1)
    filled = ([name for name, tensor in group.items() if tensor.numel()] for group in groups)
    return [names for names in filled if len(names) > 1]


def overlaps(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The pairs, in order, in which a write to one would change the other."""
    return [
        (first, second)
        for names in sharing_storage(values)
        for first, second in itertools.combinations(names, 2)
        if _share_an_element(values[first], values[second])
    ]


def _share_an_element(a: Tensor, b: Tensor) -> bool:
    if not overlap(a, b):
        return False
    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    if a_start == b_start or (a.is_contiguous() and b.is_contiguous()):
        return True
    # Interleaved, as the chunks of a last dimension are.
    start, unit = min(a_start, b_start), min(a.element_size(), b.element_size())
    marks = torch.zeros((max(a_end, b_end) - start) // unit, dtype=torch.bool, device=a.device)

    def cells(tensor: Tensor) -> Tensor:
        width = tensor.element_size() // unit
        dims = [(n, s * width) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s]
        size, stride = zip(*dims, (width, 1), strict=True)
        return marks.as_strided(size, stride, (span(tensor)[0] - start) // unit)

    cells(a).fill_(True)
    return bool(cells(b).any())


def has_halves(trace: Trace) -> bool:
    return any(form.dtype in HALF_TYPES for form in trace.forms.values())


def widened_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _wide(value) for name, value in values.items()}


def widened(trace: Trace) -> Trace:
    """The trace with float32 in place of every 16-bit type.

    Raises Skip for a trace that looks at bits or addresses, since widening changes those.
    """
    for step in trace.steps:
        if step.op is torch.ops.aten.view.dtype or ops.base_name(step.op) in ops.BY_ADDRESS:
            raise Skip(Reason.NO_REFERENCE, step.op)
    return replace(
        trace,
        steps=tuple(map(_wide_step, trace.steps)),
        constants=widened_values(trace.constants),
        effects=tuple(_wide_effect(effect, trace.forms) for effect in trace.effects),
        forms={k: replace(v, dtype=_wide(v.dtype)) for k, v in trace.forms.items()},
    )


def _wide_step(step: TraceStep) -> TraceStep:
    args, kwargs = ops.map_leaves((step.args, step.kwargs), _wide)
    if ops.takes(step.op, "half_to_float"):
        args, kwargs = ops.with_argument(step.op, args, kwargs, "half_to_float", False)
    return replace(step, args=args, kwargs=kwargs)


def _wide_effect(effect: Effect, forms: Mapping[str, Form]) -> Effect:
    """A custom op still gets the types that it was written for."""
    if (run := effect.run) is None:
        return effect
    dtypes = [forms[name].dtype for name in effect.operands]
    return replace(effect, run=lambda given: run(list(map(Tensor.to, given, dtypes))))


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_TYPES else value
    if not (isinstance(value, Tensor) and value.dtype in HALF_TYPES):
        return value
    if not has_memory(value) or 0 in value.stride():
        return value.float()
    return replace(Form.of(value), dtype=torch.float32).holding(value)
