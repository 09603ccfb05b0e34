"""`acccheck.explain`: whether a difference from eager is a bug, and what removes it."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...base.boxes import narrowed
from ...base.comparing import plain
from ...base.errors import ignoring
from ...base.guard import guard
from ...base.log import counted, listing, printable
from ...graphs.graph import module_path
from ...inductor.frontend import applied, numerics_options
from ...kernel_check.launch_loop import CheckedLaunch
from ...kernel_check.schedule import LaunchSchedule
from ...plan.slicing import ancestors
from ...report.conclusion import PARTIAL, VERIFIED
from ...report.findings import workaround
from ...report.records import FailureKind
from ...report.results import Report
from ...report.summary import findings
from ...session import activation
from ...settings import Settings
from ...trace.graph_recorder import Run
from ...trace.graph_trace import GRADIENT, OUTPUT, has_halves
from ...trace.ops import names
from ...verdict.graph_comparison import wider
from ...verdict.metrics import finite_norm, relative_error
from . import prepare, require_compiled
from .outputs import EagerComparison
from .subject import RunResult, UserModel, callable_of, split

SAME, ROUNDING, BUG = "same", "rounding", "bug"
COMPILED, EAGER, NEITHER = "compiled", "eager", "neither"
_SHOWN = 3  # modules, and labels in one line
_COMPILATIONS = 6
# Two errors that are nearer to each other than this factor are called alike.
_ALIKE = 1.02
# Where the verdict could not decide, a compiled error of this many times eager's is called a bug.
_FAR_WORSE = 4
# With eager's random numbers, float32 results may still differ by this much.
_LEFT_BY_ROUNDING = 1e-6
# Their results are their operands' elements, so they cannot differ from eager.
_MOVES = names(
    "view _unsafe_view reshape permute expand slice slice_scatter squeeze unsqueeze clone cat "
    "embedding relu where amax"
)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Says why `torch.compile(model)(*args, **kwargs)` differs from eager, in a few lines.

    It looks at the results and, if they require grad, at the gradients. The answer has `verdict`
    ("same", "rounding" or "bug"), `differences` (by result and gradient), `closer` (the side that
    is nearer to a wider type), `modules` (by the difference that each adds) and `options` (for
    `torch.compile`, tried and found to help, or None). The model is compiled up to six times.

    It takes the keywords of `acccheck.check`, and like it leaves the model as it was.
    """
    options, kwargs = split(callable_of(model), kwargs)
    settings = dataclasses.replace(prepare(options), on_fail="log", log="error")
    return _Explainer(UserModel(model, args, kwargs, options), settings).answer()


@dataclass(repr=False)
class Explanation:
    """Why a compiled model differs from eager. Errors are RMS errors relative to the values."""

    verdict: str  # "same", "rounding" or "bug"
    report: Report  # of the checks that the verdict rests on
    closer: str = NEITHER  # "compiled", "eager" or "neither", to a wider type
    options: dict[str, Any] | None = None  # for `torch.compile`; tried, and found to remove it
    modules: list[str] = field(default_factory=list)  # the one that adds most comes first
    label: str = ""  # the result or gradient that the figures are of
    difference: float = 0.0  # between compiled and eager
    differences: dict[str, float] = field(default_factory=dict)  # of all that differ, by label
    errors: dict[str, float] = field(default_factory=dict)  # of each side, against `wide_type`
    wide_type: str = ""
    added: dict[str, float] = field(default_factory=dict)  # by each of `modules`
    uncompiled: str | None = None  # the one module that removes it, if it is left uncompiled
    left: list[str] = field(default_factory=list)  # what still differs with either of those cures
    draws: bool = False  # whether the difference is that of two random streams
    extent: str = ""  # a line on how far the results and the gradients differ
    remarks: list[str] = field(default_factory=list)
    compilations: int = 1

    def __str__(self) -> str:
        return "\n  ".join(map(printable, filter(None, self._lines())))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        size = f"{self.label} differs from eager by {self.difference:.1e}" if self.label else ""
        if self.verdict == SAME:
            yield "Same: the compiled model gives exactly eager's bits."
        elif self.verdict == BUG:
            yield f"A bug: {size or 'it is wrong'}, and rounding does not explain it."
            yield from findings(self.report)
        elif self.draws:
            yield f"No bug: {size}, since compiled code draws other random numbers."
        elif self.report.conclusion == VERIFIED:
            yield f"Only rounding: {size}, and every check of its kernels and graphs passes."
        else:
            yield f"Only rounding: {size}, and no check has found a bug."
        if self.errors:
            who = "Neither is" if self.closer == NEITHER else f"{self.closer.capitalize()} is"
            both = ", ".join(f"{side} {error:.2e}" for side, error in self.errors.items())
            yield f"{who} closer to {self.wide_type}: {both} (relative RMS error)."
        yield self.extent
        if self.modules:
            shown = (f"{name} ({self.added[name]:.1e})" for name in self.modules[:_SHOWN])
            yield f"Added most by: {', '.join(shown)}."
        removes = f"Tried, and removes it{f' from {self.label}' if self.left else ''}"
        if self.options:
            yield f"{removes}: torch.compile(model, options={self.options!r})"
        elif self.uncompiled:
            yield f"{removes}: torch.compiler.disable on {self.uncompiled}"
        elif self.verdict == BUG and (line := workaround(self.report.failures)):
            yield f"Workaround: {line}"
        yield from self.remarks


class _Explainer:
    """Runs a model eagerly and compiled with every check on, measures, and then tries cures."""

    def __init__(self, model: UserModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._eager, self._shares = model.eager(), _ModuleShares()
        self._expected = self._eager.outcome.values
        torch.compiler.reset()
        with activation.block(settings, quiet=True) as session:
            session.observer = self._shares
            self._actual = model.compiled()
            session.observer = None
            self._comparison = EagerComparison(session, model, self._eager, self._actual)
            self._comparison.publish()
        require_compiled(report := session.report)
        # A NaN that comes of a legal rounding is a failure, but no bug of the compiler.
        failures = report.failures
        legal = [f.kind is FailureKind.NOT_FINITE and f.details["is_legal"] for f in failures]
        differences = self._differences(self._actual)
        verdict = BUG if not all(legal) else ROUNDING if differences else SAME
        self._found = Explanation(verdict, report, differences=differences)

    def answer(self) -> Explanation:
        found = self._found
        reference = self._comparison.reference if found.differences else None
        run = reference if isinstance(reference, Run) else None
        if found.differences:
            self._measure(run)
        if found.verdict != SAME and not found.draws:
            found.added = self._shares.added(backward=found.label.startswith(GRADIENT))
            found.modules = list(found.added)
        if found.verdict == ROUNDING:
            self._note_doubts()  # which may change the verdict
        if found.verdict == ROUNDING:
            self._find_cure(run)
        elif found.differences:
            self._try_workaround()
        return found

    def _differences(self, run: RunResult) -> dict[str, float]:
        """The relative difference of each result, argument and gradient that is not eager's."""
        pairs = ((k, run.outcome.values[k], self._expected[k]) for k in run.unlike(self._eager))
        return {k: relative_error(a, b) if a.shape == b.shape else math.inf for k, a, b in pairs}

    def _gradients(self, differences: Mapping[str, float]) -> tuple[str, float]:
        """The gradient with most of the difference, and the difference of all taken together.

        By itself, a gradient that is zero but for rounding would seem to differ the most.
        """
        labels = (label for label in self._expected if label.startswith(GRADIENT))
        norms = {label: finite_norm(plain(self._expected[label])) for label in labels}
        total = math.hypot(*norms.values()) or 1.0
        gaps = {k: v * norms[k] if norms[k] else v for k, v in differences.items() if k in norms}
        return max(gaps, key=gaps.__getitem__, default=""), math.hypot(*gaps.values()) / total

    def _leading(self, differences: Mapping[str, float]) -> str:
        """The largest result that differs, unless that is a loss and the gradients differ more."""
        results = [label for label in differences if label.startswith(OUTPUT)]
        gradient, together = self._gradients(differences)
        label = max(results or differences, key=lambda label: self._expected[label].numel())
        is_loss = self._expected[label].numel() == 1 and differences[label] < together
        return gradient if gradient and (is_loss or not results) else label

    def _measure(self, reference: Run | None) -> None:
        found = self._found
        wrong = {k: v for k, v in found.differences.items() if k in self._comparison.wrong}
        found.label = label = self._leading(wrong or found.differences)
        found.difference = found.differences[label]
        if any(own.startswith(GRADIENT) for own in found.differences):
            found.extent = f"It shows in {self._extent(found.differences)}."
        elif any(own.startswith(GRADIENT) for own in self._expected):
            found.extent = "The gradients are exactly eager's."
        found.draws = reference is not None and label in reference.random
        got, wanted = self._actual.outcome.values[label], self._expected[label]
        if reference is None or found.draws or not plain(wanted).is_floating_point():
            return
        truth = wider(reference, {}, [label], self._comparison.criteria.max_bytes).get(label)
        if truth is None or not truth.shape == got.shape == wanted.shape:
            return
        found.wide_type = "float32" if has_halves(reference.trace) else "float64"
        own, eagers = relative_error(got, truth), relative_error(wanted, truth)
        found.errors = {COMPILED: own, EAGER: eagers}
        if max(own, eagers) > _ALIKE * min(own, eagers):
            found.closer = COMPILED if own < eagers else EAGER

    def _extent(self, differences: Mapping[str, float]) -> str:
        """Names the results that differ, and sums up the gradients."""
        others = [f"{k} ({v:.1e})" for k, v in differences.items() if not k.startswith(GRADIENT)]
        gradient, together = self._gradients(differences)
        total = counted(sum(label.startswith(GRADIENT) for label in self._expected), "gradient")
        share = f"{len(differences) - len(others)} of {total} ({together:.1e} together"
        parts = listing(others[:_SHOWN], len(others)), gradient and f"{share}, most in {gradient})"
        return " and ".join(filter(None, parts))

    def _note_doubts(self) -> None:
        found, report, errors = self._found, self._found.report, self._found.errors
        if report.undecided():
            if not errors or errors[COMPILED] > _FAR_WORSE * errors[EAGER]:
                found.verdict = BUG
            found.remarks.append("Not certain: a difference could not be judged; see .report")
        elif report.missing:
            found.remarks.append(f"Not certain: {report.missing[0]}")
        for failure in report.failures:
            where = f"{failure.culprit} at {failure.source}"
            found.remarks.append(f"That rounding makes a NaN or an infinity in {where}.")

    def _try_workaround(self) -> None:
        """Tries the settings that the failures name, on the whole model and with checking on."""
        settings = (f.details.get("inductor_options", {}) for f in self._found.report.failures)
        if options := {k: v for setting in settings for k, v in setting.items()}:
            with activation.block(self._settings, quiet=True) as session:
                ran = self._trial(options) is not None
            if ran and session.report.conclusion in (VERIFIED, PARTIAL):
                self._found.options = options

    def _find_cure(self, reference: Run | None) -> None:
        """Tries ever more of the likeliest options, and then does without those that do nothing."""
        found = self._found
        is_triton = any(kernel.backend == "triton" for kernel in found.report.kernels)
        groups = numerics_options(
            draws=reference is None or bool(reference.random),
            has_halves=reference is None or has_halves(reference.trace),
            on_gpu=is_triton or not all(value.is_cpu for value in self._expected.values()),
        )
        best, left = list[dict[str, Any]](), found.differences

        def rank(differences: Mapping[str, float]) -> tuple[float, int]:
            return differences.get(found.label, 0.0), len(differences)

        for count in dict.fromkeys(n for n in (1, 2, len(groups)) if 0 < n <= len(groups)):
            now = self._trial(_joined(groups[:count])) if left else None
            if now is not None and rank(now) < rank(left):
                best, left = groups[:count], now
        for group in () if found.label in left else reversed(best if best[2:] else best[:-1]):
            fewer = [other for other in best if other is not group]
            is_worth_trying = "fallback_random" not in group and fewer != groups[:2]
            now = self._trial(_joined(fewer)) if is_worth_trying else None
            if now is not None and rank(now) <= rank(left):
                best, left = fewer, now
        if found.label not in left:
            found.options = _joined(best)
        elif (now := self._without_a_module()) is not None:
            left = now
        else:
            least = left[found.label]
            hint = f"; with {_joined(best)!r} it is {least:.1e}" * (least < found.difference / 2)
            found.remarks.append(f"No option that was tried gives exactly eager's bits{hint}.")
            return
        if left:
            found.left = list(left)
            found.remarks.append(f"With that, rounding is left only in {self._extent(left)}.")

    def _without_a_module(self) -> dict[str, float] | None:
        """Tries the one guilty module uncompiled. If that is a cure, gives what still differs."""
        found = self._found
        top = next((name for name in found.modules[:1] if name in self._model.modules), None)
        is_alone = top and found.added[top] > 0.9 * math.hypot(*found.added.values())
        # The graph breaks around it, which makes two compilations.
        if top and is_alone and found.compilations + 2 <= _COMPILATIONS:
            found.compilations += 1
            if (left := self._trial({}, top)) is not None and found.label not in left:
                found.uncompiled = top
                return left
        return None

    def _trial(self, options: Mapping[str, Any], leaving: str = "") -> dict[str, float] | None:
        """The differences in another compilation. None if it fails, or if none is left to make."""
        if self._found.compilations < _COMPILATIONS:
            self._found.compilations += 1
            torch.compiler.reset()
            with ignoring(RuntimeError), applied(options):
                left = self._differences(self._model.compiled(leaving=leaving))
                is_drawn = self._found.draws
                return {k: v for k, v in left.items() if not (is_drawn and v <= _LEFT_BY_ROUNDING)}
        return None


def _joined(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for group in groups for key, value in group.items()}


class _ModuleShares:
    """Listens to the launches of a session, and measures the difference that each module adds.

    Each launch is compared with eager from its own inputs, so what it shows is added there, and
    not carried in from earlier layers.
    """

    def __init__(self) -> None:
        # The squares of the differences by module: in forward and wrong launches, and in the rest.
        self._forward: defaultdict[str, float] = defaultdict(float)
        self._backward: defaultdict[str, float] = defaultdict(float)

    def added(self, *, backward: bool) -> dict[str, float]:
        """Relative RMS differences by module, the greatest first. They add up as squares."""
        squares = Counter(self._forward) + Counter(self._backward if backward else {})
        return {name: math.sqrt(square) for name, square in squares.most_common() if name}

    def listener(self, graph: Any) -> None:
        """It needs nothing of a call but its launches."""

    def launched(
        self, schedule: LaunchSchedule, launch: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        squares = self._backward if schedule.is_backward and not wrong else self._forward
        part, errors = launch.check.unit.slice, defaultdict[int, float](float)
        with guard("measuring a module's share"):
            for at, box, value in launch.check.judge.expected_boxes(launch.inputs):
                if (got := narrowed(launch.actual[at], box)).shape == value.shape:
                    error = relative_error(got, value) * _left_by_cancelling(value, launch.inputs)
                    errors[at] = max(errors[at], min(1.0, error))
        for at, error in errors.items():
            # A fused kernel's difference is shared out among the ops that compute.
            ops = (op for op in ancestors(part.ops, part.outputs[at]) if op.target)
            computing = [op for op in ops if _MOVES.isdisjoint(op.target.split("."))]
            for op in computing:
                squares[module_path(op.module)] += error**2 / len(computing)


def _left_by_cancelling(value: Tensor, inputs: Sequence[Any]) -> float:
    """A mean whose terms cancel, as in a layer norm, matters only at the size of those terms."""
    floats = (x for x in inputs if isinstance(x, Tensor) and x.is_floating_point())
    terms = [x for x in floats if x.numel() > value.numel()]
    if not (terms and value.is_floating_point()):
        return 1.0
    own, *others = (finite_norm(x) / math.sqrt(x.numel()) for x in (value, *terms))
    return own / max(others) if own < max(others) else 1.0
