"""`acccheck.explain`: whether a difference from eager is a bug, and what removes it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import autoload
from ...base.comparing import plain
from ...base.interrupts import ignoring
from ...base.memory_cap import main_device
from ...graph_check.failure import NOT_FINITE
from ...hooks import compile_fx
from ...inductor.options import applied, assigned, numerics_options
from ...report.results import Report
from ...session import activation
from ...settings import Settings
from ...trace.graph_outputs import OUTPUT
from ...trace.graph_recorder import Run
from ...trace.widening import has_halves
from ...verdict.graph.comparison import wider
from ...verdict.metrics import relative_error
from .explanation import BUG, COMPILED, EAGER, ROUNDING, SAME, Explanation
from .keywords import split
from .outputs import is_same
from .run import compare_with_eager, require_compiled, settings_for
from .shares import ModuleShares
from .subject import RunResult, UserModel, callable_of

_COMPILATIONS = 6
# Two errors that are nearer to each other than this factor are called alike.
_ALIKE = 1.02
# Where the verdict could not decide, a compiled error of this many times eager's is called a bug.
_FAR_WORSE = 4
# With eager's random numbers, float32 results may still differ by this much.
_LEFT_BY_ROUNDING = 1e-6


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Says why `torch.compile(model)(*args, **kwargs)` differs from eager, in a few lines.

    The result has `verdict` ("same", "rounding" or "bug"), `closer` (the side that is nearer to a
    wider type), `modules` (by the difference that each adds) and `options` (for `torch.compile`,
    tried and found to remove the difference, or None). The model is compiled up to six times.

    It takes the keywords of `acccheck.check`, and like it leaves the model as it was.
    """
    options, kwargs = split(callable_of(model), kwargs)
    settings = dataclasses.replace(settings_for(options), on_fail="log", log="error")
    autoload.install_now()
    compile_fx.ready()
    return _Inquiry(UserModel(model, args, kwargs, options), model, settings).answer()


class _Inquiry:
    def __init__(self, subject: UserModel, model: Any, settings: Settings) -> None:
        self._subject, self._model, self._settings = subject, model, settings
        self._eager, self._shares = subject.eager(), ModuleShares()
        torch.compiler.reset()
        with activation.block(settings, quiet=True) as session:
            session.observer = self._shares
            self._actual = subject.compiled()
            session.observer = None
            comparison = compare_with_eager(session, subject, self._eager, self._actual, model)
        require_compiled(session.report)
        self._found = Explanation(_verdict_of(session.report), session.report)
        differing = self._differing(self._actual, list(self._eager.outcome.values))
        # People mean the results. Gradients count only where those are the same.
        self._labels = [k for k in differing if k.startswith(OUTPUT)] or differing
        reference = comparison.reference if self._labels else None
        self._reference = reference if isinstance(reference, Run) else None

    def answer(self) -> Explanation:
        found = self._found
        if self._labels:
            self._measure()
        elif found.verdict != BUG:
            found.verdict = SAME
            return found
        if not found.draws:
            found.added = self._shares.added()
            found.modules = list(found.added)
        if found.verdict == ROUNDING:
            self._note_doubts()
        if self._labels:
            self._find_cure()
        return found

    def _differing(self, run: RunResult, labels: Sequence[str]) -> list[str]:
        values, expected = run.outcome.values, self._eager.outcome.values
        return [k for k in labels if k in values and not is_same(values[k], expected[k])]

    def _difference(self, run: RunResult, label: str) -> float:
        got, wanted = run.outcome.values[label], self._eager.outcome.values[label]
        return relative_error(got, wanted) if got.shape == wanted.shape else math.inf

    def _measure(self) -> None:
        """The figures are those of the largest result: a loss is one number, and has its luck."""
        found, expected, reference = self._found, self._eager.outcome.values, self._reference
        found.label = label = max(self._labels, key=lambda label: expected[label].numel())
        found.difference = self._difference(self._actual, label)
        found.draws = reference is not None and label in reference.random
        if reference is None or found.draws or not plain(expected[label]).is_floating_point():
            return
        cap = self._settings.memory_cap(main_device(expected.values()))
        truth, got = (
            wider(reference, {}, [label], cap).get(label),
            self._actual.outcome.values[label],
        )
        if truth is None or not truth.shape == got.shape == expected[label].shape:
            return
        found.wide_type = "float32" if has_halves(reference.trace) else "float64"
        own, eagers = (relative_error(value, truth) for value in (got, expected[label]))
        found.errors = {COMPILED: own, EAGER: eagers}
        if max(own, eagers) > _ALIKE * min(own, eagers):
            found.closer = COMPILED if own < eagers else EAGER

    def _note_doubts(self) -> None:
        found, report = self._found, self._found.report
        if report.undecided():
            errors = found.errors
            if not errors or errors[COMPILED] > _FAR_WORSE * errors[EAGER]:
                found.verdict = BUG
            found.remarks.append("Not certain: a difference could not be judged; see .report")
        elif report.missing:
            found.remarks.append(f"Not certain: {report.missing[0]}")
        for failure in report.failures:
            where = f"{failure.culprit} at {failure.source}"
            found.remarks.append(f"That rounding makes a NaN or an infinity in {where}.")

    def _find_cure(self) -> None:
        found, reference = self._found, self._reference
        if found.verdict == BUG:
            settings = (failure.details.get("setting") for failure in found.report.failures)
            wanted = {k: v for setting in settings for k, v in assigned(setting).items()}
            if wanted and self._is_right_with(wanted):
                found.options = wanted
            return
        devices = {value.device.type for value in self._eager.outcome.values.values()}
        is_triton = any(kernel.backend == "triton" for kernel in found.report.kernels)
        groups = numerics_options(
            draws=reference is None or bool(reference.random),
            has_halves=reference is None or has_halves(reference.trace),
            on_gpu=is_triton or devices != {"cpu"},
        )
        self._nearest: tuple[float, dict[str, Any], list[str]] = (found.difference, {}, [])
        found.options = self._smallest_of(groups)
        least, options, differing = self._nearest
        if found.options is None and options and found.label not in differing:
            found.options = options
            found.remarks.append(f"With that, rounding is left only in {', '.join(differing)}.")
        if found.options is None and not self._try_leaving_a_module():
            best = f"; with {options!r} it is {least:.1e}" if least < found.difference / 2 else ""
            found.remarks.append(f"No option of this torch gives eager's very bits{best}.")

    def _smallest_of(self, groups: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Tries ever more of the likeliest groups, and then does without those before the last."""
        counts = dict.fromkeys(n for n in (1, 2, len(groups)) if 0 < n <= len(groups))
        chosen = next((groups[:n] for n in counts if self._removes(groups[:n])), None)
        if chosen is None:
            return None
        for group in reversed(chosen if len(chosen) > 2 else chosen[:-1]):
            fewer = [other for other in chosen if other is not group]
            if "fallback_random" not in group and fewer != groups[:2] and self._removes(fewer):
                chosen = fewer
        return _joined(chosen)

    def _removes(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        if (run := self._trial(options := _joined(groups))) is None:
            return False
        left = self._difference(run, self._found.label)
        differing = self._differing(run, self._labels)
        self._nearest = min(self._nearest, (left, options, differing), key=lambda near: near[0])
        if not differing:
            return True
        return self._found.draws and all(
            self._difference(run, label) <= _LEFT_BY_ROUNDING for label in differing
        )

    def _try_leaving_a_module(self) -> bool:
        found = self._found
        names = dict(self._model.named_modules()) if hasattr(self._model, "named_modules") else {}
        total = math.hypot(*found.added.values())
        top = next((name for name in found.modules[:1] if name in names), None)
        # The graph breaks round it, which makes two compilations.
        if top and found.added[top] > 0.9 * total and found.compilations + 2 <= _COMPILATIONS:
            found.compilations += 1
            run = self._trial({}, top)
            found.uncompiled = top if run and not self._differing(run, self._labels) else None
        return found.uncompiled is not None

    def _trial(self, options: Mapping[str, Any], leaving: str = "") -> RunResult | None:
        """None if no compilation is left, or if this one fails."""
        if self._found.compilations < _COMPILATIONS:
            self._found.compilations += 1
            torch.compiler.reset()
            with ignoring(RuntimeError), applied(options):
                return self._subject.compiled(leaving=leaving)
        return None

    def _is_right_with(self, options: Mapping[str, Any]) -> bool:
        with activation.block(self._settings, quiet=True) as session:
            run = self._trial(options)
        return run is not None and session.report.ok


def _verdict_of(report: Report) -> str:
    """A NaN that comes of a legal rounding is a failure, but no bug of the compiler."""
    legal = (f.name == NOT_FINITE and f.details.get("is_legal") for f in report.failures)
    return ROUNDING if all(legal) else BUG


def _joined(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for group in groups for key, value in group.items()}
