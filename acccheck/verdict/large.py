"""Judging a launch that is too large to replay whole, one tile of its outputs at a time.

Each tile is a small launch of its own, with a piece of the tape as its reference, and gets the same
fast path and the same decision. So memory is that of one tile, and the dear replays go only to the
tiles that hold a suspect.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Fit
from ..base.isolation import Progress, no_grad_or_autocast
from ..trace.tape import Tape
from .cutter import Piece
from .decide import Criteria, Decision, Hints, MismatchCollector, decide, undecided, well_formed
from .fast_path import FastPath
from .metrics import Verdict
from .partition import Bound, Operands, Partition, eager_outputs

# After an output has failed in this many tiles, its other tiles are only compared and counted.
# One would settle it, and five give the samples of a log line from different places.
_DECIDED_FAILURES = 5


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


class LargeLaunch:
    """The tiles of a site's launches at one set of sizes.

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
        findings = MismatchCollector(self.tape, actual, criteria.max_bytes)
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
                decision = self._decide(tile, operands, given, own, criteria, known)
                if decision.wrong:
                    findings.add(decision, tile.outputs, tile.boxes)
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
        if findings or len(formed) < len(actual):
            for tile in passed:
                if findings.needs(tile.outputs):
                    findings.add_right(tile.outputs, tile.boxes, _eager(tile, operands))
            return findings.verdict()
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


def _eager(tile: _PlannedTile, operands: Operands) -> Sequence[Tensor]:
    return eager_outputs(tile.piece.tape, operands.of(tile.piece))


def _run(*inputs: Any) -> Sequence[Tensor]:
    return eager_outputs(inputs[-1].tape, inputs)
