"""`acccheck.explain`: whether a difference from eager is a bug, and what removes it.

What `acccheck.explain` answers, and how it prints.

How much of the difference from eager each module of a model adds.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import autoload
from ...base.boxes import narrowed
from ...base.comparing import plain
from ...base.devices import main_device
from ...base.guard import guard
from ...base.interrupts import ignoring
from ...base.log import printable
from ...graph_check.failure import NOT_FINITE
from ...graphs.user_code import module_path
from ...hooks import compile_fx
from ...inductor.frontend import applied, assigned, numerics_options
from ...kernel_check.check import LaunchSchedule
from ...kernel_check.checked_launch import CheckedLaunch
from ...plan import Op
from ...plan.slicing import ancestors
from ...report.results import Report
from ...report.summary import findings, workaround
from ...session import activation
from ...settings import Settings
from ...trace.graph_recorder import Run
from ...trace.graph_trace import OUTPUT, has_halves
from ...trace.ops import names
from ...verdict.graph_comparison import wider
from ...verdict.metrics import finite_norm, relative_error
from .outputs import is_same
from .run import compare_with_eager, require_compiled, settings_for
from .subject import RunResult, UserModel, callable_of, split

SAME, ROUNDING, BUG = "same", "rounding", "bug"
COMPILED, EAGER, NEITHER = "compiled", "eager", "neither"
_SHOWN_MODULES = 3


@dataclass(repr=False)
class Explanation:
    """Why a compiled model differs from eager. Errors are RMS errors relative to the values."""

    verdict: str  # "same", "rounding" or "bug"
    report: Report  # of the checks that the verdict rests on
    closer: str = NEITHER  # "compiled", "eager" or "neither", to a wider type
    options: dict[str, Any] | None = None  # for `torch.compile`; tried, and found to remove it
    modules: list[str] = field(default_factory=list)  # the one that adds most comes first
    label: str = ""  # the result that the figures are of
    difference: float = 0.0  # between compiled and eager
    errors: dict[str, float] = field(default_factory=dict)  # of each side, against `wide_type`
    wide_type: str = ""
    added: dict[str, float] = field(default_factory=dict)  # by each of `modules`
    uncompiled: str | None = None  # the one module that removes it, if it is left uncompiled
    draws: bool = False  # whether the difference is that of two random streams
    remarks: list[str] = field(default_factory=list)
    compilations: int = 1

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        size = f"{self.label} differs from eager by {self.difference:.1e}" if self.label else ""
        if self.verdict == SAME:
            yield "Same: the compiled model gives eager's very bits."
        elif self.verdict == BUG:
            yield f"A bug: {size or 'it is wrong'}, and rounding does not explain it."
            yield from (f"  {line}" for line in findings(self.report))
        elif self.draws:
            yield f"No bug: {size}, since compiled code draws other random numbers."
        else:
            yield f"Only rounding: {size}, and every check of its kernels and graphs passes."
        if self.errors:
            who = "Neither is" if self.closer == NEITHER else f"{self.closer.capitalize()} is"
            both = ", ".join(f"{side} {error:.2e}" for side, error in self.errors.items())
            yield f"  {who} closer to {self.wide_type}: {both} (relative RMS error)."
        if self.modules:
            shown = (f"{name} ({self.added[name]:.1e})" for name in self.modules[:_SHOWN_MODULES])
            yield f"  Added most by: {', '.join(shown)}."
        if self.options:
            yield f"  Tried, and removes it: torch.compile(model, options={self.options!r})"
        elif self.uncompiled:
            yield f"  Tried, and removes it: torch.compiler.disable on {self.uncompiled}"
        elif self.verdict == BUG and (line := workaround(self.report)):
            yield f"  Work round it: {line}"
        yield from (f"  {remark}" for remark in self.remarks)


# Their results are their operands' elements, so they cannot differ from eager.
_MOVES = names(
    "view _unsafe_view reshape permute expand slice slice_scatter squeeze unsqueeze clone cat "
    "embedding relu where amax"
)


class ModuleShares:
    """Listens to the launches of a session.

    Each is compared with eager from its own inputs, so what it shows is added there, and not
    carried in from earlier layers.
    """

    def __init__(self) -> None:
        self._squares: defaultdict[str, float] = defaultdict(float)

    def added(self) -> dict[str, float]:
        """Relative RMS differences by module, the greatest first. They add up as squares."""
        ranked = sorted(self._squares.items(), key=lambda item: -item[1])
        return {name: math.sqrt(square) for name, square in ranked if name and square}

    def listener(self, checker: Any) -> None:
        """It needs nothing of a call but its launches."""

    def wants(self, schedule: LaunchSchedule) -> bool:
        return True

    def launched(
        self, schedule: LaunchSchedule, launch: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if schedule.graph.startswith("backward") and not wrong:
            return
        part, errors = launch.check.unit.slice, defaultdict[int, float](float)
        with guard("measuring a module's share"):
            for at, box, value in launch.check.judge.expected_boxes(launch.inputs):
                if (got := narrowed(launch.actual[at], box)).shape == value.shape:
                    error = relative_error(got, value) * _left_by_cancelling(value, launch.inputs)
                    errors[at] = max(errors[at], min(1.0, error))
        for at, error in errors.items():
            weights = _weights(ancestors(part.ops, part.outputs[at]))
            for name, weight in weights.items():
                self._squares[name] += error**2 * weight / weights.total()


def _left_by_cancelling(value: Tensor, inputs: Sequence[Any]) -> float:
    """A mean whose terms cancel, as in a layer norm, matters only at the size of those terms."""
    floats = (x for x in inputs if isinstance(x, Tensor) and x.is_floating_point())
    terms = [x for x in floats if x.numel() > value.numel()]
    if not (terms and value.is_floating_point()):
        return 1.0
    own, *others = (finite_norm(x) / math.sqrt(x.numel()) for x in (value, *terms))
    return own / max(others) if own < max(others) else 1.0


def _weights(ops: Sequence[Op]) -> Counter[str]:
    """A fused kernel's difference is shared out among the ops that compute."""
    computing = (op for op in ops if op.target and _MOVES.isdisjoint(op.target.split(".")))
    return Counter(module_path(op.module) for op in computing)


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
