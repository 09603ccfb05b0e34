"""The fast path of a site whose kernel matches the running error estimate, not eager itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import Band, Fit, all_inside, has_nan
from ...base.interrupts import ignoring, reraise_interrupt
from ...trace.tape import RoundingPoint, Tape
from ..estimate import Estimate, Source
from ..replay import FAILURES
from ..spread import estimate_of, has_spread
from .any_size import SAMPLES, AnySizeCheck, Sample
from .generated import SIGNATURES, GeneratedCheck, signature

# Estimates spent on finding the error terms that a site can do without, and how often it may
# turn out to need more before it gets them all.
_PRUNING_TRIALS, _PRUNINGS = 48, 4
# Most sites only ever see one or two sets of sizes, and need no program for any others.
_FIRST_WAIT = 2


class EstimatePath:
    """Generated programs that run the estimate, one for each set of sizes that keeps coming.

    They hold only the error terms that the site has needed, so they grant less than the estimate
    in `decide` does. Nothing here can fail a launch.
    """

    def __init__(self, pinned: Collection[int] | None = None) -> None:
        """`pinned` is as for `Judge`."""
        self._pinned = pinned or ()
        self._any_size: AnySizeCheck | None = None
        self._samples: list[Sample] = []
        # New sizes to let pass before the next samples are taken, and the wait after that.
        self._waiting, self._wait = (math.inf if pinned is None else _FIRST_WAIT), _FIRST_WAIT
        self._wide: torch.dtype | None = None
        self._roundings: frozenset[RoundingPoint] = frozenset()
        self._muted: frozenset[Source] | None = None
        self._programs: dict[Hashable, GeneratedCheck | None] = {}
        self._prunings = 0
        self._offsets_matter = False

    @property
    def needs_estimate(self) -> bool:
        return self._wide is not None

    def use_estimate(self, roundings: frozenset[RoundingPoint]) -> None:
        """From now on, compare with a float32 replay that makes these 16-bit roundings."""
        if self._wide is None or roundings != self._roundings:
            self._wide, self._roundings, self._programs = torch.float32, roundings, {}
            self._any_size, self._samples = None, []

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        """Whether a program for these sizes is ready, and passes the launch."""
        sizes = signature(inputs, self._offsets_matter) if self._programs else None
        program = self._programs.get(sizes) or self._any_size
        try:
            fit = Fit.OUTSIDE if program is None else program.passes(inputs, actual)
        except FAILURES as error:
            reraise_interrupt(error)
            return Fit.OUTSIDE  # the plain replay will tell whether the error is the reference's
        # Only eager can tell whether a NaN comes of this kernel's own choice of roundings.
        if fit is Fit.INSIDE_MAYBE_NAN and self._roundings and has_nan(actual):
            return Fit.OUTSIDE
        return fit

    def prepare(
        self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], *, at_once: bool
    ) -> None:
        """After a pass: have a program ready, `at_once` or when these sizes have come twice."""
        self._offsets_matter |= tape.reads_past_views
        sizes = signature(inputs, self._offsets_matter)
        if sizes not in self._programs:
            self._programs[sizes] = None
            if len(self._programs) > SIGNATURES:
                del self._programs[next(iter(self._programs))]
            self._waiting -= 1
            if self._waiting < 0:
                self._sample(tape, inputs, actual)
            if not at_once:
                return
        if self._prune(tape, inputs, actual) or self._programs[sizes] is None:
            with ignoring(*FAILURES):
                self._programs[sizes] = GeneratedCheck(
                    tape, inputs, functools.partial(self._bands, tape)
                )

    def _sample(self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor]) -> None:
        """Works towards a program for sizes that have not come yet."""
        self._prune(tape, inputs, actual)
        if self._any_size and self._any_size.covers(inputs):
            return
        try:
            bands = functools.partial(self._bands, tape)
            self._samples.append(Sample.of(tape, inputs, bands, self._pinned))
            if len(self._samples) == SAMPLES:
                self._any_size, self._samples = AnySizeCheck(self._samples, self._pinned), []
        except FAILURES as error:
            reraise_interrupt(error)
            self._samples, self._waiting, self._wait = [], self._wait, 4 * self._wait

    def _prune(self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor]) -> bool:
        """Mute the error terms that this launch, and those before it, pass without."""

        def suffices(muted: frozenset[Source], share: float) -> bool:
            return _holds(self._estimator(muted)(tape, inputs), actual, share)

        if has_spread(tape):  # it has no terms to mute
            return False
        if self._muted is not None and (not self._muted or suffices(self._muted, 1)):
            return False
        whole = self._estimator(None)(tape, inputs)
        if not _holds(whole, actual):
            return False
        self._prunings += 1
        sources = [s for s in whole.sources if self._muted is None or s in self._muted]
        groups = [sources] if self._prunings <= _PRUNINGS else []
        # Keep room to spare where there is some, or the next launch would miss.
        share, muted = 0.5 if suffices(frozenset(), 0.5) else 1, frozenset[Source]()
        for _ in range(_PRUNING_TRIALS):
            if not groups:
                break
            group = groups.pop()
            if suffices(muted.union(group), share):
                muted = muted.union(group)
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        self._muted, self._programs = muted, dict.fromkeys(self._programs)
        self._any_size, self._samples = None, []
        return True

    def _bands(self, tape: Tape, inputs: Sequence[Any]) -> tuple[list[Band], list[Tensor]]:
        estimate = self._estimator(self._muted)(tape, inputs)
        return estimate.bands(), estimate.alarms

    def _estimator(self, muted: frozenset[Source] | None) -> Callable[..., Estimate]:
        return functools.partial(
            estimate_of, wide=self._wide, roundings=self._roundings, muted=muted or ()
        )


def _holds(estimate: Estimate, actual: Sequence[Tensor], share: float = 1) -> bool:
    """Whether every output is within this share of the estimate."""
    try:
        bands = estimate.bands()
    except FAILURES as error:
        reraise_interrupt(error)
        return False
    return bool(all_inside(actual, [band.times(share) for band in bands], estimate.alarms))
