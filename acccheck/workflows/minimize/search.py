"""Shrinks a failing candidate. Each step is kept only if the same failure is still there.

"The same" means that the same aspect is wrong by more than rounding, and that an op from the guilty
source line is still in the function.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from torch import Tensor

from ...dumps.graph_dump import NO_BACKWARD, Subject
from ...plan import Op
from ...plan.slicing import ancestors
from ...plan.window import CroppedSlice, plain_copy
from . import script
from .evaluation import EagerFacts, InputBlock, InvalidCandidate, blocks_of, evaluate, with_window
from .runner import Candidate, CandidateRunner, FailingCandidate
from .script import Aspect, Observation
from .worker import WrongOutput


def only(subject: Subject, facts: EagerFacts, names: Collection[str]) -> Subject:
    """The subject with only the named ops, and those that they cannot do without.

    `facts` must be this subject's. Random ops always go, since compiled code draws other numbers.
    """
    spec = subject.spec
    kept = _with_containers(spec.ops, facts, set(names) - facts.random)
    read_inside = {used for op in spec.ops if op.name in kept for used in op.uses}
    read_outside = {used for op in spec.ops if op.name not in kept for used in op.uses}
    ends = (read_outside - read_inside - facts.effects) | set(spec.outputs)
    outputs = tuple(op.name for op in spec.ops if op.name in kept & ends & facts.tensors)
    ops = ancestors([op for op in spec.ops if op.name in kept], *outputs, *facts.effects)
    values = evaluate(subject, {op.name for op in ops}).taken
    with_grad = tuple(name for name in values if name in facts.with_grad & facts.tensors)
    smaller = dataclasses.replace(
        spec,
        ops=ops,
        outputs=outputs,
        subgraphs=script.needed_definitions(spec.subgraphs, (op.call for op in ops)),
        requires_grad=with_grad,
        backward=spec.backward if facts.with_grad.intersection(outputs) else NO_BACKWARD,
    )
    return Subject(smaller, values)


def returning(subject: Subject, facts: EagerFacts, outputs: Iterable[str]) -> Subject:
    """The subject with only these outputs, and without the ops that only the others needed."""
    narrowed = subject.with_spec(outputs=tuple(outputs))
    needed = ancestors(subject.spec.ops, *narrowed.spec.outputs, *facts.effects)
    return only(narrowed.with_spec(ops=needed), facts, {op.name for op in needed})


def _with_containers(ops: Iterable[Op], facts: EagerFacts, kept: set[str]) -> set[str]:
    """A tuple or a size cannot be an input: its op stays, or its readers go too if it is random."""
    plain, ops = facts.tensors | facts.numbers, list(ops)
    for op in ops:
        if not plain.issuperset(facts.random.intersection(op.uses)):
            kept.discard(op.name)
    for op in reversed(ops):
        if op.name in kept:
            kept.update(name for name in op.uses if name not in plain)
    return kept


def cut_to(subject: Subject, window: CroppedSlice) -> Subject:
    return Subject(subject.spec, {**window.values}).with_spec(ops=window.ops)


def resized(subject: Subject, old: int, new: int, start: int) -> Candidate:
    """The first guess at the subject with a size cut from `old` to `new` that eager can run."""
    for guess in with_window(subject, lambda window: window.resized(old, new, start)):
        with contextlib.suppress(InvalidCandidate):
            return Candidate.of(cut_to(subject, guess))
    raise InvalidCandidate("cannot run in eager at that size")


def contiguous(subject: Subject, names: list[str]) -> Subject:
    """The subject with a contiguous copy in place of each of these inputs."""
    plain = {name: plain_copy(subject.values[name]) for name in names}
    return Subject(subject.spec, subject.values | plain)


# A bug that only some inputs show gets this many seeds. They need no new compilation.
_SEEDS = 4
# Inputs with no more elements than this are as small as a reader needs, and each try compiles.
_SMALL_ENOUGH = 4
# With more elements than this in an input or in the wrong output, running a candidate takes longer
# than compiling it. Smaller windows have been tried by then, so there is little left to gain.
_LARGE, LARGE_SECONDS = 2**24, 90


class Shrinker:
    """A greedy search for a smaller candidate that still fails.

    Call `start` until a subject fails, and then the `shrink_` methods. Each proposes simpler
    candidates, and `best` is always the last one that failed in the same way. Once a candidate
    fails clear of any rounding, only such candidates are accepted.

    `anchor` is the guilty file:line, if known. Shrinking ends `seconds` after the start has failed.
    """

    best: FailingCandidate

    def __init__(
        self, runner: CandidateRunner, aspects: Collection[Aspect], anchor: str, seconds: float
    ) -> None:
        self._runner, self._aspects = runner, aspects
        self._anchor, self._seconds = anchor, seconds
        self._clean, self._started = False, 0.0
        self._tried: set[str] = set()
        self.tries = 0
        self.has_shrunk_ops = False  # whether `best` was tried without each op that is left
        # The imports without which `best` runs, and does not fail.
        self.imports_that_cause_it: set[str] = set()

    def start(self, candidate: Candidate) -> bool:
        """Returns whether the candidate shows the failure, and if so makes it `best`."""
        if not self._fails(candidate):
            return False
        self._aspects, self._started = [self.best.seen.aspect], time.monotonic()
        if not self._is_anchored(candidate.subject):
            self._anchor = ""
        return True

    def is_new(self, candidate: Candidate) -> bool:
        return candidate.script.for_trial() not in self._tried

    def restart_from(self, failing: FailingCandidate) -> None:
        self.best, self._clean, self.has_shrunk_ops = failing, failing.wrong.clean, False
        self.shrink_imports()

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
                self._offer(partial(contiguous, self._subject, list(block.views)))

    def shrink_imports(self) -> None:
        """Drops each of the user's passes and modules that the bug does not need.

        This ignores the time limit, since it decides whether the bug is PyTorch's.
        """
        self.imports_that_cause_it.clear()
        for field in ("passes", "imports"):
            for entry in getattr(self._subject.spec, field):
                rest = tuple(own for own in getattr(self._subject.spec, field) if own != entry)
                subject = self._subject.with_spec(**{field: rest})
                with contextlib.suppress(InvalidCandidate):  # the script names something of it
                    if not self._fails(dataclasses.replace(self.best.candidate, subject=subject)):
                        self.imports_that_cause_it.add(entry)

    def shrink_shapes(self) -> None:
        """Cuts each size to 2 or else to half, for as long as the bug stays."""
        if self._subject.spec.launches_triton:  # the sizes are in its grid and its constants too
            return
        for size in sorted({n for tensor in self._tensors for n in tensor.shape}, reverse=True):
            while size > 2 and self._largest_input() > _SMALL_ENOUGH:
                smaller = dict.fromkeys((2, max(2, size // 2)))
                size = next(filter(partial(self._resize, size), smaller), 0)

    def shrink_values(self) -> None:
        """Replaces the recorded data with seeded random numbers or short literals.

        This ignores the time limit: it needs no compilation, and it keeps the user's data private.
        """
        blocks = self.best.candidate.blocks
        ordinary = [_seeded(block, next(script.seeded_texts(block.data))) for block in blocks]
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

    @property
    def _tensors(self) -> list[Tensor]:
        return [value for value in self._subject.values.values() if isinstance(value, Tensor)]

    def _largest_input(self) -> int:
        return max(map(Tensor.numel, self._tensors), default=0)

    def _drop_outputs(self) -> None:
        def keep(outputs: Collection[str]) -> bool:
            facts = self.best.candidate.facts
            return self._offer(lambda: returning(self._subject, facts, outputs))

        outputs = self._subject.spec.outputs
        if len(outputs) > 1 and not (self.best.seen.output and keep([self.best.seen.output])):
            for name in outputs:
                keep([other for other in self._subject.spec.outputs if other != name])

    def _drop_chunks(self, size: int) -> bool:
        names, progress = [op.name for op in self._subject.spec.ops], False
        for start in reversed(range(0, len(names), size)):
            present = {op.name for op in self._subject.spec.ops}
            if (rest := present.difference(names[start : start + size])) != present:
                cut = partial(only, self._subject, self.best.candidate.facts, rest)
                progress |= self._offer(cut, smaller=True)
        return progress

    def _resize(self, old: int, new: int) -> bool:
        """Tries a smaller size, keeping the part around the worst element."""
        wrong = self.best.wrong
        places = [at for at, size in zip(wrong.position, wrong.shape, strict=False) if size == old]
        start = max(0, places[0] - new + 1) if places else 0
        with contextlib.suppress(InvalidCandidate):
            return self._has_time() and self._fails(resized(self._subject, old, new, start))
        return False

    def _refill(self, blocks: list[InputBlock]) -> bool:
        now = self.best.candidate
        # Other seeds would take away the luck of the blocks that are seeded already.
        free = any(b.seeded for b in blocks) and not any(b.seeded for b in now.blocks)
        for seed in range(_SEEDS) if free and not self.is_large else [now.seed]:
            made = script.filled(blocks, seed, now.subject.spec.device)
            with contextlib.suppress(InvalidCandidate):
                if self._fails(dataclasses.replace(now, blocks=made, seed=seed)):
                    return True
        return False

    def _offer(self, make: Callable[[], Subject], *, smaller: bool = False) -> bool:
        most = len(self._subject.spec.ops) - 1 if smaller else math.inf
        with contextlib.suppress(InvalidCandidate):
            if self._has_time() and 0 < len((subject := make()).spec.ops) <= most:
                is_kept = self._is_anchored(subject) and self.is_new(own := Candidate.of(subject))
                return is_kept and self._fails(own)
        return False

    def _has_time(self) -> bool:
        limit = min(self._seconds, LARGE_SECONDS) if self.is_large else self._seconds
        return time.monotonic() < self._started + limit

    def _is_anchored(self, subject: Subject) -> bool:
        return not self._anchor or any(op.source == self._anchor for op in subject.spec.ops)

    def _fails(self, candidate: Candidate) -> bool:
        self.tries += 1
        self._tried.add(candidate.script.for_trial())
        for failing in self._runner.run(candidate, self._aspects):
            if failing.wrong.clean or not self._clean:
                self.best, self._clean = failing, failing.wrong.clean
                return True
        return False


def _seeded(block: InputBlock, text: str) -> InputBlock:
    return dataclasses.replace(block, text=text, seeded=True)


def _other_fillings(block: InputBlock) -> Iterator[InputBlock]:
    yield from (_seeded(block, text) for text in script.seeded_texts(block.data))
    yield from (dataclasses.replace(block, text=t) for t in script.literal_texts(block.data))


def rejected_candidates(whole: Subject) -> Iterator[FailingCandidate]:
    """For a call that eager rejects, and that the compiled code answers with numbers.

    Yields the op at which eager raises, alone, and then with all the ops before it.
    """
    ops = whole.spec.ops

    def raises(count: int) -> bool:
        try:
            evaluate(whole.with_spec(ops=ops[:count]))
        except InvalidCandidate:
            return True
        return False

    if (count := bisect.bisect_left(range(len(ops) + 1), True, key=raises)) > len(ops):
        return
    *before, last = ops[:count]
    silent = dataclasses.replace(last, call="None")
    for kept in dict.fromkeys([(last,), (*before, last)]):
        facts = evaluate(whole.with_spec(ops=(*before, silent)), {op.name for op in kept})
        if not (facts.tensors | facts.numbers).issuperset(facts.taken):
            continue
        subject = Subject(whole.spec, facts.taken).with_spec(
            ops=kept, outputs=(last.name,), requires_grad=(), backward=NO_BACKWARD
        )
        facts.effects.discard(last.name)
        # Other values may be valid ones, so the script keeps these: in its text, if they are few.
        blocks = tuple(
            dataclasses.replace(block, text=next(script.literal_texts(block.data), ""))
            for block in blocks_of(facts.taken, whole=False)
        )
        plain = [subject.with_spec(imports=(), passes=())] if subject.spec.imports else []
        for own in (*plain, subject):
            seen = Observation(Aspect.RAISES, "out")
            yield FailingCandidate(Candidate(own, facts, blocks), seen, WrongOutput(0, ""))
