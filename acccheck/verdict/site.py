"""What a judge learns about its launch site: which replay matches the kernel, and how cheaply."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import roundings
from .compare import Band, Fit, all_inside, any_set, has_nan
from .estimate import Estimate, Source
from .program import SIGNATURES, Program, signature
from .replay import FAILURES
from .tape import SCALARS, Edge, Tape

# Estimates spent on finding the error terms that a site can do without, and how often it may
# turn out to need more before it gets them all.
_PRUNING_TRIALS, _PRUNINGS = 48, 4


class Site:
    """The estimate that passes a site's launches. Nothing here can fail one."""

    def __init__(self) -> None:
        self._closest: frozenset[Edge] = frozenset()  # the best roundings, even if not good enough
        self._wide: torch.dtype | None = None
        self._roundings: frozenset[Edge] = frozenset()
        self._muted: frozenset[Source] | None = None
        self._programs: dict[Hashable, Program | None] = {}
        self._misses = self._prunings = 0
        self._offsets_matter = False

    @property
    def needs_estimate(self) -> bool:
        return self._wide is not None

    def likely_roundings(self, tape: Tape) -> list[frozenset[Edge]]:
        """Guesses at the roundings of a kernel that no set of them matches."""
        # The search may have rounded a constant only to make up for the kernel's error.
        unscaled = frozenset(edge for edge in self._closest if edge[1] != SCALARS)
        # And the kernel's error may have kept it from seeing a rounding that the kernel does make.
        reloading = unscaled | roundings.of_outputs(tape)
        return list(dict.fromkeys((self._roundings, self._closest, unscaled, reloading)))

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        """Whether a program for these sizes is ready, and passes the launch."""
        program = (
            self._programs.get(signature(inputs, self._offsets_matter)) if self._programs else None
        )
        try:
            fit = Fit.OUTSIDE if program is None else program.passes(inputs, actual)
        except FAILURES:
            return Fit.OUTSIDE  # the plain replay will tell whether the error is the reference's
        # Only eager can tell whether a NaN comes of this kernel's own choice of roundings.
        if fit is Fit.INSIDE_MAYBE_NAN and self._roundings and has_nan(actual):
            return Fit.OUTSIDE
        return fit

    def outside(self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor]) -> set[int]:
        """The outputs that the estimate cannot pass, with the best roundings that can be found."""
        left = _outside(Estimate(tape, inputs, torch.float32, self._roundings), actual)
        self._misses += bool(left)
        if left and tape.edges and self._misses.bit_count() == 1:  # the 1st, 2nd, 4th... miss
            with contextlib.suppress(*FAILURES):
                for found in roundings.candidates(tape, inputs, actual, self._roundings):
                    self._closest = found
                    others = _outside(Estimate(tape, inputs, torch.float32, found), actual)
                    left &= others
                    if not others:
                        self._roundings, self._programs = found, {}
                        break
        if not left and self._wide is None:
            self._wide, self._programs = torch.float32, {}
        return left

    def prepare(self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor]) -> None:
        """After a pass: have a program ready, once these sizes have come twice."""
        self._offsets_matter |= tape.reads_past_views
        sizes = signature(inputs, self._offsets_matter)
        if sizes not in self._programs:
            self._programs[sizes] = None
            if len(self._programs) > SIGNATURES:
                del self._programs[next(iter(self._programs))]
            return
        if self._prune(tape, inputs, actual) or self._programs[sizes] is None:
            with contextlib.suppress(*FAILURES):
                self._programs[sizes] = Program(tape, inputs, functools.partial(self._bands, tape))

    def _prune(self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor]) -> bool:
        """Mute the error terms that this launch, and those before it, pass without."""

        def suffices(muted: frozenset[Source], share: float) -> bool:
            return not _outside(self._estimator(muted)(tape, inputs), actual, share)

        if self._muted is not None and (not self._muted or suffices(self._muted, 1)):
            return False
        whole = self._estimator(None)(tape, inputs)
        if _outside(whole, actual):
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
        return True

    def _bands(self, tape: Tape, inputs: Sequence[Any]) -> tuple[list[Band], list[Tensor]]:
        estimate = self._estimator(self._muted)(tape, inputs)
        return estimate.bands(), estimate.alarms

    def _estimator(self, muted: frozenset[Source] | None) -> Callable[..., Estimate]:
        return functools.partial(
            Estimate, wide=self._wide, roundings=self._roundings, muted=muted or ()
        )


def _outside(estimate: Estimate, actual: Sequence[Tensor], share: float = 1) -> set[int]:
    """The outputs that are not within this share of the estimate."""
    try:
        bands = estimate.bands()
    except FAILURES:
        bands = []
    if not bands or any_set(estimate.alarms):
        return set(range(len(actual)))
    return {
        at for at, band in enumerate(bands) if not all_inside([actual[at]], [band.times(share)])
    }
