"""Shrinks a failing candidate. Each step is kept only if the same failure is still there.

"The same" is: the same aspect is wrong, by more than rounding, and an op from the guilty source
line is still in the function.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...plan.subject import NO_BACKWARD, Subject
from . import cutting, shapes, values
from .evaluation import InvalidCandidate
from .memory import InputBlock
from .script import Aspect, Observation
from .trials import Candidate, Trials
from .worker import WrongOutput

# A bug that only some inputs show gets this many seeds. They need no new compilation.
_SEEDS = 4
# Inputs with no more elements than this are as small as a reader needs, and each try compiles.
_SMALL_ENOUGH = 4
# With more elements than this in an input or in the wrong output, running a candidate takes longer
# than compiling it. Smaller windows have been tried by then, so there is little left to gain.
_LARGE, LARGE_SECONDS = 2**24, 90


@dataclass(frozen=True)
class FailingCandidate:
    """A candidate that shows the bug, with the observation that is wrong and how."""

    candidate: Candidate
    seen: Observation
    wrong: WrongOutput


class Shrinker:
    """A greedy search for a smaller candidate that still fails.

    Call `start` until a subject fails, and then the `shrink_` methods. Each proposes simpler
    candidates, and `best` is always the last one that failed in the same way. Once a candidate
    fails clear of any rounding, only such candidates are accepted.

    `anchor` is the guilty file:line, if known. `deadline` is a time of `time.monotonic`.
    """

    best: FailingCandidate
    has_shrunk_ops = False  # whether it was tried without each op that is left

    def __init__(
        self, trials: Trials, aspects: Collection[Aspect], anchor: str, deadline: float
    ) -> None:
        self._trials, self._aspects = trials, aspects
        self._anchor, self._deadline = anchor, deadline
        self._clean, self._started = False, 0.0
        self._tried: set[object] = set()

    def start(self, subject: Subject) -> bool:
        """Returns whether the subject shows the failure, and if so makes it `best`."""
        if not self._fails(Candidate.of(subject)):
            return False
        self._aspects, self._started = [self.best.seen.aspect], time.monotonic()
        if not self._is_anchored(subject):
            self._anchor = ""
        return True

    @property
    def is_large(self) -> bool:
        return max(self._largest_input(), math.prod(self.best.wrong.shape)) > _LARGE

    def shrink_ops(self) -> None:
        """Drops outputs, and then runs of ops that halve in length, as delta debugging does."""
        self._drop_outputs()
        chunk = max(1, len(self._subject.spec.ops) // 2)
        while True:
            progress = self._drop_chunks(chunk)
            if chunk == 1 and not progress:
                break
            chunk = max(1, min(chunk // 2, len(self._subject.spec.ops) // 2))
        self._drop_outputs()
        self.has_shrunk_ops = self._has_time()

    def shrink_settings(self) -> None:
        """Drops each compile option, mode and unusual layout that the bug does not need."""
        plain = {"dynamic": False, "warm": False, "no_grad": False, "autocast": "", "options": {}}
        for name, value in plain.items():
            if getattr(self._subject.spec, name) != value:
                self._offer(partial(self._subject.with_spec, **{name: value}))
        for key in list(self._subject.spec.options):
            rest = {k: v for k, v in self._subject.spec.options.items() if k != key}
            self._offer(partial(self._subject.with_spec, options=rest))
        if self._subject.spec.requires_grad:
            self._offer(lambda: self._subject.with_spec(requires_grad=(), backward=NO_BACKWARD))
        for block in self.best.candidate.blocks:
            if list(block.views.values()) != ["{}"]:
                self._offer(partial(shapes.contiguous, self._subject, list(block.views)))

    def shrink_shapes(self) -> None:
        """Cuts each size to 2 or else to half, for as long as the bug stays."""
        for size in shapes.sizes_of(self._subject):
            while size > 2 and self._largest_input() > _SMALL_ENOUGH:
                smaller = dict.fromkeys((2, max(2, size // 2)))
                size = next(filter(partial(self._resize, size), smaller), 0)

    def shrink_values(self) -> None:
        """Replaces the recorded data with seeded random numbers or short literals.

        This ignores the deadline: it needs no compilation, and it keeps the user's data private.
        """
        blocks = self.best.candidate.blocks
        ordinary = [_seeded(block, next(values.seeded_texts(block.data))) for block in blocks]
        if not blocks or self._refill(ordinary):
            return
        for index, block in enumerate(blocks):
            for other in _other_fillings(block):
                now = self.best.candidate.blocks
                if self._refill([*now[:index], other, *now[index + 1 :]]):
                    break

    @property
    def _subject(self) -> Subject:
        return self.best.candidate.subject

    def _largest_input(self) -> int:
        tensors = [value for value in self._subject.values.values() if isinstance(value, Tensor)]
        return max(map(Tensor.numel, tensors), default=0)

    def _drop_outputs(self) -> None:
        def keep(outputs: Collection[str]) -> bool:
            facts = self.best.candidate.facts
            return self._offer(lambda: cutting.returning(self._subject, facts, outputs))

        outputs = self._subject.spec.outputs
        if len(outputs) > 1 and not (self.best.seen.output and keep([self.best.seen.output])):
            for name in outputs:
                keep([other for other in self._subject.spec.outputs if other != name])

    def _drop_chunks(self, size: int) -> bool:
        names, progress = [op.name for op in self._subject.spec.ops], False
        for start in reversed(range(0, len(names), size)):
            present = {op.name for op in self._subject.spec.ops}
            if (rest := present.difference(names[start : start + size])) != present:
                cut = partial(cutting.only, self._subject, self.best.candidate.facts, rest)
                progress |= self._offer(cut, smaller=True)
        return progress

    def _resize(self, old: int, new: int) -> bool:
        """Tries a smaller size, keeping the part around the worst element."""
        if not self._has_time():
            return False
        wrong = self.best.wrong
        places = [at for at, size in zip(wrong.position, wrong.shape, strict=False) if size == old]
        start = max(0, places[0] - new + 1) if places else 0
        for guess in shapes.resized(self._subject, old, new, start):
            try:
                candidate = Candidate.of(guess)
            except InvalidCandidate:
                continue
            return self._fails(candidate)
        return False

    def _refill(self, blocks: list[InputBlock]) -> bool:
        now = self.best.candidate
        # Other seeds would take away the luck of the blocks that are seeded already.
        free = any(b.seeded for b in blocks) and not any(b.seeded for b in now.blocks)
        for seed in range(_SEEDS) if free and not self.is_large else [now.seed]:
            made = values.filled(blocks, seed, now.subject.spec.device)
            if self._fails(dataclasses.replace(now, blocks=made, seed=seed)):
                return True
        return False

    def _offer(self, make: Callable[[], Subject], *, smaller: bool = False) -> bool:
        if not self._has_time():
            return False
        try:
            subject = make()
            ops = subject.spec.ops
            if not (ops and self._is_anchored(subject)):
                return False
            if smaller and len(ops) >= len(self._subject.spec.ops):
                return False
            candidate = Candidate.of(subject)
        except InvalidCandidate:
            return False
        key = candidate.script.for_trial(), repr([block.data.shape for block in candidate.blocks])
        if key in self._tried:
            return False
        self._tried.add(key)
        return self._fails(candidate)

    def _has_time(self) -> bool:
        now = time.monotonic()
        return now < self._deadline and not (self.is_large and now > self._started + LARGE_SECONDS)

    def _is_anchored(self, subject: Subject) -> bool:
        return not self._anchor or any(op.source == self._anchor for op in subject.spec.ops)

    def _fails(self, candidate: Candidate) -> bool:
        for seen, wrong in self._trials.run(candidate):
            if seen.aspect in self._aspects and (wrong.clean or not self._clean):
                self.best, self._clean = FailingCandidate(candidate, seen, wrong), wrong.clean
                return True
        return False


def _seeded(block: InputBlock, text: str) -> InputBlock:
    return dataclasses.replace(block, text=text, seeded=True)


def _other_fillings(block: InputBlock) -> Iterator[InputBlock]:
    yield from (_seeded(block, text) for text in values.seeded_texts(block.data))
    yield from (dataclasses.replace(block, text=t) for t in values.literal_texts(block.data))
