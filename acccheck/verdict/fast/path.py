"""Judging a tape's launches over time: the fast path where it applies, and else the decision."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import Band, Fit, plain
from ...base.interrupts import ignoring
from ...base.isolation import no_grad_or_autocast
from ...trace.asserts import may_assert
from ...trace.record import Reference
from ...trace.tape import RoundingPoint, Tape
from ..conditioning import differs_visibly, magnifying_op
from ..decide import Criteria, Decision, Hints, allowance_round_eager, decide
from ..estimate import Estimate
from ..replay import FAILURES
from ..spread import has_spread
from .eager_path import EagerPath
from .estimate_path import EstimatePath
from .generated import GeneratedCheck, signature


class FastPath:
    """Remembers how earlier launches passed, so that later ones pass with less work.

    It can only accept. Whatever it does not accept goes to `decide`, and a failure is always that
    of `decide` with no hints. It keeps no tensor of a launch.
    """

    def __init__(
        self, reference: Reference, criteria: Criteria, pinned: Collection[int] | None = None
    ) -> None:
        self._reference, self._criteria = reference, criteria
        self._direct: EagerPath | None = None  # while eager matches and may be called unwatched
        self._site = EstimatePath(pinned)
        self._roundings: frozenset[RoundingPoint] = frozenset()
        self._searches = 0  # launches that would have gained from better roundings
        # The op that made the last decided pass prove little.
        self.ill_conditioned: str | None = None
        # The whole estimate at the sizes of a failure, while it has told right from wrong.
        self._failing: tuple[Hashable, GeneratedCheck] | None = None
        self._estimate_misleads = False

    def accepts(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        way = self._direct or self._site
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            if self._direct:
                return self._direct.passes_eagerly(inputs, actual)
            with no_grad_or_autocast():
                return way.passes(inputs, actual)
        return way.passes(inputs, actual)

    def fits_after_failure(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit | None:
        """For a kernel that is known to be wrong: how this launch fits the estimate.

        None unless the estimate's suspects proved wrong at these sizes, and none ever proved right.
        """
        if self._failing is None or self._failing[0] != signature(inputs, True):
            return None
        with no_grad_or_autocast(), ignoring(*FAILURES):
            return self._failing[1].passes(inputs, actual)
        return None

    def decide(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        criteria: Criteria,
        failed_outputs: Mapping[int, bool] | None = None,
    ) -> Decision:
        """The decision on a launch that was not accepted, which the fast path then learns from.

        `convicted` is for the later pieces of a launch that has failed, as in `Hints`.
        """
        failed_outputs = failed_outputs or {}
        # A search for roundings that keeps finding none is made at the 1st, 2nd, 4th... need.
        search = not failed_outputs and (self._searches + 1).bit_count() == 1
        hints = Hints(self._roundings.intersection(tape.rounding_points), search, failed_outputs)
        decision = decide(tape, inputs, actual, eager, criteria, hints)
        self._searches += decision.missed_many and bool(tape.rounding_points)
        if hints != Hints() and (
            decision.suspects or decision.wrong.keys() - failed_outputs.keys()
        ):
            decision = decide(
                tape, inputs, actual, eager, criteria, Hints(failed_outputs=failed_outputs)
            )
        if decision.unlike_eager:
            self._roundings = decision.roundings
        if decision.passed and not failed_outputs:
            self._learn_pass(decision)
        elif decision.estimate_was_right and all(decision.estimate_was_right.values()):
            self._learn_failure(decision)
        return decision

    def _learn_pass(self, decision: Decision) -> None:
        tape, inputs, actual = decision.tape, decision.inputs, decision.actual
        unlike = decision.unlike_eager
        visible = [at for at in unlike if differs_visibly(actual[at], decision.eager[at])]
        self.ill_conditioned = magnifying_op(tape, inputs, visible) if visible else None
        if unlike and not decision.estimate_sufficed:
            self._failing, self._estimate_misleads = None, True
            return
        self._direct = None
        if self._criteria.comparator is not None:
            return
        if unlike or tape.of_graph:
            self._site.use_estimate(decision.roundings)
        if not self._site.needs_estimate and _may_run_unwatched(tape):
            near = [allowance_round_eager(tape, slot) for slot in tape.outputs]
            band = functools.partial(_band, self._criteria, near)
            self._direct = EagerPath(self._reference, tape, inputs, band)
        elif self._criteria.tolerances is None and tape.reusable:
            self._site.prepare(tape, inputs, actual, at_once=decision.criteria.will_repeat)

    def _learn_failure(self, decision: Decision) -> None:
        tape, inputs, chosen = decision.tape, decision.inputs, decision.roundings
        sizes = signature(inputs, True)
        is_known = self._failing is not None and self._failing[0] == sizes
        if is_known or self._estimate_misleads or has_spread(tape) or not tape.reusable:
            return
        doubts_others = any(at not in decision.wrong for at in decision.estimate_suspects)
        if self._criteria.tolerances is not None or doubts_others:
            return

        def bands(given: Sequence[Any]) -> tuple[list[Band], list[Tensor]]:
            estimate = Estimate(tape, given, torch.float32, chosen)
            return estimate.bands(), estimate.alarms

        with ignoring(*FAILURES):
            self._failing = sizes, GeneratedCheck(tape, inputs, bands)


def _band(criteria: Criteria, near: Sequence[float], at: int, eager: Tensor) -> Band:
    if (fixed := criteria.fixed(eager.dtype)) is None:
        return Band(eager, near[at])
    # Rounding to 16 bits in the short comparison must not widen the user's tolerance.
    share = 1 - 4 * torch.finfo(plain(eager).dtype).eps
    return Band(eager, fixed[0] * share, plain(eager).new_full((), fixed[1] * share))


def _may_run_unwatched(tape: Tape) -> bool:
    return not tape.random and not any(
        step.saved_extremum
        or (may_assert(step.op) and tape.values[step.results[0]].device.type != "cpu")
        for step in tape.steps
    )
