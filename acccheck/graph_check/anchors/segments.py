"""The state of an anchored comparison: eager's values, their anchors, and the segments between.

`__init__.py` explains the method, and drives it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.comparing import has_same_bits, is_equal
from ...base.copies import has_memory, storage_key
from ...base.errors import ignoring
from ...base.skips import Reason, SkipReason
from ...graphs.value_log import Logged, LoggedDraw, ValueLog, digest
from ...trace import ops, rules
from ...trace.dataflow import Dataflow, FlowNode, View, segment_trace
from ...trace.graph_recorder import Run
from ...trace.graph_trace import GRADIENT, Form, GraphOutputs, NameRef, Trace, TraceStep
from ...trace.record import within
from ...verdict.decide import Criteria
from ...verdict.graph_comparison import Comparison, Excerpt, compare, judge_trace, newly_not_finite
from ...verdict.metrics import flipped_zeros
from ...verdict.replay import FAILURES

aten = torch.ops.aten

_LEAST_FLOAT16 = 2.0**-24


@dataclass(eq=False)
class EagerValue:
    """A value of the eager run: an input, an anchor, or the result of a node.

    A result refers to its operands, back to the nearest anchors. So an anchor stays in memory for
    just as long as some value that has not been compared depends on it.
    """

    name: str
    value: Any  # of a result, None once no later node reads it
    node: FlowNode | None = None
    operands: Sequence[EagerValue] = ()
    unit: float = 0.0  # the epsilon of the coarsest type that has rounded since the last anchors
    has_drifted: bool = False  # a backward pass has computed it again, and rounded differently
    # The rest is for a value that no node has computed.
    partner: Logged | None = None  # the logged tensor that this anchor is
    # It comes from a kernel. Other kernels may have used it unrounded, or computed it again, so it
    # is known only to within a rounding.
    is_soft: bool = False
    radius: Tensor | None = None  # how much further off it may be, if it is of a draw or custom op
    # How eager had computed the value that this anchor replaced, if the two differ.
    replaces: Ancestry | None = None

    def ancestry(self) -> Ancestry:
        seen, todo = {self}, [self]
        while todo:
            new = set(todo.pop().operands) - seen
            seen |= new
            todo += new
        nodes = frozenset(own.node.index for own in seen if own.node)
        return Ancestry(nodes, {own.name: own for own in seen if not own.node})


class Ancestry(NamedTuple):
    """The nodes that a value was computed by, and the inputs and anchors that they start from."""

    nodes: frozenset[int]
    leaves: dict[str, EagerValue]

    def undone(self) -> Ancestry | None:
        """The same with eager's own values in place of the anchors, if any of those differ.

        An anchor is only a guess. A tensor that is within rounding of `x` may be `x / 0.98`, and
        eager would then divide it a second time.
        """
        parts = [leaf.replaces for leaf in self.leaves.values() if leaf.replaces]
        leaves = {name: leaf for part in (self, *parts) for name, leaf in part.leaves.items()}
        return Ancestry(self.nodes.union(*(p.nodes for p in parts)), leaves) if parts else None

    def final(self) -> Ancestry:
        """One that cannot be undone, or each anchor would keep all the earlier ones in memory."""
        linked = (leaf for leaf in self.leaves.values() if leaf.replaces)
        cut = {leaf.name: dataclasses.replace(leaf, replaces=None) for leaf in linked}
        return Ancestry(self.nodes, self.leaves | cut)


@dataclass(frozen=True)
class Segment:
    """The ops that lead from some anchors to one value, as a trace with one output."""

    label: str
    trace: Trace
    leaves: dict[str, EagerValue]

    @classmethod
    def of(cls, flow: Dataflow, ancestry: Ancestry, label: str, view: View) -> Segment:
        if (key := (cls, label, view.name, ancestry.nodes)) not in flow.derived:
            nodes = (flow.nodes[at] for at in sorted(ancestry.nodes))
            flow.derived[key] = segment_trace(nodes, {label: view})
        trace = flow.derived[key]
        return cls(label, trace, {name: ancestry.leaves[name] for name in trace.inputs})

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: known.value for name, known in self.leaves.items()}

    def run(self, expected: Tensor | None = None) -> Run:
        if expected is None:
            expected = self.trace.run(self.arguments)[self.label]
        return Run(self.trace, GraphOutputs({self.label: expected}), frozenset(), 0)

    def judge(self, actual: Tensor, expected: Tensor | None, criteria: Criteria) -> Comparison:
        trace, arguments = self._with_uncertain_anchors()
        run = dataclasses.replace(self.run(expected), trace=trace)
        return compare(run, arguments, GraphOutputs({self.label: actual}), criteria)

    def passes(self, actual: Tensor, criteria: Criteria) -> bool:
        with ignoring(MemoryError, *FAILURES):
            return judge_trace(*self._with_uncertain_anchors(), [actual], criteria).passed
        return False

    def _with_uncertain_anchors(self) -> tuple[Trace, dict[str, Any]]:
        """The trace and its arguments, with steps that tell the verdict how sure each input is."""
        arguments, doubts = {}, []
        for name, known in self.leaves.items():
            is_soft, radius = known.is_soft and bool(unit_of(known.value)), known.radius
            if is_soft and known.value.dtype == torch.float16:
                # A stored zero may be a value that underflowed, which a fused kernel went on with.
                least = torch.full_like(known.value, _LEAST_FLOAT16)
                radius = least if radius is None else least + radius
            doubts.append((is_soft, radius is not None))
            arguments[f"{name} stored" if any(doubts[-1]) else name] = known.value
            if radius is not None:
                arguments[f"{name} radius"] = radius
        if (key := tuple(doubts)) not in self.trace.derived:
            self.trace.derived[key] = _with_doubts(self.trace, tuple(arguments), doubts)
        return self.trace.derived[key], arguments


def unit_of(value: Any) -> float:
    """The epsilon of a tensor's type. A cast to float8 is no rounding that a kernel may skip."""
    return _unit(value.dtype) if isinstance(value, Tensor) else 0.0


@functools.cache
def _unit(dtype: torch.dtype) -> float:
    is_float = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps if is_float and dtype.itemsize > 1 else 0.0


def _with_doubts(trace: Trace, inputs: tuple[str, ...], doubts: list[tuple[bool, bool]]) -> Trace:
    """Neither step changes a value. To the verdict, `x / 1` is a value that has been rounded."""
    steps = []
    for name, (is_soft, has_radius) in zip(trace.inputs, doubts, strict=True):
        source = NameRef(f"{name} stored")
        if is_soft:
            rounded = f"{name} rounded" if has_radius else name
            steps.append(TraceStep(aten.div.Scalar, (source, 1), {}, (rounded,)))
            source = NameRef(rounded)
        if has_radius:
            steps.append(TraceStep(within, (source, NameRef(f"{name} radius")), {}, (name,)))
    names = (*inputs, *(step.results[0] for step in steps))
    memory = {name: -1 - at for at, name in enumerate(names) if name} | trace.memory
    return Trace(inputs, (*steps, *trace.steps), trace.outputs, memory)


class _Carried(NamedTuple):
    real: Logged
    is_soft: bool
    is_served: bool
    is_same: bool  # as eager's own value


class CarryOver:
    """The anchors of a forward pass, kept for its backward in as little memory as can be.

    The tensors that the compiled forward saved are alive anyway, so they are read from there. Eager
    computes the rest again from those, and a library call then gives the very bits that it gave
    before. Copies are kept only of what effects returned and, while there is room, of what kernels
    computed, which spares the backward a replay of the whole residual stream.
    """

    def __init__(self, max_bytes: float) -> None:
        self.nodes = 0  # how many of a backward run's nodes are the forward's
        self.draws: dict[str, LoggedDraw] = {}
        self.given: set[str] = set()  # the values that the backward need not compute
        self._entries: dict[str, _Carried] = {}
        self._copies: dict[str, Tensor] = {}
        self._live: dict[str, Tensor] = {}
        self._forms: dict[str, Form] = {}
        self._ops: list[tuple[Any, ...]] = []
        self._claims: Counter[int] = Counter()  # how many values each logged tensor has replaced
        self._bytes_left = max_bytes

    @property
    def tensors(self) -> list[Tensor]:
        """The copies that it holds."""
        return list(self._copies.values())

    def again(self) -> CarryOver:
        """One with the same anchors, which a backward pass can use up while this one stays."""
        other = CarryOver(self._bytes_left)
        other.draws, other._ops = self.draws, self._ops
        other._entries, other._copies = dict(self._entries), dict(self._copies)
        return other

    def add(self, anchor: EagerValue, real: Logged, *, is_served: bool) -> None:
        assert real.tensor is not None
        name, is_same = anchor.name, anchor.replaces is None
        self._entries[name] = _Carried(real.without_copy(), anchor.is_soft, is_served, is_same)
        self._claims[real.number] += 1
        if (is_served or real.sources is None) and name not in self._copies:
            self._copies[name] = real.tensor
            self._bytes_left -= real.form.nbytes
        while self._bytes_left < 0:
            # The residual stream is narrow, and so stays longest.
            largest = max(
                self._copies, key=lambda k: (not self._entries[k].is_served, self._copies[k].nbytes)
            )
            self._bytes_left += self._copies.pop(largest).nbytes

    def end_forward(self, flow: Dataflow, outputs: Sequence[Any]) -> None:
        """Drops the copies of saved tensors. The user may change an output, so its copy stays."""
        self._ops = [(node.op, node.makes) for node in flow.nodes]
        # Where one tensor has replaced two values, it may be only a neighbour of either.
        for name, entry in list(self._entries.items()):
            if not entry.is_same and self._claims[entry.real.number] > 1:
                del self._entries[name]
                self._copies.pop(name, None)
        returned = {storage_key(value) for value in outputs if has_memory(value)}
        for name in list(self._copies):
            live = self._entries[name].real.revisit()
            if live is not None and storage_key(live) not in returned:
                del self._copies[name]

    def match(self, flow: Dataflow) -> None:
        """Before the compiled backward runs. `flow` begins with the forward's nodes again."""
        same = (ours == (n.op, n.makes) for ours, n in zip(self._ops, flow.nodes, strict=False))
        self.nodes = next((at for at, is_same in enumerate(same) if not is_same), len(self._ops))
        self._forms = flow.forms
        names = {name for node in flow.nodes[: self.nodes] for name in node.makes}
        self._entries = {k: v for k, v in self._entries.items() if k in names}
        live = {name: entry.real.revisit() for name, entry in self._entries.items()}
        self._live = {name: tensor for name, tensor in live.items() if tensor is not None}
        served = {k for k, v in self._entries.items() if v.is_served and k in self._copies}
        self.given = served | self._live.keys()

    def keep_only(self, names: Sequence[str]) -> None:
        self._live = {name: self._live[name] for name in names if name in self._live}

    def protect(self, written: Sequence[Any]) -> None:
        """The backward reuses the memory of saved tensors, and eager may lag behind it."""
        storages = {storage_key(tensor) for tensor in written if has_memory(tensor)}
        for name in [k for k, tensor in self._live.items() if storage_key(tensor) in storages]:
            self._copies[name] = self._live.pop(name).clone()

    def take(self, name: str) -> EagerValue | None:
        if name not in self.given:
            return None
        tensor = self._live.pop(name).clone() if name in self._live else self._copies.pop(name)
        return self._anchor(name, self._forms[name].holding(tensor))

    def as_before(self, known: EagerValue) -> EagerValue:
        """For a value that eager has computed again: the forward's anchor, if there was one."""
        entry, copy = self._entries.get(known.name), self._copies.pop(known.name, None)
        if entry is None or known.has_drifted:
            return known
        if copy is not None:  # the forward has judged this very tensor
            anchor = self._anchor(known.name, Form.of(known.value).holding(copy))
            if not is_equal(anchor.value, known.value):
                anchor.replaces = known.ancestry().final()
            return anchor
        return self._anchor(known.name, known.value) if entry.real.matches(known.value) else known

    def differs(self, name: str, real: Logged) -> bool:
        return name not in self._entries or self._entries[name].real.digest != real.digest

    def _anchor(self, name: str, tensor: Tensor) -> EagerValue:
        unit = unit_of(tensor) if self._entries[name].is_soft else 0.0
        return EagerValue(name, tensor, unit=unit, is_soft=bool(unit))


# Samples that are this close are worth a look at the whole tensors, for this many candidates.
ALIKE, CANDIDATES = 0.15, 3


@dataclass(frozen=True)
class Scope:
    """What one `Anchoring` is to compare, beyond the two runs."""

    labels: Collection[str]
    criteria: Criteria
    pure_ops: Collection[str] = ()  # globs of the custom ops that may always run again
    # Inputs that there was no room to copy. What depends on them waits for a later call.
    missing: Collection[str] = ()
    # Places at which another run has been judged wrong, so that a difference there ends the search.
    known_wrong: Collection[str] = ()
    # Wrong outputs after which to stop: a backward can have one for every parameter.
    enough: int = 5
    # The effects that the real call has had, where the log is that of a stage.
    really_called: Collection[str] = ()
    # Whether the log is that of a real call, whose entries come in the same order at every call.
    is_real: bool = False
    # The first call has just waited for the compiler, so it prepares what makes later ones quick.
    is_first_call: bool = False


class Anchors:
    """Replaces eager's values by real ones that agree with them, and judges those that must agree.

    `Anchoring` and `EffectChecks` share one of these for a pass.
    """

    def __init__(
        self,
        run: Run,
        arguments: Mapping[str, Any],
        log: ValueLog,
        scope: Scope,
        forward: CarryOver | None,
        carry: CarryOver | None,
    ) -> None:
        self.flow, self.log, self.scope = Dataflow.of(run.trace, arguments), log, scope
        self.forward, self.carry = forward, carry
        self._quick = dataclasses.replace(scope.criteria, sampling=False)
        # From a value to the number of the logged tensor that last replaced it, or else to None.
        self.partners: dict[str, int | None] = (
            self.flow.derived.setdefault(Anchors, {}) if scope.is_real else {}
        )
        outputs = {label: self.flow.outputs[label].value for label in scope.labels}
        self.output_values = set(outputs.values())
        self._signed = {name for label, name in outputs.items() if not label.startswith(GRADIENT)}
        self.known = {
            name: EagerValue(name, value)
            for name, value in self.flow.given.items()
            if name.removesuffix("_storage") not in scope.missing
        }
        self._look_alikes: dict[str, list[Tensor]] = {}  # by output
        self.pairs: dict[str, Any] = {}  # from eager's values and labels to the keys of partners
        self.gap = SkipReason(Reason.GRAPH_MEMORY) if scope.missing else None
        self.results: list[Comparison] = []
        self.remarks: list[Comparison] = []  # on values that did not fail
        self.suspects: dict[EagerValue, Comparison] = {}  # by the anchors that follow from them
        self.verified: set[FlowNode] = set()
        self.is_over = False  # whether enough is known to be wrong
        self.reached = 0  # the latest library call of the log that has a partner

    def is_own(self, node: FlowNode) -> bool:
        """Whether the node belongs to this pass, and is not the forward's."""
        return self.forward is None or node.index >= self.forward.nodes

    def is_huge(self, node: FlowNode) -> bool:
        return max(node.sizes, default=0) > self.scope.criteria.max_bytes / 3

    def lack(self, reason: SkipReason) -> None:
        self.gap = self.gap or reason

    def settle(self, known: EagerValue) -> EagerValue:
        """The anchor that takes the place of a new value, or else the value itself."""
        for real, tensor in self._candidates(known):
            if anchor := self._anchor_if_right(known, real, tensor):
                self.partners[known.name] = real.number
                if known.name in self.output_values:
                    self._look_alikes[known.name] = self._others_that_fit(known, real)
                return anchor
        is_repeated = known.node and not self.is_own(known.node)
        if self.forward and is_repeated and self.scope.criteria.automatic:
            return self.forward.as_before(known)
        return known

    def _candidates(self, known: EagerValue) -> Iterator[tuple[Logged, Tensor]]:
        """A graph launches the same kernels at every call, so last time's partner comes first."""
        number = self.partners.get(known.name, -1)
        if number is None or not self.log.accepts(known.value):
            return
        form, last = Form.of(known.value), self.log.numbered(number)
        if last and last.form.kind == form.kind:
            yield last, last.like(form)
        near = self.log.nearest(known.value, ALIKE)
        if _picks(known):  # a sort may give its ties in quite another order
            alike, own = self.log.values(form.kind), digest(known.value)
            near += (v for v in alike if not v.is_paired and v.digest == own and v not in near)
        if last not in near[:CANDIDATES]:
            self.partners[known.name] = None
        yield from ((real, real.like(form)) for real in near[:CANDIDATES] if real is not last)

    def _anchor_if_right(
        self, known: EagerValue, real: Logged, tensor: Tensor
    ) -> EagerValue | None:
        is_undefined = known.node and ops.is_uninitialized(known.node.op)
        if is_undefined or self._has_other_zeros(known, tensor):
            return None
        # If this tensor has only nearly fitted an operand, then that it fits again is no evidence.
        leaves = known.ancestry().leaves.values() if real.is_paired else ()
        is_echo = any(leaf.partner is real and leaf.replaces for leaf in leaves)
        if not is_echo and is_equal(tensor, known.value):
            return self.anchor(known, real, tensor)
        nearest = known.ancestry()
        # Only `judge` undoes a suspect, since that acquits it.
        may_undo = self.suspects.keys().isdisjoint(nearest.leaves.values())
        for ancestry in (not is_echo and nearest, may_undo and nearest.undone()):
            if ancestry and self.is_near(known, tensor, ancestry):
                return self.anchor(known, real, tensor, ancestry)
        return None

    def _others_that_fit(self, known: EagerValue, chosen: Logged) -> list[Tensor]:
        """The gradients of many layers' biases can be within rounding of each other.

        Any may become the anchor of an output, and the output is right if it is another of them.
        """
        near = (v for v in self.log.nearest(known.value, ALIKE) if v is not chosen)
        tensors = (real.like(Form.of(known.value)) for real in near)
        return [
            own
            for own in tensors
            if not self._has_other_zeros(known, own) and self.is_near(known, own, known.ancestry())
        ]

    def is_near(self, known: EagerValue, tensor: Tensor, ancestry: Ancestry) -> bool:
        """Whether the verdict takes this tensor for the value, NaNs and all."""
        # Under a tolerance of the user's own, no rounding of ours may be taken for granted.
        if not self.scope.criteria.automatic:
            return False
        # Rounding or a tie may have changed a mask or a choice of experts, and all that follows
        # from it. Only that is worth jittered replays.
        is_choice = not tensor.is_floating_point()
        if is_choice and not _picks(known):
            flips = (tensor != known.value).sum()
            if not known.unit or flips > 4 + tensor.numel() * ALIKE:
                return False
        segment = Segment.of(self.flow, ancestry, known.name, View.whole(known.name))
        is_rounding = segment.passes(tensor, self.scope.criteria if is_choice else self._quick)
        return is_rounding and newly_not_finite(tensor, known.value) is None

    def _has_other_zeros(self, known: EagerValue, tensor: Tensor) -> bool:
        return known.name in self._signed and flipped_zeros(tensor, known.value) is not None

    def anchor(
        self,
        known: EagerValue,
        real: Logged,
        tensor: Tensor,
        replaces: Ancestry | None = None,
        *,
        hard: bool = False,
    ) -> EagerValue:
        """Replaces a value by the real one. It takes the value's ancestry if the two differ."""
        self.verify(known)
        if real.sources is not None and not real.is_paired:
            self.reached = max(self.reached, real.position)
        real.is_paired, self.pairs[known.name] = True, real.key
        # A library's result has been rounded for certain. But unless eager's op is a library's too,
        # it may only look like a value that a kernel has computed.
        is_exact = hard or (real.sources is not None and (not known.node or known.node.is_library))
        unit = 0.0 if is_exact else unit_of(tensor)
        anchor = EagerValue(known.name, tensor, unit=unit, partner=real, is_soft=bool(unit))
        anchor.replaces = replaces and replaces.final()
        if self.forward and known.node and not self.is_own(known.node):
            anchor.has_drifted = self.forward.differs(known.name, real)
        if self.carry:
            self.carry.add(anchor, real, is_served=hard)
        return anchor

    def adopt(self, names: Sequence[str], values: Sequence[Logged]) -> None:
        for name, real in zip(names, values, strict=True):
            if real.tensor is None:
                self.lack(SkipReason(Reason.GRAPH_MEMORY))
            else:
                tensor = real.like(self.flow.forms[name])
                self.known[name] = self.anchor(EagerValue(name, None), real, tensor, hard=True)

    def verify(self, known: EagerValue) -> None:
        todo = [known]
        while todo:
            known = todo.pop()
            if known.node and known.node not in self.verified:
                self.verified.add(known.node)
                todo += known.operands

    def judge(
        self, label: str, known: EagerValue, view: View, actual: Tensor, key: Any = None
    ) -> Comparison:
        """Judges a real tensor that is certainly this view of this value."""
        expected, criteria = view.of(known.value), self.scope.criteria
        self.pairs[label] = key
        right = [expected, *map(view.of, self._look_alikes.get(known.name, ()))]
        if not isinstance(expected, Tensor) or any(
            _agrees_at_once(actual, own, criteria) for own in right
        ):
            self.verify(known)
            return Comparison()
        ancestry = known.ancestry()
        segment = Segment.of(self.flow, ancestry, label, view)
        found = segment.judge(actual, expected, self._quick)
        if found.undecided:
            # A value on the way may have lacked its anchor by chance, so the next call looks again.
            for name in (name for at in ancestry.nodes for name in self.flow.nodes[at].makes):
                if self.partners.get(name, -1) is None:
                    del self.partners[name]
            found = segment.judge(actual, expected, criteria)
        if found.differences and (undone := ancestry.undone()):
            own = Segment.of(self.flow, undone, label, view).judge(actual, None, criteria)
            if not (own.differences or own.undecided):
                found = own
                self._acquit(ancestry.leaves.values())
        self.verify(known)
        if found.undecided or found.ill_conditioned:
            self.remarks.append(dataclasses.replace(found, differences=(), not_finite=()))
        if not found.differences:
            return Comparison()
        finding = Excerpt(segment.run(expected), segment.arguments, actual, key, view.value)
        return Comparison(found.differences, excerpts=(finding,))

    def _acquit(self, anchors: Iterable[EagerValue]) -> None:
        """What follows from these has agreed with eager's own values, so none of them is wrong.

        A pass may move a factor across a matmul, and then only its operand and result differ. Or
        the call that a suspect came from was another one, with the same weight.
        """
        cleared = {id(self.suspects[own]) for own in anchors if own in self.suspects}
        self.suspects = {k: v for k, v in self.suspects.items() if id(v) not in cleared}


def _picks(known: EagerValue) -> bool:
    """Whether the value is the indices of a sort or the like."""
    is_index = known.node is not None and known.value.dtype == torch.int64
    return is_index and ops.base_name(known.node.op) in rules.PICKERS  # type: ignore[union-attr]


def _agrees_at_once(actual: Tensor, expected: Tensor, criteria: Criteria) -> bool:
    if not (has_memory(actual) and has_memory(expected)) or criteria.comparator:
        return False
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return True  # its form is reported apart from its values
    return has_same_bits(actual, expected)
