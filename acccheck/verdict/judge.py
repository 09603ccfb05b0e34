"""The way in to the verdict: a judge for each place that launches a kernel."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Fit, is_equal
from ..base.devices import default_cap, main_device
from ..base.errors import ignoring
from ..base.isolation import Progress, no_grad_or_autocast
from ..tolerance import Tolerances
from ..trace.ops import ATTENTION, HALF_TYPES
from ..trace.tape import Reference, SizeLimits, Tape, TooLarge, record, record_shapes
from .cutter import Piece
from .decide import (
    Comparator,
    Criteria,
    Decision,
    Hints,
    MismatchCollector,
    blank,
    decide,
    repaired,
    undecided,
    well_formed,
)
from .envelope import bytes_needed
from .fast_path import SIGNATURES, FastPath, signature
from .handwritten import judge_handwritten
from .metrics import Verdict
from .partition import Bound, Operands, Partition, eager_outputs
from .roundings import drop_impossible_roundings

# After an output has failed in this many tiles, its other tiles are only compared and counted.
# One tile settles the verdict. The number is a choice between time and the accuracy of that count.
_DECIDED_FAILURES = 5

# A launch with a larger tensor is judged in tiles of this many elements. On a CPU their tensors
# stay in the last-level cache. A GPU is waited for at each tile, so there they are larger.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 24
# What the dearest rule takes for each element of a tile, if no window of it can be cut out:
# about 200 bytes as measured, rounded up.
_BYTES_PER_ELEMENT = 256
# A whole replay is stopped when all that it has made would take the cap in float64.
_WIDEST = 8
_PASSED = Verdict(True)
_NOT_SAMPLED = Verdict(False, undecided="it is outside its band, and no replay was asked for")


class Judge:
    """Decides whether a kernel's outputs agree with ``reference(*inputs)``, up to rounding.

    The reference is any function of torch ops that gives a tensor, or a tuple of them::

        judge = Judge(lambda x: x.softmax(-1))
        assert judge([x], my_softmax(x))

    There is one judge for each place that launches a kernel. A launch first meets the fast path,
    which can only accept it. Otherwise the reference is recorded, and `decide` gives the verdict:
    on the whole launch, or tile by tile if it is large. What the judge learns from earlier launches
    only saves work. It keeps no tensor of a launch, and draws no number from torch's generators.

    Threads may share a judge. Its caches serve one call at a time, and a call that finds them busy
    goes to a spare judge with caches of its own. So no launch ever waits for another's verdict.

    ``max_bytes`` bounds the memory of one verdict; by default it follows what the device has free.
    ``literals`` is for a kernel that is known to compute in float32 throughout: the floats in its
    source. It is then not allowed eager's 16-bit roundings of intermediate values.
    ``of_graph`` is for a reference that a whole compiled graph stands for, and not one kernel.
    ``pinned`` is for a reference that runs the same ops at all sizes, while the inputs at these
    positions keep their values. The fast path then serves sizes that it has never seen.
    """

    def __init__(
        self,
        reference: Callable[..., Tensor | Sequence[Tensor]],
        tolerances: Tolerances | None = None,
        comparator: Comparator | None = None,
        max_bytes: int | None = None,
        literals: Collection[float] | None = None,
        *,
        pinned: Collection[int] | None = None,
        of_graph: bool = False,
    ) -> None:
        self.reference, self.tolerances, self.comparator = reference, tolerances, comparator
        self.max_bytes, self.literals, self.of_graph = max_bytes, literals, of_graph
        self._reference: Reference = lambda *inputs: _several(reference(*inputs))
        self._fast = FastPath(self._reference, Criteria(tolerances, comparator, 0), pinned)
        self._pass = _PASSED
        self._large: dict[Hashable, _LargeLaunch] = {}
        self._tile_paths: dict[Hashable, FastPath] = {}
        self._busy = threading.Lock()  # held while a call uses any of the caches above

    def __call__(self, inputs: Sequence[Any], actual: Tensor | Sequence[Tensor]) -> Verdict:
        """Raises MemoryError if not even a part of the reference fits in the memory cap."""
        actual = _several(actual)
        if not self._busy.acquire(False):
            return self._spare(inputs, actual)
        try:
            return self._judge(inputs, actual)
        finally:
            self._busy.release()

    def under(self, criteria: Criteria, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Verdict:
        """The verdict with this call's own memory cap, and with or without sampling."""
        with self._idle() as judge:
            return judge._judge(inputs, actual, criteria)

    def expected(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Eager's outputs, to use in place of a wrong kernel's."""
        with self._idle() as judge:
            return _eager_outputs(judge._prepare(inputs, self._criteria(inputs)), inputs)

    def expected_boxes(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Box, Tensor]]:
        """The same in bounded memory: an output's position, a box of it, and eager's values there.

        The box of a whole output is empty.
        """
        with self._idle() as judge:
            launch = judge._prepare(inputs, self._criteria(inputs))
        if isinstance(launch, _LargeLaunch):
            return launch.expected(inputs)
        return ((at, (), value) for at, value in enumerate(launch.eager))

    @functools.cached_property
    def _spare(self) -> Judge:
        settings = self.tolerances, self.comparator, self.max_bytes, self.literals
        return Judge(self.reference, *settings, of_graph=self.of_graph)

    @contextlib.contextmanager
    def _idle(self) -> Iterator[Judge]:
        """Reserves this judge or a spare one. `__call__` does the same inline, to save time."""
        judge = self
        while not judge._busy.acquire(False):
            judge = judge._spare
        try:
            yield judge
        finally:
            judge._busy.release()

    def _judge(
        self, inputs: Sequence[Any], actual: Sequence[Tensor], criteria: Criteria | None = None
    ) -> Verdict:
        if fit := None if self._known_large(inputs) else self._fast.accepts(inputs, actual):
            return self._pass if fit is Fit.INSIDE else replace(self._pass, maybe_nan=True)
        criteria = criteria or self._criteria(inputs, actual)
        if fit is Fit.OUTSIDE and not criteria.sampling:
            return _NOT_SAMPLED
        launch = self._prepare(inputs, criteria)
        if len(launch.tape.outputs) != len(actual):
            count = len(launch.tape.outputs)
            raise ValueError(f"the reference gives {count} outputs for {len(actual)}")
        if criteria.automatic and not self.of_graph and _is_own_attention(launch, actual):
            return judge_handwritten(self.reference, inputs, actual, criteria.max_bytes)
        with no_grad_or_autocast():
            actual = [output.detach() for output in actual]
            if isinstance(launch, _LargeLaunch) and self.comparator is None:
                return launch.judge(inputs, actual, criteria)
            return self._judge_whole(launch, inputs, actual, criteria)

    def _criteria(self, inputs: Sequence[Any], actual: Sequence[Tensor] = ()) -> Criteria:
        cap = self.max_bytes
        if cap is None:
            cap = default_cap(main_device([*actual, *inputs]))
        return Criteria(self.tolerances, self.comparator, cap)

    def _known_large(self, inputs: Sequence[Any]) -> _LargeLaunch | None:
        return self._large.get(signature(inputs, True)) if self._large else None

    def _prepare(self, inputs: Sequence[Any], criteria: Criteria) -> _Recorded | _LargeLaunch:
        """Records a small launch, and plans the tiles of a large one."""
        if (known := self._known_large(inputs)) is not None:
            return known
        usual = _CPU_ELEMENTS if main_device(inputs).type == "cpu" else _GPU_ELEMENTS
        limit = max(1, min(usual, criteria.max_bytes // _BYTES_PER_ELEMENT))
        with contextlib.suppress(TooLarge):
            return self._record(inputs, SizeLimits(limit, criteria.max_bytes / _WIDEST))
        tape = None
        with ignoring(Exception):  # It may need its data, or torch have no fake version of an op.
            tape = self._restricted(record_shapes(self._reference, inputs, of_graph=self.of_graph))
        if tape is None or tape.random:  # each tile would draw other numbers
            with contextlib.suppress(TooLarge):
                return self._record(inputs, SizeLimits(tensor=criteria.max_bytes / _WIDEST))
            raise MemoryError("a replay needs more than ACCCHECK_MAX_MEMORY")
        partition = Partition.of(tape, limit, share=True)
        if partition is None or not _is_worth_tiling(partition, criteria):
            _require_room([tape], criteria)
            return self._record(inputs, None)
        large = _LargeLaunch(partition, criteria, self._tile_paths)
        _require_room(large.pieces, criteria)
        if tape.reusable:
            self._large[signature(inputs, True)] = large
            if len(self._large) > SIGNATURES:
                del self._large[next(iter(self._large))]
        return large

    def _record(self, inputs: Sequence[Any], limits: SizeLimits | None) -> _Recorded:
        eager, tape = record(self._reference, inputs, limits, of_graph=self.of_graph)
        with no_grad_or_autocast():
            return _Recorded(tape, repaired(self._restricted(tape), inputs, eager))

    def _restricted(self, tape: Tape) -> Tape:
        if self.literals is not None:
            drop_impossible_roundings(tape, self.literals)
        return tape

    def _judge_whole(
        self,
        launch: _Recorded | _LargeLaunch,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        criteria: Criteria,
    ) -> Verdict:
        tape, eager = launch.tape, _eager_outputs(launch, inputs)
        everything, formed = range(len(actual)), well_formed(tape, actual)
        if len(formed) == len(actual):
            decision = self._fast.decide(tape, inputs, actual, eager, criteria)
        else:
            decision = decide(tape, inputs, actual, eager, criteria, outputs=sorted(formed))
        if decision.wrong or len(formed) < len(actual):
            collected = MismatchCollector(tape, actual, criteria.max_bytes)
            collected.add(decision, everything, [()] * len(actual))
            return collected.verdict()
        if decision.suspects:
            return Verdict(False, undecided=undecided(decision, everything)[1])
        passed = Verdict(True, ill_conditioned=self._fast.ill_conditioned)
        if not self.of_graph:  # graphs share such a judge, and the mark is this one's
            self._pass = passed
        return replace(passed, maybe_nan=True)


class _Recorded(NamedTuple):
    tape: Tape
    eager: Sequence[Tensor]


def _several(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def _eager_outputs(launch: _Recorded | _LargeLaunch, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    if not isinstance(launch, _LargeLaunch):
        return tuple(launch.eager)
    outputs = tuple(blank(launch.tape.values[slot]) for slot in launch.tape.outputs)
    for at, box, value in launch.expected(inputs):
        boxes.narrowed(outputs[at], box).copy_(value)
    return outputs


def _is_own_attention(launch: _Recorded | _LargeLaunch, actual: Sequence[Tensor]) -> bool:
    """Whether a kernel stands for torch's fused attention on 16-bit data, and is not that op.

    Inductor generates no such kernel. Somebody wrote it, and it rounds where its author chose.
    """
    tape = launch.tape
    if len(actual) > 1 or not any(step.name in ATTENTION for step in tape.steps):
        return False
    has_halves = any(value.dtype in HALF_TYPES for value in tape.values)
    return has_halves and isinstance(launch, _Recorded) and not is_equal(*actual, *launch.eager)


def _is_worth_tiling(partition: Partition, criteria: Criteria) -> bool:
    """Outputs that share most of their work, and that no cut makes smaller, are best kept whole."""
    tape = partition.cutter.tape
    is_cut = bool(partition.shared) or len(partition.tiles) > len(tape.outputs)
    if bytes_needed(tape) > criteria.max_bytes:
        return is_cut or not tape.is_deep
    return is_cut and not (tape.is_deep and partition.repeats_much())


def _require_room(tapes: Sequence[Tape], criteria: Criteria) -> None:
    """Even eager's own replay must fit."""
    if (needed := max(tape.peak_bytes() for tape in tapes)) > criteria.max_bytes:
        raise MemoryError(
            f"a replay needs {needed / 2**20:,.0f} MiB, over the limit of "
            f"{criteria.max_bytes / 2**20:,.0f} MiB (ACCCHECK_MAX_MEMORY)"
        )


class _LargeLaunch:
    """The tiles of a site's launches at one set of sizes, which are too large to replay whole.

    Each tile is a small launch of its own, with a piece of the tape as its reference, and gets the
    same fast path and the same decision. So memory is that of one tile, and the dear replays go
    only to the tiles that hold a suspect.

    `fast_paths` are the site's, so that what one size has taught serves the next.
    """

    def __init__(
        self, partition: Partition, criteria: Criteria, fast_paths: dict[Hashable, FastPath]
    ) -> None:
        self.tape, self._partition = partition.cutter.tape, partition
        self._tiles: list[_PlannedTile] = []
        forms: dict[str, _SharedTape] = {}
        for outputs, places, parts in partition.tiles:
            piece = partition.cutter.piece(parts)
            form = _SharedTape(piece.tape)
            form = forms.setdefault(repr(form), form)
            key = outputs, form.structure
            fast = fast_paths.get(key) or fast_paths.setdefault(key, FastPath(_run, criteria))
            piece = Piece(form.tape, piece.sources, piece.origins)
            self._tiles.append(_PlannedTile(outputs, places, piece, form, fast))

    @property
    def pieces(self) -> list[Tape]:
        shared = [piece.tape for value in self._partition.shared for _, piece in value.pieces]
        return [*{id(tile.form): tile.form.tape for tile in self._tiles}.values(), *shared]

    def expected(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Box, Tensor]]:
        """Eager's outputs, a box at a time, each with its output's position."""
        operands = Operands(self._partition, inputs)
        for tile in self._tiles:
            with no_grad_or_autocast():
                values = _eager(tile, operands)
            yield from zip(tile.outputs, tile.boxes, values, strict=True)

    def judge(self, inputs: Sequence[Any], actual: Sequence[Tensor], criteria: Criteria) -> Verdict:
        operands, formed = Operands(self._partition, inputs), well_formed(self.tape, actual)
        progress = Progress("checking a large launch, tile by tile", len(self._tiles))
        collected = MismatchCollector(self.tape, actual, criteria.max_bytes)
        failures, failed_outputs = Counter[int](), dict[int, bool]()
        passed, unsure, fit, ill_conditioned = [], [], Fit.INSIDE, None
        for tile in self._tiles:
            progress.step()
            if not formed.issuperset(tile.outputs):
                passed.append(tile)
                continue
            given, own = [*operands.of(tile.piece), tile.form], tile.of(actual)
            known = {
                at: failed_outputs[out]
                for at, out in enumerate(tile.outputs)
                if out in failed_outputs
            }
            if not (found := tile.fast.accepts(given, own)):
                if found is Fit.OUTSIDE and not criteria.sampling:
                    return _NOT_SAMPLED
                decision = self._decide(tile, operands, given, own, criteria, known)
                if decision.wrong:
                    collected.add(decision, tile.outputs, tile.boxes)
                    for at, was_right in decision.estimate_was_right.items():
                        failures[tile.outputs[at]] += 1
                        if failures[tile.outputs[at]] >= _DECIDED_FAILURES:
                            failed_outputs[tile.outputs[at]] = was_right
                    continue
                unsure += [undecided(decision, tile.outputs)] if decision.suspects else []
                if unsure and not criteria.sampling:  # the launch cannot pass any more
                    return Verdict(False, undecided=unsure[0][1])
            passed.append(tile)
            fit = max(fit, found or Fit.INSIDE_MAYBE_NAN)
            ill_conditioned = ill_conditioned or tile.fast.ill_conditioned
        if collected or len(formed) < len(actual):
            for tile in passed:
                if collected.needs(tile.outputs):
                    collected.add_right(tile.outputs, tile.boxes, _eager(tile, operands))
            return collected.verdict()
        if unsure:
            return Verdict(False, undecided=max(unsure)[1])
        maybe_nan = fit is Fit.INSIDE_MAYBE_NAN
        return Verdict(True, ill_conditioned=ill_conditioned, maybe_nan=maybe_nan)

    def _decide(
        self,
        tile: _PlannedTile,
        operands: Operands,
        given: Sequence[Any],
        own: Sequence[Tensor],
        criteria: Criteria,
        failed_outputs: dict[int, bool],
    ) -> Decision:
        tape = tile.piece.tape
        eager = eager_outputs(tape, given)
        decision = tile.fast.decide(tape, given, own, eager, criteria, failed_outputs)
        if decision.wrong.keys() <= failed_outputs.keys():
            return decision
        # The radius of a shared value was only wide enough to pass a tile.
        if not (bounds := operands.bounds_to_fail(tile.piece)):
            decision.suspects = {at: wrong.mask for at, wrong in decision.wrong.items()}
            decision.wrong, decision.undecided = {}, "a sum in it may overflow in some order"
        for bound in bounds:
            if bound is not Bound.ESTIMATED:
                wider = operands.of(tile.piece, bound)
                decision = decide(
                    tape, wider, own, eager, criteria, Hints(failed_outputs=failed_outputs)
                )
            if decision.wrong:
                break
        return decision


class _SharedTape:
    """A tape that many tiles have in common. As their last input, it tells the fast path which."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        steps = [(step.op, step.args, step.kwargs) for step in tape.steps]
        self._text = repr((steps, [(value.dtype, value.shape) for value in tape.values]))
        # Tapes that differ only in sizes round at the same places and need the same error terms.
        reads = tuple((step.name, step.reads) for step in tape.steps)
        self.structure = (reads, tape.outputs, frozenset(tape.rounding_points))

    def __repr__(self) -> str:
        return self._text


class _PlannedTile(NamedTuple):
    outputs: tuple[int, ...]
    boxes: tuple[Box, ...]
    piece: Piece
    form: _SharedTape
    fast: FastPath

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.outputs, self.boxes, strict=True)
        return [boxes.narrowed(tensors[at], box) for at, box in pairs]


def _eager(tile: _PlannedTile, operands: Operands) -> Sequence[Tensor]:
    return eager_outputs(tile.piece.tape, operands.of(tile.piece))


def _run(*inputs: Any) -> Sequence[Tensor]:
    return eager_outputs(inputs[-1].tape, inputs)
