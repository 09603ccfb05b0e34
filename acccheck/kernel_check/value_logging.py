"""Writes what a wrapper's launches compute to the log of a whole-graph check."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.copies import has_memory, storage_key
from ..base.skips import Skip, SkipReason
from ..graphs.value_log import DrawLog, Logged, LoggedCall, LoggedDraw, ValueLog
from ..plan import code, slicing
from ..reference import eager
from ..trace import draws, effects, ops
from ..trace.draws import Draw
from ..trace.effects import EffectCall
from .launch_loop import Listener, SavedInput, SavedInputs
from .schedule import KernelCheck, LaunchSchedule, LaunchSite


class ValueLogging(Listener):
    """Logs the launches of one call. It is told after the kernel check, so it sees a fallback.

    A fault in here stops the logging, and the whole-graph check then reports it as a skip.
    """

    def __init__(self, schedule: LaunchSchedule, log: ValueLog) -> None:
        self._schedule, self._log = schedule, log
        self.needs = {check for check in schedule.checks if check.draws}
        self._arguments: Sequence[Any] = ()
        self._call: tuple[LoggedCall, Draw | None, EffectCall] | None = None  # that is running
        self._latest: weakref.WeakValueDictionary[int, Logged] = weakref.WeakValueDictionary()
        # Collectives whose results are not there before they have been waited for.
        self._in_flight: list[tuple[LoggedCall, list[Tensor]]] = []
        log.is_entered = True
        log.expected_calls.update(s.step.effect for s in schedule.sites if s.step.effect)
        log.planned |= schedule.effects
        log.draws.may_lack_some |= any(map(_may_draw_unseen, schedule.sites))

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        if self._log.error is None:
            with torch.inference_mode(False):
                self._before(site, arguments)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        if self._log.error is None:
            with torch.inference_mode(False):
                if site.ending and site.ending in self.needs:
                    self._log_draws(site.ending, saved[site.ending])
                self._after(site, results)

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        self._log.error = self._log.error or Skip(reason)

    def _before(self, site: LaunchSite, arguments: Sequence[Any]) -> None:
        self._arguments = arguments
        if self._log.on_write:
            self._log.on_write([arguments[at] for at in site.written])
        if site.step.call is not None:
            self._begin_effect(site, *arguments[site.step.call])

    def _after(self, site: LaunchSite, results: Sequence[Any]) -> None:
        arguments, self._arguments = self._arguments, ()
        is_library = False
        if self._call:
            self._end_effect(None if site.step.returns is None else results[site.step.returns])
        elif site.kernel and site.step.effect != effects.WAIT:
            is_library = not site.is_generated or bool(
                site.ending and site.ending.has_op(ops.MATMULS)
            )
            self._log_results(results, arguments if is_library else None)
        else:
            self._land(arguments)
        self._log.end_launch(is_library=is_library)

    def _log_results(self, results: Sequence[Any], operands: Sequence[Any] | None) -> None:
        sources = None
        if operands is not None:
            written = {storage_key(result) for result in results if has_memory(result)}
            read = [t for t in operands if has_memory(t) and storage_key(t) not in written]
            sources = [v for tensor in read if (v := self._latest.get(storage_key(tensor)))]
        for result in filter(self._log.accepts, results):
            logged = self._latest[storage_key(result)] = Logged(result)
            logged.sources = sources
            self._log.add(logged)

    # Custom ops, collectives, users' Triton kernels and library draws.

    def _begin_effect(self, site: LaunchSite, op: Any, args: Any, kwargs: Any) -> None:
        written: tuple[int, ...] = ()
        draw = None
        if site.step.effect.startswith(effects.TRITON):
            call = EffectCall.of_triton(op, args)
            changed = {storage_key(self._arguments[at]) for at in site.written}
            written = tuple(at for at, t in enumerate(call.operands) if storage_key(t) in changed)
        elif site.step.effect == effects.WAIT or not (
            ops.is_custom(op) or ops.draws(op, args, kwargs)
        ):
            return
        else:
            call, draw = EffectCall.of(op, args, kwargs), Draw.of(op, args, kwargs)
        if draw:
            draw = draw._replace(tensors={k: v.clone() for k, v in draw.tensors.items()})
        operands = [] if draw else [self._logged(tensor) for tensor in call.operands]
        logged = LoggedCall(call.name, operands, call.scalars, [], written, call.overlaps)
        logged.origin, self._call = site.step.origin, (logged, draw, call)
        self._log.is_paused = True  # the op may call compiled code of its own

    def _end_effect(self, returned: Any) -> None:
        assert self._call is not None
        (logged, draw, call), self._call, self._log.is_paused = self._call, None, False
        results = ops.results_of(returned, call.written)
        if effects.is_collective(call.name):
            self._in_flight.append((logged, results))
        elif draw:
            self._log.draws.add_library(
                draw, results[-1], logged.origin, self._schedule.is_backward
            )
        else:
            self._finish(logged, results)

    def _land(self, waited: Sequence[Any]) -> None:
        storages = {storage_key(tensor) for tensor in waited if has_memory(tensor)}
        for logged, results in list(self._in_flight):
            if not storages.isdisjoint(map(storage_key, results)):
                self._in_flight = [entry for entry in self._in_flight if entry[0] is not logged]
                self._finish(logged, results)

    def _finish(self, logged: LoggedCall, results: Sequence[Tensor]) -> None:
        logged.results = [self._logged(tensor) for tensor in results]
        # Where Inductor cannot tell what a Triton kernel writes, it says that of every argument.
        logged.written = tuple(
            at
            for at in logged.written
            if (old := logged.operands[at].tensor) is None or not torch.equal(old, results[at])
        )
        self._log.add_call(logged)

    def _logged(self, tensor: Tensor) -> Logged:
        return Logged(tensor, keep=tensor.nbytes <= self._log.max_bytes / 4)

    # The draws of generated kernels.

    def _log_draws(self, check: KernelCheck, kept: Sequence[SavedInput]) -> None:
        variables = {item.variable.name: item.value for item in kept}
        part = check.unit.slice
        ops = slicing.ancestors(part.ops, *check.draws)
        source = code.reference_source(dataclasses.replace(part, ops=ops, outputs=check.draws))
        names = code.namespace(check.unit.device) | {"eager": _Deferring(self._log.draws)}
        reference = code.define(source, names).pop("reference")  # or its globals would be a cycle
        deferred = reference(*check.inputs(**check.complete(variables)))
        by_name = {op.name: op for op in ops}
        for name, (kind, size, seed, compute, scalars) in zip(check.draws, deferred, strict=True):
            draw = LoggedDraw(
                kind, tuple(size), compute, self._schedule.is_backward, by_name[name].origin
            )
            draw.scalars, draw.keeps_low = scalars, by_name[name].keeps_low
            draw.literals, draw.seed = check.unit.literals, tuple(seed.flatten().tolist())
            self._log.draws.add_generated(draw)


class _Deferring:
    """Stands in for `reference/eager.py`, and describes each draw instead of computing it."""

    def __init__(self, log: DrawLog) -> None:
        self._log = log

    def __getattr__(self, name: str) -> Any:
        return getattr(eager, name)

    def lookup_seed(self, seeds: Tensor, index: int) -> Tensor:
        self._log.add_seeds(seeds)
        return eager.lookup_seed(seeds, index)

    def inductor_random(self, size: Any, seed: Tensor, mode: str, **options: Any) -> Any:
        compute = functools.partial(eager.inductor_random, size, seed.clone(), mode, **options)
        return mode, size, seed, compute, {}

    def inductor_randint(self, low: int, high: int, size: Any, seed: Tensor, **options: Any) -> Any:
        compute = functools.partial(
            eager.inductor_randint, low, high, size, seed.clone(), **options
        )
        return draws.INTEGER, size, seed, compute, {"low": low, "high": high}


def _may_draw_unseen(site: LaunchSite) -> bool:
    """Whether the plan lacks the launch's ops, or has draws there that `_log_draws` leaves out."""
    if site.kernel is None or site.step.effect:
        return False
    units = [check.unit for check in site.checks]
    return bool(site.step.skip) or any(
        unit.skip or any(op.target.partition(".")[0] == "rngprims" for op in unit.slice.ops)
        for unit in units
    )
