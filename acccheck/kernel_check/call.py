"""One call of a wrapper's function: what happens before and after each launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from ..base.guard import guard, swallowed
from ..base.interrupts import ignoring
from ..base.isolation import like_a_kernel, modes_are_plain, plain_modes
from ..base.poison import poison
from ..base.skips import Reason, Skip, SkipReason
from ..replay.overruns import find_overruns
from ..trace.graph_recorder import error_text
from ..verdict import Verdict
from . import failures, statistics
from .check import KernelCheck, LaunchSite
from .checked_launch import CheckedLaunch
from .checksums import BufferChecksums, Clobbered
from .dumping import dump_first_launch
from .launch_results import LaunchResults
from .quick_launch import QuickLaunch
from .saved_inputs import SavedInputs
from .selection import SelectedChecks


class LaunchHooks(Protocol):
    """What a wrapper calls round each launch. Neither raises: a fault of ours becomes a skip."""

    def before(self, index: int, *arguments: Any) -> None: ...

    def after(self, index: int, *results: Any) -> None: ...


class WrapperCall:
    def __init__(
        self, selection: SelectedChecks, *, watched: bool = False, sizes: Hashable = ()
    ) -> None:
        """A `watched` call keeps checksums too, and looks for overruns if its `sizes` are new."""
        self._sizes = sizes
        self._schedule = schedule = selection.schedule
        self._session, self._settings = schedule.session, schedule.settings
        self._saved, self._outcomes = SavedInputs(), LaunchResults(schedule.session)
        self._running, self._skips = selection.running, dict(selection.skips)
        self._checksums = BufferChecksums() if watched else None
        self._busy = range(len(schedule.sites)) if watched else selection.busy
        long_way = watched or self._session.observer or not modes_are_plain()
        self._shortcuts = {} if long_way else selection.shortcuts
        self._held: Sequence[Any] | None = None  # during a launch that has taken its shortcut
        self._filler = 0  # of the latest launch

    def runs(self, check: KernelCheck) -> bool:
        return check not in self._skips

    def before(self, index: int, *arguments: Any) -> None:
        site = self._schedule.sites[index]
        if index not in self._busy:
            self._outcomes.pass_over(site, site.disabled_reason or self._skip_at(site))
        elif not (index in self._shortcuts and self._cut_short(self._shortcuts[index], arguments)):
            self._open(site)
            try:
                with plain_modes():
                    self._prepare(site, arguments)
            except Exception as error:
                reason = swallowed(f"preparing {site.name}", error)
                # Whatever was kept may now go unprotected.
                for check in self._running:
                    if self._saved.peek(check) or check in site.checks:
                        self._give_up(check, reason)
                self._checksums = None

    def after(self, index: int, *results: Any) -> None:
        if index not in self._busy:
            return
        site = self._schedule.sites[index]
        if self._held is None:
            self._finish(site, results)
        else:
            held, self._held = self._held, None
            self._finish_short(site, held, results)

    def _cut_short(self, shortcut: QuickLaunch, arguments: Sequence[Any]) -> bool:
        """False leaves the launch to the long way, which will also tell of an error."""
        site = shortcut.site
        try:
            if not shortcut.check.is_placed or (held := shortcut.hold(arguments)) is None:
                return False
            if self._saved:
                self._saved.protect([arguments[i] for i in site.written], site.name)
            self._filler = _poison(site, arguments)
        except Exception as error:
            swallowed(f"preparing the fast path of {site.name}", error)
            return False
        self._held = held
        return True

    def _finish_short(self, site: LaunchSite, held: Sequence[Any], results: Sequence[Any]) -> None:
        check, verdict = site.checks[0], None
        try:
            inputs, actual = check.operands(held, results)
            verdict = check.verdict(inputs, actual)
        except IndexError:
            pass  # the full check makes a skip of it
        except Exception as error:  # not `guard`, whose cost would show at every launch
            swallowed(f"taking the fast path of {site.name}", error)
        if verdict is not None and verdict.passed:
            invocation = self._outcomes.next_invocation(site)
            evidence = CheckedLaunch(check, invocation, (), {}, inputs, actual)
            statistics.observe(self._session, evidence, verdict)
            self._outcomes.count_pass(site, invocation, verdict.ill_conditioned)
            return
        self._open(site)
        for _, variable in site.before:
            self._saved.keep(check, variable, held[variable.position])
        self._finish(site, results, verdict)

    def _open(self, site: LaunchSite) -> None:
        running = len(self._running.intersection(site.checks))
        self._outcomes.open(site, running, self._skip_at(site))

    def _skip_at(self, site: LaunchSite) -> SkipReason | None:
        for check in site.checks:
            if check in self._skips:
                return self._skips[check]
        return None

    def _prepare(self, site: LaunchSite, arguments: Sequence[Any]) -> None:
        for check in site.checks:
            if not check.is_placed:
                check.place(arguments)
        if self._checksums:
            self._blame(self._checksums.before(site.index, site.step, arguments))
        for check, variable in site.before:
            if check not in self._skips:
                self._saved.keep(check, variable, arguments[variable.position])
        self._saved.protect([arguments[i] for i in site.written], site.name)
        if any(check not in self._skips for check in site.checks):
            self._filler = _poison(site, arguments)
        if self._checksums and site.ending and site.ending not in self._skips:
            self._guard_buffers(site.ending)

    def _guard_buffers(self, check: KernelCheck) -> None:
        """A unit of several launches is left out: its last one needs what the others have made."""
        site, sizes = check.sites[0], self._sizes
        is_generated = site.kernel and site.kernel.backend != "extern" and not site.kernel.user
        if len(check.sites) > 1 or not (is_generated and check.judges) or sizes in check.guarded_at:
            return
        check.guarded_at.add(sizes)
        # A kernel that raises will do so in the real launch too, where the program sees it.
        with guard(f"launching {site.name} between guard bands"), ignoring(RuntimeError):
            launch = CheckedLaunch.ahead(
                check, self._outcomes[site].invocation, self._saved.peek(check)
            )
            arguments = {**check.sizes(launch.arguments), **launch.arguments}
            run = functools.partial(check.launch, filler=1)
            if found := find_overruns(run, arguments, launch.written(), check.memory_cap):
                self._outcomes.fail(site)
                failures.overrun(self._schedule, launch, found)

    def _finish(
        self, site: LaunchSite, results: Sequence[Any], verdict: Verdict | None = None
    ) -> None:
        """`verdict` is that of the check that ends here, if it has been judged already."""
        with plain_modes():
            for check, variable in site.after:
                if check not in self._skips:
                    self._saved.keep(check, variable, results[variable.position])
            # First, since a launch that wrote to its inputs has spoiled them for the reference.
            self._audit(lambda checksums: self._blame(checksums.after(site.index)))
            if site.ending and site.ending in self._running:
                self._conclude(site.ending, results, verdict)
            self._audit(lambda checksums: checksums.record(site.index, site.step, results))
        self._outcomes.answer(site)

    def _conclude(
        self, check: KernelCheck, results: Sequence[Any], verdict: Verdict | None
    ) -> None:
        outcomes = [self._outcomes[site] for site in check.sites]
        try:
            if check not in self._skips:
                self._run(check, results, verdict)
        except Exception as error:
            self._give_up(check, swallowed(f"checking {check.blamed_site.name}", error))
        for site, outcome in zip(check.sites, outcomes, strict=True):
            outcome.add_skip(self._skips.get(check))
            self._outcomes.answer(site)

    def _run(self, check: KernelCheck, results: Sequence[Any], verdict: Verdict | None) -> None:
        kept = self._saved.release(check)
        arguments = check.complete({item.variable.name: item.value for item in kept})
        evidence = CheckedLaunch(
            check,
            self._outcomes[check.blamed_site].invocation,
            kept,
            arguments,
            check.inputs(arguments),
            check.outputs(arguments, results),
            self._filler,
        )
        if self._settings.mode == "dump":
            self._skips[check] = SkipReason(Reason.DUMP_ONLY)
            dump_first_launch(self._schedule, evidence)
            if observer := self._session.observer:
                observer.launched(self._schedule, evidence, None)
        wrong = check.judges and check not in self._skips and self._is_wrong(evidence, verdict)
        if check.replaces or (wrong and self._settings.fallback.failed):
            check.replace(evidence.inputs, arguments, results)
            for site in check.sites:
                if site.record:
                    self._session.count_replaced(site.record)

    def _is_wrong(self, evidence: CheckedLaunch, verdict: Verdict | None) -> bool:
        check = evidence.check
        try:
            if verdict is None:
                # An observer wants to know which outputs are wrong in this very launch.
                judge = check.judge if self._session.observer else check.verdict
                verdict = judge(evidence.inputs, evidence.actual)
            if verdict.passed and (again := _with_other_filler(evidence)):
                evidence, verdict = again, check.judge(again.inputs, again.actual)
        except IndexError as error:
            raise Skip(Reason.BAD_INDEX, error) from None
        except MemoryError as error:
            raise Skip(Reason.MEMORY, error) from None
        except RuntimeError as error:
            # The whole-graph check reports a call that eager rejects.
            if error_text(error) != self._session.entered.rejection:
                raise
            raise Skip(Reason.NO_REFERENCE, error_text(error)) from None
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        statistics.observe(self._session, evidence, verdict)
        if observer := self._session.observer:
            observer.launched(self._schedule, evidence, [m.output for m in verdict.mismatches])
        outcomes = [self._outcomes[site] for site in check.sites]
        if verdict.passed:
            outcomes[-1].ill_conditioned = verdict.ill_conditioned
        elif self._outcomes.any_wrong((*check.unit.steps, *check.unit.trusts)):
            self._skips[check] = SkipReason(Reason.UPSTREAM)
        else:
            for site in check.sites:
                if not site.disabled_reason:
                    self._outcomes.fail(site)
            failures.mismatch(self._schedule, evidence, verdict)
        return not verdict.passed

    def _audit(self, action: Callable[[BufferChecksums], None]) -> None:
        try:
            if self._checksums:
                action(self._checksums)
        except Exception as error:
            reason = swallowed("keeping checksums", error)
            self._checksums = None
            self._session.note(self._schedule.graph, f"has no checksums: {reason}")

    def _blame(self, found: Sequence[Clobbered]) -> None:
        for clobbered in found:
            sites = [self._schedule.sites[index] for index in clobbered.suspects]
            launches = [site for site in sites if site.kernel]
            # Of several, a generated kernel is likelier than a library.
            launches.sort(key=lambda s: s.kernel is not None and s.kernel.backend != "extern")
            if launches and launches[-1].disabled_reason != SkipReason(Reason.FILTERED):
                outcome = self._outcomes[launches[-1]]
                if not outcome.failed:
                    self._outcomes.fail(launches[-1])
                    failures.clobbering(self._schedule, launches, outcome.invocation, clobbered)

    def _give_up(self, check: KernelCheck, reason: SkipReason) -> None:
        self._saved.release(check)
        self._skips[check] = reason


def _poison(site: LaunchSite, arguments: Sequence[Any]) -> int:
    """Fills a launch's fresh outputs, so that a missing store shows. Returns the filler."""
    if not site.step.fresh:
        return 0
    filler = next(site.fillers)
    with like_a_kernel():
        for position in site.step.fresh:
            poison(arguments[position], filler)
    return filler


def _with_other_filler(evidence: CheckedLaunch) -> CheckedLaunch | None:
    """Once for each check: in a program's only launch, a missing store must not go unseen."""
    check = evidence.check
    generated = all(s.kernel and s.kernel.backend != "extern" for s in check.sites)
    if check.has_had_both_fillers or not generated:
        return None
    check.has_had_both_fillers = True
    with guard(f"launching {check.blamed_site.name} again"):
        return evidence.with_other_filler()
    return None
