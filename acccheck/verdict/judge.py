"""The way in to the verdict: a judge for each place that launches a kernel."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Fit, is_equal
from ..base.devices import default_cap, main_device
from ..base.errors import ignoring
from ..base.isolation import Progress, no_grad_or_autocast
from ..tolerance import Tolerances
from ..trace.ops import ATTENTION, HALF_TYPES
from ..trace.record import Reference, SizeLimits, TooLarge, record, record_shapes
from ..trace.tape import Tape, TensorMeta
from .cutter import Piece
from .decide import Comparator, Criteria, Decision, Hints, decide, undecided
from .envelope import bytes_needed
from .fast_path import SIGNATURES, FastPath, signature
from .handwritten import judge_handwritten
from .metrics import MismatchTally, Verdict, WrongElements, wrong_form
from .partition import Operands, Partition, Tile, eager_outputs
from .replay import Replay
from .roundings import drop_impossible_roundings

# After an output has failed in this many tiles, its other tiles are only compared and counted.
# One tile settles the verdict. The number is a choice between time and the accuracy of that count.
_DECIDED_FAILURES = 5

# A launch with a larger tensor is judged in tiles of this many elements. On a CPU their tensors
# stay in the last-level cache. A GPU is waited for at each tile, so there they are larger.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 24
# What the envelope takes for each element of a tile, if no window of it can be cut out:
# about 200 bytes as measured, rounded up.
_BYTES_PER_ELEMENT = 256
# A whole replay is stopped when all that it has made would take the cap in float64.
_WIDEST = 8
# Eager's outputs and the masks are kept for the dump if they take at most this share of the cap.
_KEPT_SHARE = 0.5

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
    ``will_repeat`` is for a site in a job. Its fast path is then made at the first launch, if
    that fits in ``max_bytes``.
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
        will_repeat: bool = False,
    ) -> None:
        self.reference, self.tolerances, self.comparator = reference, tolerances, comparator
        self.max_bytes, self.literals, self.of_graph = max_bytes, literals, of_graph
        self._reference: Reference = lambda *inputs: _several(reference(*inputs))
        criteria = Criteria(tolerances, comparator, will_repeat=will_repeat)
        self._fast = FastPath(self._reference, criteria, pinned)
        self._pass = Verdict(True)
        self._large: dict[Hashable, _LargeLaunch] = {}
        self._tile_paths: dict[Hashable, FastPath] = {}
        self._busy = threading.Lock()  # held while a call uses the fast paths

    def __call__(self, inputs: Sequence[Any], actual: Tensor | Sequence[Tensor]) -> Verdict:
        """Raises MemoryError if not even a part of the reference fits in the memory cap."""
        return self.under(None, inputs, _several(actual))

    def under(
        self, criteria: Criteria | None, inputs: Sequence[Any], actual: Sequence[Tensor]
    ) -> Verdict:
        """The verdict with this call's own memory cap, and with or without sampling."""
        if not self._busy.acquire(False):
            return self._spare.under(criteria, inputs, actual)
        try:
            if fit := None if self._known_large(inputs) else self._fast.accepts(inputs, actual):
                return self._pass if fit is Fit.INSIDE else replace(self._pass, maybe_nan=True)
            if fit is Fit.OUTSIDE and criteria and not criteria.sampling:
                return _NOT_SAMPLED
            return self._judge(inputs, actual, criteria or self._criteria([*actual, *inputs]))
        finally:
            self._busy.release()

    def expected(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Eager's outputs, to use in place of a wrong kernel's."""
        return _eager_outputs(self._prepare(inputs, self._criteria(inputs)), inputs)

    def expected_boxes(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Box, Tensor]]:
        """The same in bounded memory: an output's position, a box of it, and eager's values there.

        The box of a whole output is empty.
        """
        launch = self._prepare(inputs, self._criteria(inputs))
        if isinstance(launch, _LargeLaunch):
            return launch.expected(inputs)
        return ((at, (), value) for at, value in enumerate(launch.eager))

    @functools.cached_property
    def _spare(self) -> Judge:
        settings = self.tolerances, self.comparator, self.max_bytes, self.literals
        return Judge(self.reference, *settings, of_graph=self.of_graph)

    def _criteria(self, tensors: Sequence[Any]) -> Criteria:
        cap = default_cap(main_device(tensors)) if self.max_bytes is None else self.max_bytes
        return Criteria(self.tolerances, self.comparator, cap)

    def _judge(
        self, inputs: Sequence[Any], actual: Sequence[Tensor], criteria: Criteria
    ) -> Verdict:
        launch = self._prepare(inputs, criteria)
        if (count := len(launch.tape.outputs)) != len(actual):
            raise ValueError(f"the reference gives {count} outputs for {len(actual)}")
        if criteria.automatic and not self.of_graph and _is_own_attention(launch, actual):
            return judge_handwritten(self.reference, inputs, actual, criteria.max_bytes)
        with no_grad_or_autocast():
            actual = [output.detach() for output in actual]
            mismatches = _Mismatches(launch.tape, actual, criteria.max_bytes)
            if isinstance(launch, _LargeLaunch) and self.comparator is None:
                return launch.judge(inputs, actual, criteria, mismatches)
            eager = _eager_outputs(launch, inputs)
            if mismatches:
                # An output of the wrong form has failed already. Eager's own fills its place, but
                # is not judged, and the fast path learns nothing from the launch.
                formed = [at for at in range(count) if at not in mismatches.of_form]
                actual = [actual[at] if at in formed else eager[at] for at in range(count)]
                decision = decide(launch.tape, inputs, actual, eager, criteria, outputs=formed)
            else:
                decision = self._fast.decide(launch.tape, inputs, actual, eager, criteria)
            if decision.wrong or mismatches:
                mismatches.add(Tile.whole(count), decision.actual, eager, decision.wrong)
                return mismatches.verdict()
            if decision.suspects:
                return Verdict(False, undecided=undecided(decision, range(count))[1])
        passed = Verdict(True, ill_conditioned=self._fast.ill_conditioned)
        if not self.of_graph:  # graphs share such a judge, and the mark is this one's
            self._pass = passed
        return replace(passed, maybe_nan=True)

    def _known_large(self, inputs: Sequence[Any]) -> _LargeLaunch | None:
        return self._large.get(signature(inputs, True)) if self._large else None

    def _prepare(self, inputs: Sequence[Any], criteria: Criteria) -> _Recorded | _LargeLaunch:
        """Records a small launch, and plans the tiles of a large one. It needs no lock."""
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
        if tape.reusable:
            self._large[signature(inputs, True)] = large
            for oldest in list(self._large)[:-SIGNATURES]:
                self._large.pop(oldest, None)
        return large

    def _record(self, inputs: Sequence[Any], limits: SizeLimits | None) -> _Recorded:
        eager, tape = record(self._reference, inputs, limits, of_graph=self.of_graph)
        if any(step.saved_extremum for step in self._restricted(tape).steps):
            with no_grad_or_autocast():  # eager too can miss a maximum that a kernel saved
                eager = tuple(Replay(tape, inputs, None).run())
        return _Recorded(tape, eager)

    def _restricted(self, tape: Tape) -> Tape:
        if self.literals is not None:
            drop_impossible_roundings(tape, self.literals)
        return tape


class _Recorded(NamedTuple):
    tape: Tape
    eager: tuple[Tensor, ...]


def _several(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def _blank(value: TensorMeta, device: str | None = None) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device=device or value.device)


def _eager_outputs(launch: _Recorded | _LargeLaunch, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    if isinstance(launch, _Recorded):
        return launch.eager
    outputs = tuple(_blank(launch.tape.values[slot]) for slot in launch.tape.outputs)
    for at, box, value in launch.expected(inputs):
        boxes.narrowed(outputs[at], box).copy_(value)
    return outputs


def _is_own_attention(launch: _Recorded | _LargeLaunch, actual: Sequence[Tensor]) -> bool:
    """Whether a kernel stands for torch's fused attention on 16-bit data, and is not that op.

    Inductor generates no such kernel. Somebody wrote it, and it rounds where its author chose.
    """
    if len(actual) > 1 or not any(step.name in ATTENTION for step in launch.tape.steps):
        return False
    has_halves = any(value.dtype in HALF_TYPES for value in launch.tape.values)
    return has_halves and isinstance(launch, _Recorded) and not is_equal(*actual, *launch.eager)


def _is_worth_tiling(partition: Partition, criteria: Criteria) -> bool:
    """Outputs that share most of their work, and that no cut makes smaller, are best kept whole."""
    tape = partition.tape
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


class _Mismatches:
    """Gathers the wrong elements of a launch, with eager's outputs if there is room for those.

    It is true once an output is wrong. `of_form` has the outputs of a wrong shape or dtype.
    """

    def __init__(self, tape: Tape, actual: Sequence[Tensor], max_bytes: int) -> None:
        self._values, self._actual = [tape.values[slot] for slot in tape.outputs], actual
        self.of_form = {
            at: wrong_form(at, got, _blank(value, "meta"))
            for at, (got, value) in enumerate(zip(actual, self._values, strict=True))
            if (got.shape, got.dtype) != (value.shape, value.dtype)
        }
        size = sum(value.numel * (value.dtype.itemsize + 1) for value in self._values)
        self._has_room = size <= _KEPT_SHARE * max_bytes
        self._tallies: dict[int, MismatchTally] = {}
        self._expected: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}
        self._wrong: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._wrong or self.of_form)

    def needs(self, tile: Tile) -> bool:
        """Whether eager's values in a tile that has passed are of any use to the description."""
        return self._has_room or not self._wrong.isdisjoint(tile.outputs)

    def add(
        self,
        tile: Tile,
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        wrong: Mapping[int, WrongElements],
    ) -> None:
        """All is by the tile's own outputs. The tiles with nothing `wrong` must come last."""
        for own, (at, box) in enumerate(zip(tile.outputs, tile.boxes, strict=True)):
            self._keep(self._expected, at, box, eager[own])
            if own in wrong:
                self._wrong.add(at)
                mask = wrong[own].mask
                self._keep(self._masks, at, box, mask.any(-1) if eager[own].is_complex() else mask)
            if wrong or at in self._wrong:
                tally = self._tallies.setdefault(at, MismatchTally(at, self._actual[at]))
                tally.add(actual[own], eager[own], wrong.get(own), box)

    def verdict(self) -> Verdict:
        found = {at: self._tallies[at].mismatch() for at in self._wrong} | self.of_form
        expected: tuple[Tensor, ...] = ()
        if self._has_room or len(self._expected) == len(self._values):
            expected = tuple(
                self._expected[at] if at in self._expected else _blank(value)
                for at, value in enumerate(self._values)
            )
        masks = tuple(self._masks.get(at) if expected else None for at in sorted(found))
        return Verdict(False, tuple(found[at] for at in sorted(found)), None, expected, masks)

    def _keep(self, kept: dict[int, Tensor], at: int, box: Box, part: Tensor) -> None:
        if part.shape == self._values[at].shape:
            kept[at] = part
        elif self._has_room:
            if at not in kept:
                kept[at] = part.new_zeros(self._values[at].shape)
            boxes.narrowed(kept[at], box).copy_(part)


class _LargeLaunch:
    """The tiles of a site's launches at one set of sizes, which are too large to replay whole.

    Each tile is a small launch of its own, with a piece of the tape as its reference, and gets the
    same fast path and the same decision. So memory is that of one tile, and float64 replays go
    only to the tiles that hold a suspect.

    `fast_paths` are the site's, so that what one size has taught serves the next. The constructor
    raises MemoryError if a piece does not fit.
    """

    def __init__(
        self, partition: Partition, criteria: Criteria, fast_paths: dict[Hashable, FastPath]
    ) -> None:
        self.tape, self._partition = partition.tape, partition
        self._tiles: list[tuple[Tile, Piece, _TileForm, FastPath]] = []
        forms: dict[str, _TileForm] = {}
        for tile in partition.tiles:
            piece = partition.piece(tile)
            form = _TileForm(piece.tape)
            form = forms.setdefault(repr(form), form)
            # Tapes that differ only in sizes round at the same places and need the same errors.
            reads = tuple((step.name, step.reads) for step in form.tape.steps)
            key = tile.outputs, reads, form.tape.outputs, frozenset(form.tape.rounding_points)
            fast = fast_paths.get(key) or fast_paths.setdefault(key, FastPath(_run, criteria))
            self._tiles.append((tile, piece._replace(tape=form.tape), form, fast))
        shared = [piece.tape for value in partition.shared for _, piece in value.pieces]
        _require_room([*(form.tape for form in forms.values()), *shared], criteria)

    def expected(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Box, Tensor]]:
        """Eager's outputs, a box at a time, each with its output's position."""
        operands = Operands(self._partition, inputs)
        for tile, piece, _, _ in self._tiles:
            with no_grad_or_autocast():
                values = eager_outputs(piece.tape, operands.of(piece))
            yield from zip(tile.outputs, tile.boxes, values, strict=True)

    def judge(
        self, inputs: Sequence[Any], actual: list[Tensor], criteria: Criteria, found: _Mismatches
    ) -> Verdict:
        operands = Operands(self._partition, inputs)
        progress = Progress("checking a large launch, tile by tile", len(self._tiles))
        failures, failed_outputs = Counter[int](), dict[int, bool]()
        passed, unsure, maybe_nan, ill_conditioned = [], [], False, None
        for tile, piece, form, fast in self._tiles:
            progress.step()
            if not found.of_form.keys().isdisjoint(tile.outputs):
                passed.append((tile, piece))
                continue
            given, own = [*operands.of(piece), form], tile.of(actual)
            if (fit := fast.accepts(given, own)) is Fit.OUTSIDE and not criteria.sampling:
                return _NOT_SAMPLED
            if not fit:
                failed = tile.by_own_outputs(failed_outputs)
                decision = fast.decide(piece.tape, given, own, _run(*given), criteria, failed)
                if not decision.wrong.keys() <= failed.keys():
                    decision = _confirmed(decision, piece, operands)
                for at, wrong in decision.wrong.items():
                    if wrong.most_suspects is not None:
                        failures[tile.outputs[at]] += 1
                        if failures[tile.outputs[at]] >= _DECIDED_FAILURES:
                            failed_outputs[tile.outputs[at]] = wrong.most_suspects
                if decision.wrong:
                    found.add(tile, decision.actual, decision.eager, decision.wrong)
                    continue
                unsure += [undecided(decision, tile.outputs)] if decision.suspects else []
                if unsure and not criteria.sampling:  # the launch cannot pass any more
                    return Verdict(False, undecided=unsure[0][1])
            passed.append((tile, piece))
            maybe_nan |= fit is not Fit.INSIDE
            ill_conditioned = ill_conditioned or fast.ill_conditioned
        if found:
            for tile, piece in passed:
                if found.needs(tile):
                    eager = eager_outputs(piece.tape, operands.of(piece))
                    is_formed = found.of_form.keys().isdisjoint(tile.outputs)
                    found.add(tile, tile.of(actual) if is_formed else eager, eager, {})
            return found.verdict()
        if unsure:
            return Verdict(False, undecided=max(unsure)[1])
        return Verdict(True, ill_conditioned=ill_conditioned, maybe_nan=maybe_nan)


def _confirmed(decision: Decision, piece: Piece, operands: Operands) -> Decision:
    """Decides a failed tile again, since the radius of a shared value was only wide enough to pass
    one."""
    if (bounds := operands.bounds_to_fail(piece)) is None:
        decision.suspects = {at: wrong.mask for at, wrong in decision.wrong.items()}
        decision.wrong, decision.undecided = {}, "a sum in it may overflow in some order"
    hints = Hints(failed_outputs=decision.hints.failed_outputs)
    for bound in bounds or ():
        tensors = operands.of(piece, bound), decision.actual, decision.eager
        if (decision := decide(piece.tape, *tensors, decision.criteria, hints)).wrong:
            break
    return decision


class _TileForm:
    """A tape that many tiles have in common. As their last input, it tells the fast path which."""

    def __init__(self, tape: Tape) -> None:
        steps = [(step.op, step.args, step.kwargs) for step in tape.steps]
        self.tape, self._text = tape, repr((steps, [(v.dtype, v.shape) for v in tape.values]))

    def __repr__(self) -> str:
        return self._text


def _run(*inputs: Any) -> Sequence[Tensor]:
    return eager_outputs(inputs[-1].tape, inputs)
