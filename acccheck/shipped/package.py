"""Checks an AOTInductor package against the ExportedProgram that it was compiled from.

The faults that users meet lie in the C++ wrapper, in sizes and in constants. So besides having a
twin's kernels checked, we call the package itself: several times, and at other sizes.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.comparing import is_equal
from ..base.copies import copy_values
from ..base.guard import swallowed
from ..base.interrupts import reraise_interrupt
from ..base.isolation import plain_modes
from ..base.log import printable
from ..base.memory_cap import main_device
from ..base.skips import PARTLY_RANDOM, Reason, Skip, SkipReason
from ..base.sources import shorten
from ..graph_check.blame import Blame
from ..graph_check.failure import PACKAGE, GraphFinding, report
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.stage import Stage
from ..graphs.user_code import origin
from ..inductor import aoti
from ..report.records import Failure
from ..session.state import Session
from ..trace.graph_outputs import INPUT, OUTPUT, GraphOutputs
from ..trace.modes import PrivateDraws
from ..verdict.decide import Criteria
from ..verdict.graph.comparison import DifferenceKind, compare
from . import running, sizes
from .kernels import CheckedKernels
from .twin import as_twin, require_no_effects

# At the given inputs. A buffer that is never updated shows at the second call or the third.
_REPEATS = 3
_USED = (
    "it differs from the program at its first call here, but earlier calls may have changed its "
    "buffers; give the package's path"
)


@dataclass
class PackageCheck:
    """One package, given as a path or loaded. `run` tells the session all that it finds."""

    session: Session
    package: Any
    program: Any
    inputs: Sequence[Any]  # flat, in the program's order
    options: Mapping[str, Any] = field(default_factory=dict)
    custom_ops: bool = False  # whether they may be run

    @property
    def name(self) -> str:
        return self.package.name if isinstance(self.package, Path) else PACKAGE

    def run(self) -> None:
        try:
            with plain_modes():
                self._run()
        except Exception as error:
            self.session.skip(self.session.graph(self.name), swallowed("checking a package", error))

    def _run(self) -> None:
        self._module = module = self.program.module(check_guards=False)
        self._has_custom_ops = not _is_free_of_effects(module, self.inputs)
        if not self.custom_ops:
            require_no_effects(module, self.inputs, self.session.settings.pure_ops)
        self._graph = GraphCopy.of(module, lambda node: shorten(origin(node).source))
        calls = [self.inputs] * _REPEATS + list(self._allowed_sizes())
        twins = self._twin_outcomes(calls)
        if isinstance(self.package, Path):
            shipped = aoti.sources(self.package)
            if gap := CheckedKernels.of(self.session).gap(shipped):
                self.session.skip_kernels(self.name, gap)
        with contextlib.closing(self._outcomes(calls)) as outcomes:
            for number, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, str):
                    self._report_error(calls[:number], outcome)
                    return
                if _is_same(outcome, twins.get(number)):
                    self.session.count_pass(self.session.graph(self.name))
                elif not self._agrees(calls[:number], outcome):
                    return

    def _allowed_sizes(self) -> Iterator[list[Any]]:
        """A program may refuse sizes within its ranges, through a guard or by raising."""
        for inputs in sizes.other_sizes(self.program, self.inputs):
            try:
                with PrivateDraws():
                    aoti.flat_copy(self.program.module())(*copy_values(inputs))
            except Exception as error:
                reraise_interrupt(error)
            else:
                yield inputs

    def _twin_outcomes(self, calls: Sequence[Sequence[Any]]) -> dict[int, running.Outcome]:
        """By the number of the call. The twin's kernels and graph are checked as it runs."""
        dims = list(map(sizes.symbolic_dims, sizes.examples(self.program)))
        found: dict[int, running.Outcome] = {}
        try:
            twin = aoti.twin_of(self._module, self.options, self.inputs, dims)
            for number, inputs in enumerate(calls, 1):
                # At size 1 Dynamo would compile other kernels than the package has.
                pairs = zip(inputs, dims, strict=True)
                if number > _REPEATS and any(x.shape[d] < 2 for x, own in pairs for d in own):
                    break
                with as_twin(self.session):
                    outputs = twin(own := copy_values(inputs))
                found[number] = copy_values(tree_leaves(outputs)), own
        except Exception as error:
            reraise_interrupt(error)
            why = f"its twin does not run: {str(error).strip().splitlines()[0]:.200}"
            self.session.skip_kernels(self.name, SkipReason(Reason.WRAPPER, why))
        return found

    def _outcomes(self, calls: Sequence[Sequence[Any]]) -> Any:
        if not isinstance(self.package, Path):
            return running.in_this_process(self.package, calls)
        if self._has_custom_ops:  # only this process has them
            return running.in_this_process(aoti.load(self.package), calls)
        return running.in_a_child(self.package, calls)

    def _agrees(self, calls: Sequence[Sequence[Any]], outcome: tuple[list[Any], list[Any]]) -> bool:
        """Compares the last of these calls with the program's."""
        session, settings = self.session, self.session.settings
        call, function = self._as_one_call(calls[-1:])
        eager = call.run(function)
        is_stateful = not eager.trace.written.isdisjoint(self._graph.names[len(self.inputs) :])
        if is_stateful and len(calls) > 1:
            call, function = self._as_one_call(calls)
            eager = call.run(function)
        if eager.error:
            raise Skip(Reason.NO_REFERENCE, eager.error)
        outputs, inputs = outcome
        labels = [k for k in eager.outcome.values if k.startswith(OUTPUT)]
        values = dict(zip(labels, (x for x in outputs if x is not None), strict=True))
        values |= {INPUT + name: x for name, x in zip(self._graph.names, inputs, strict=False)}
        # A package returns a copy where the program returns an input or a buffer.
        actual = GraphOutputs(GraphOutputs.of(values).values, eager.outcome.aliases)
        criteria = Criteria(settings.tolerance, settings.comparator, call.max_bytes)
        found = compare(eager, call.values, actual, criteria)
        wrong = [d for d in found.differences if d.kind is not DifferenceKind.ZERO_SIGN]
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        if not wrong:
            if eager.random:
                session.expect(f"{self.name} (its results)", PARTLY_RANDOM)
            session.count_pass(session.graph(self.name), found.ill_conditioned)
            return True
        if is_stateful and len(calls) == 1 and not isinstance(self.package, Path):
            raise Skip(Reason.UNDECIDED, _USED)
        traces = {Stage.EAGER: eager.trace}
        blame = Blame(Stage.CODE, before=eager.trace, traces=traces, shipped=self._when(calls))
        found = dataclasses.replace(found, differences=tuple(wrong))
        finding = GraphFinding(self.name, len(calls), call, eager, actual, found, blame)
        report(session, finding, {}, dict(self.options))
        return False

    def _as_one_call(self, calls: Sequence[Sequence[Any]]) -> tuple[GraphCall, Callable[..., Any]]:
        """A function that makes all the calls and returns the last one's results, with its inputs.

        The verdict can then follow rounding through the buffers that each call leaves to the next.
        """
        graph, count = self._graph, len(self.inputs)
        live = graph.bind(copy_values(calls[-1]))
        for number, inputs in enumerate(calls[:-1], 1):
            names = (f"{name}_of_call_{number}" for name in graph.names)
            live |= dict(zip(names, copy_values(inputs), strict=False))

        def function(*values: Any) -> Any:
            last, held = values[:count], values[count : len(graph.names)]
            for start in range(len(calls) - 1):
                graph(*values[len(graph.names) + start * count :][:count], *held)
            return graph(*last, *held)

        cap = self.session.settings.memory_cap(main_device(live.values()))
        call = GraphCall.capture(live, cap, whole=graph.reads_beyond_views)
        return dataclasses.replace(call, custom_ops=self._has_custom_ops), function

    def _when(self, calls: Sequence[Sequence[Any]]) -> str:
        shapes = ", ".join(str(list(x.shape)) for x in calls[-1] if isinstance(x, Tensor))
        return f"at its call {len(calls)}, with inputs of sizes {shapes or 'none'}"

    def _report_error(self, calls: Sequence[Sequence[Any]], error: str) -> None:
        what = f"{self._when(calls)}, which the ExportedProgram accepts, the package {error}"
        message = printable(f"CHECK ACCURACY FAILED! Graph: {self.name}, Stage: {PACKAGE}, {what}")
        details = {"differences": [what]}
        self.session.publish(
            Failure("graph", PACKAGE, len(calls), message, graph=self.name, details=details)
        )


def _is_free_of_effects(module: Any, inputs: Sequence[Any]) -> bool:
    try:
        require_no_effects(module, inputs, ())
    except Skip:
        return False
    return True


def _is_same(outcome: running.Outcome, other: running.Outcome | None) -> bool:
    ours, theirs = (
        [leaf for leaf in tree_leaves(own) if isinstance(leaf, Tensor)] for own in (outcome, other)
    )
    return (
        other is not None
        and [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in theirs]
        and all(map(is_equal, ours, theirs))
    )


def flat_inputs(program: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """In the program's order. Raises ValueError if it takes other arguments."""
    spec = program.call_spec.in_spec
    order = spec.child(1).context
    if set(order) != set(kwargs):
        raise ValueError(f"it takes the keywords {order}")
    leaves = spec.flatten_up_to((tuple(args), {name: kwargs[name] for name in order}))
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
