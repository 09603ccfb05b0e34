"""Shrinks a failing candidate. Each step is kept only if the same failure is still there.

"The same" means that the same aspect is wrong by more than rounding, and that an op from the guilty
source line is still in the function.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...base.log import say
from ...dumps.graph_dump import NO_BACKWARD, Subject
from ...plan.slicing import ancestors
from ...plan.window import CroppedSlice, plain_copy
from . import script
from .evaluation import EagerFacts, InputBlock, InvalidCandidate, blocks_of, evaluate, with_window
from .runner import CandidateRunner
from .script import Aspect, Candidate, FailingCandidate, Observation, WrongOutput


def only(subject: Subject, facts: EagerFacts, names: Collection[str]) -> Subject:
    """The subject with only the named ops, and those that they cannot do without.

    `facts` must be this subject's. Random ops always go, since compiled code draws other numbers.
    """
    spec = subject.spec
    # A tuple or a size cannot be an input: its op stays, or its readers go too if it is random.
    lost = facts.random - facts.plain
    kept = {op.name for op in spec.ops if op.name in names and lost.isdisjoint(op.uses)}
    kept -= facts.random
    for op in reversed(spec.ops):
        if op.name in kept:
            kept.update(name for name in op.uses if name not in facts.plain)
    read_inside = {used for op in spec.ops if op.name in kept for used in op.uses}
    read_outside = {used for op in spec.ops if op.name not in kept for used in op.uses}
    ends = (read_outside - read_inside - facts.effects) | set(spec.outputs)
    outputs = tuple(op.name for op in spec.ops if op.name in kept & ends & facts.tensors)
    ops = ancestors([op for op in spec.ops if op.name in kept], *outputs, *facts.effects)
    values = evaluate(subject, {op.name for op in ops}).taken
    return Subject(spec, values).with_spec(
        ops=ops,
        outputs=outputs,
        subgraphs=script.needed_definitions(spec.subgraphs, (op.call for op in ops)),
        requires_grad=tuple(name for name in values if name in facts.with_grad & facts.tensors),
        backward=spec.backward if facts.with_grad.intersection(outputs) else NO_BACKWARD,
    )


def cut_to(subject: Subject, window: CroppedSlice) -> Subject:
    return Subject(subject.spec, {**window.values}).with_spec(ops=window.ops)


# A bug that only some inputs show gets this many seeds. They need no new compilation.
_SEEDS = 4
# Inputs with no more elements than this are as small as a reader needs, and each try compiles.
_SMALL_ENOUGH = 4
# With more elements than this in an input or in the wrong output, running a candidate takes longer
# than compiling it. Smaller windows have been tried by then, so there is little left to gain.
_LARGE, _LARGE_SECONDS = 2**24, 90


class Shrinker:
    """A greedy search for a smaller candidate that still fails.

    Call `start` until a subject fails, and then `shrink`. Each of its steps proposes simpler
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
        self._tried: list[str] = []
        self.has_shrunk_ops = False  # whether `best` was tried without each op that is left
        # The imports without which `best` runs, and does not fail.
        self.imports_that_cause_it: set[str] = set()

    def start(self, candidate: Candidate) -> bool:
        """Returns whether the candidate shows the failure, and if so makes it `best`."""
        if not (found := self._run(candidate)):
            return False
        self.best, self._aspects, self._started = found[0], [found[0].seen.aspect], time.monotonic()
        if not self._is_anchored(candidate.subject):
            self._anchor = ""
        return True

    def shrink(self) -> Iterator[FailingCandidate]:
        """Yields the smallest candidate and then, should that fail only by luck, the first one."""
        first = self.best
        say(f"reproduced: {first.size()}")
        if self._is_large():
            limit = _LARGE_SECONDS
            say(f"each try takes long at this size, so shrinking stops after {limit} s at most")
        for name, step in (
            ("ops", self._shrink_ops),
            ("settings", self._shrink_settings),
            ("shapes", self._shrink_shapes),
            *([("imports", self._shrink_imports)] if first.spec.imports else []),
            ("values", self._shrink_values),
        ):
            step()
            say(f"shrank the {name}: {self.best.size()}, after try {len(self._tried)}")
        yield self.best
        if self.best is not first:
            self.best, self.has_shrunk_ops = first, False
            self._shrink_imports()
            yield self.best

    def is_new(self, candidate: Candidate) -> bool:
        return candidate.for_trial() not in self._tried

    def _is_large(self) -> bool:
        return max(map(math.prod, [*self._shapes(), self.best.wrong.shape])) > _LARGE

    def _shrink_ops(self) -> None:
        """Drops outputs, and then runs of ops that halve in length, as delta debugging does."""
        self._drop_outputs()
        chunk = max(1, len(self.best.spec.ops) // 2)
        while self._drop_chunks(chunk) or chunk > 1:
            chunk = max(1, min(chunk, len(self.best.spec.ops)) // 2)
        self._drop_outputs()
        self.has_shrunk_ops = self._has_time()

    def _shrink_settings(self) -> None:
        """Drops each compile option, mode and unusual layout that the bug does not need."""
        plain = {"dynamic": False, "warm": False, "no_grad": False, "autocast": "", "options": {}}
        for name, value in plain.items():
            if getattr(self.best.spec, name) != value:
                self._offer(self.best.subject.with_spec(**{name: value}))
        for key in self.best.spec.options:
            rest = {k: v for k, v in self.best.spec.options.items() if k != key}
            self._offer(self.best.subject.with_spec(options=rest))
        if self.best.spec.requires_grad:
            self._offer(self.best.subject.with_spec(requires_grad=(), backward=NO_BACKWARD))
        for block in self.best.blocks:
            if list(block.views.values()) != ["{}"]:
                values = self.best.subject.values
                copies = {name: plain_copy(values[name]) for name in block.views}
                self._offer(Subject(self.best.spec, values | copies))

    def _shrink_imports(self) -> None:
        """Drops each of the user's passes and modules that the bug does not need.

        This ignores the time limit, since it decides whether the bug is PyTorch's.
        """
        self.imports_that_cause_it.clear()
        for field in ("passes", "imports"):
            for entry in getattr(self.best.spec, field):
                rest = tuple(own for own in getattr(self.best.spec, field) if own != entry)
                subject = self.best.subject.with_spec(**{field: rest})
                with contextlib.suppress(InvalidCandidate):  # the script names something of it
                    if not self._fails(replace(self.best, subject=subject)):
                        self.imports_that_cause_it.add(entry)

    def _shrink_shapes(self) -> None:
        """Cuts each size to 2 or else to half, for as long as the bug stays."""
        if self.best.spec.launches_triton:  # the sizes are in its grid and its constants too
            return
        for size in sorted({n for shape in self._shapes() for n in shape}, reverse=True):
            while size > 2 and max(map(math.prod, self._shapes())) > _SMALL_ENOUGH:
                smaller = dict.fromkeys((2, max(2, size // 2)))
                size = next(filter(partial(self._resize, size), smaller), 0)

    def _shrink_values(self) -> None:
        """Replaces the recorded data with seeded random numbers or short literals.

        This ignores the time limit: it needs no compilation, and it keeps the user's data private.
        """
        blocks = self.best.blocks
        if not blocks or self._refill([next(_fillings(block)) for block in blocks]):
            return
        for index, block in enumerate(blocks):
            now = self.best.blocks
            for other in _fillings(block):
                if self._refill([*now[:index], other, *now[index + 1 :]]):
                    break

    def _shapes(self) -> list[tuple[int, ...]]:
        return [v.shape for v in self.best.subject.values.values() if isinstance(v, Tensor)]

    def _drop_outputs(self) -> None:
        outputs, wrong = self.best.spec.outputs, self.best.seen.output
        if len(outputs) > 1 and not (wrong and self._keep_outputs((wrong,))):
            for name in outputs:
                self._keep_outputs(tuple(own for own in self.best.spec.outputs if own != name))

    def _keep_outputs(self, outputs: tuple[str, ...]) -> bool:
        """Tries only these outputs, without the ops that only the others needed."""
        ops = ancestors(self.best.spec.ops, *outputs, *self.best.facts.effects)
        narrowed = self.best.subject.with_spec(outputs=outputs, ops=ops)
        return self._keep_ops(narrowed, {op.name for op in ops}, most=len(ops))

    def _drop_chunks(self, size: int) -> bool:
        names, progress = [op.name for op in self.best.spec.ops], False
        for start in reversed(range(0, len(names), size)):
            present = {op.name for op in self.best.spec.ops}
            if (rest := present.difference(names[start : start + size])) != present:
                progress |= self._keep_ops(self.best.subject, rest, most=len(present) - 1)
        return progress

    def _keep_ops(self, subject: Subject, names: Collection[str], most: int) -> bool:
        """Tries only these ops and those that they need, if that leaves no more than `most`."""
        with contextlib.suppress(InvalidCandidate):
            if self._has_time():
                part = only(subject, self.best.facts, names)
                return 0 < len(part.spec.ops) <= most and self._offer(part)
        return False

    def _resize(self, old: int, new: int) -> bool:
        """Tries a smaller size that keeps the part around the worst element."""
        wrong, subject = self.best.wrong, self.best.subject
        places = [at for at, size in zip(wrong.position, wrong.shape, strict=False) if size == old]
        start = max(0, places[0] - new + 1) if places else 0
        with contextlib.suppress(InvalidCandidate):
            return self._has_time() and self._fails(_resized(subject, old, new, start))
        return False

    def _refill(self, blocks: list[InputBlock]) -> bool:
        # Other seeds would take away the luck of the blocks that are seeded already.
        free = any(b.seeded for b in blocks) and not any(b.seeded for b in self.best.blocks)
        for seed in range(_SEEDS) if free and not self._is_large() else [self.best.seed]:
            with contextlib.suppress(InvalidCandidate):
                if self._fails(self.best.filled(blocks, seed)):
                    return True
        return False

    def _offer(self, subject: Subject) -> bool:
        with contextlib.suppress(InvalidCandidate):
            if self._has_time() and self._is_anchored(subject):
                return self.is_new(candidate := Candidate.of(subject)) and self._fails(candidate)
        return False

    def _has_time(self) -> bool:
        limit = min(self._seconds, _LARGE_SECONDS) if self._is_large() else self._seconds
        return time.monotonic() < self._started + limit

    def _is_anchored(self, subject: Subject) -> bool:
        return not self._anchor or any(op.source == self._anchor for op in subject.spec.ops)

    def _fails(self, candidate: Candidate) -> bool:
        for failing in self._run(candidate):
            if failing.wrong.clean or not self.best.wrong.clean:
                self.best = failing
                return True
        return False

    def _run(self, candidate: Candidate) -> list[FailingCandidate]:
        self._tried.append(candidate.for_trial())
        return self._runner.run(candidate, self._aspects)


def _resized(subject: Subject, old: int, new: int, start: int) -> Candidate:
    """The first guess at the subject with a size cut from `old` to `new` that eager can run."""
    for guess in with_window(subject, lambda window: window.resized(old, new, start)):
        with contextlib.suppress(InvalidCandidate):
            return Candidate.of(cut_to(subject, guess))
    raise InvalidCandidate("cannot run in eager at that size")


def _fillings(block: InputBlock) -> Iterator[InputBlock]:
    yield from (replace(block, text=text, seeded=True) for text in script.seeded_texts(block.data))
    yield from (replace(block, text=text) for text in script.literal_texts(block.data))


def rejected_candidates(whole: Subject) -> Iterator[FailingCandidate]:
    """For a call that eager rejects, and that the compiled code answers with numbers.

    Yields the op at which eager raises, alone, and then with all the ops before it.
    """
    ops = whole.spec.ops

    def raises(count: int) -> bool:
        with contextlib.suppress(InvalidCandidate):
            evaluate(whole.with_spec(ops=ops[:count]))
            return False
        return True

    if (count := bisect.bisect_left(range(len(ops) + 1), True, key=raises)) > len(ops):
        return
    *before, last = ops[:count]
    silent = replace(last, call="None")
    for kept in dict.fromkeys([(last,), (*before, last)]):
        facts = evaluate(whole.with_spec(ops=(*before, silent)), {op.name for op in kept})
        if not facts.plain.issuperset(facts.taken):
            continue
        subject = Subject(whole.spec, facts.taken).with_spec(
            ops=kept, outputs=(last.name,), requires_grad=(), backward=NO_BACKWARD
        )
        facts.effects.discard(last.name)
        # Other values may be valid ones, so the script keeps these: in its text, if they are few.
        blocks = blocks_of(facts.taken, whole=False)
        blocks = [replace(b, text=next(script.literal_texts(b.data), "")) for b in blocks]
        plain = [subject.with_spec(imports=(), passes=())] if subject.spec.imports else []
        for own in (*plain, subject):
            seen = Observation(Aspect.RAISES, "out")
            yield Candidate(own, facts, blocks, 0).failing(seen, WrongOutput())
