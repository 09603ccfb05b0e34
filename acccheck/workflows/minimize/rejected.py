"""Candidates for a call that eager rejects, and that the compiled code answers with numbers."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator

from ...plan.subject import NO_BACKWARD, Subject
from . import values
from .evaluation import InvalidCandidate, evaluate
from .memory import blocks_of
from .script import Aspect, Observation
from .search import FailingCandidate
from .trials import Candidate
from .worker import WrongOutput

_SUMMARY = "eager raises, and the compiled function returns numbers"


def candidates(whole: Subject) -> Iterator[FailingCandidate]:
    """The op at which eager raises, alone; and then with all the ops before it."""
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
        spec = dataclasses.replace(
            whole.spec, ops=kept, outputs=(last.name,), requires_grad=(), backward=NO_BACKWARD
        )
        facts.effects.discard(last.name)
        # Other values may be valid ones, so the script keeps these: in its text, if they are few.
        blocks = tuple(
            dataclasses.replace(block, text=next(values.literal_texts(block.data), ""))
            for block in blocks_of(facts.taken, whole=False)
        )
        candidate = Candidate(Subject(spec, facts.taken), facts, blocks)
        yield FailingCandidate(
            candidate, Observation(Aspect.RAISES, "out"), WrongOutput(0, _SUMMARY)
        )
