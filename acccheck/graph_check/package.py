"""Checks an AOTInductor package against the ExportedProgram that it was compiled from.

The faults that users meet lie in the C++ wrapper, in sizes and in constants. So besides having a
twin's kernels checked, we call the package itself: several times, at other sizes, and in a process
of its own if it can, since a wrong C++ wrapper may crash.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base import devices
from ..base.comparing import is_equal
from ..base.copies import copy_values
from ..base.errors import ignoring, reraise_interrupt
from ..base.guard import swallowed
from ..base.isolation import plain_modes
from ..base.skips import Reason, Skip, SkipReason
from ..base.worker import Worker, WorkerDied, serve
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.stage import Stage
from ..inductor import aoti
from ..report.records import FailureKind
from ..session.state import Session
from ..trace.graph_recorder import Run, error_text
from ..trace.graph_trace import INPUT, OUTPUT, GraphOutputs
from ..trace.recorder import PrivateDraws
from ..trials import repeated
from .blame import Blame
from .comparing import PassComparison, scope_of
from .failure import WrongCall, report_without_dump
from .twin import CheckedKernels, as_twin, require_no_effects

_PACKAGE = FailureKind.PACKAGE
_SECONDS_PER_CALL = 1800
Inputs = Sequence[Any]  # of one call: flat, in the program's order
# What a call returned and its inputs as it left them, or what it raised.
Outcome = tuple[list[Any], list[Any]] | str


def in_this_process(package: Any, calls: Sequence[Inputs]) -> Iterator[Outcome]:
    """The package takes copies of each call's flat inputs."""
    for inputs in calls:
        own = copy_values(inputs)
        try:
            with PrivateDraws():
                outputs = package.loader.run([x for x in own if isinstance(x, Tensor)])
        except RuntimeError as error:
            reraise_interrupt(error)
            yield f"raises {error_text(error)}"
        else:
            yield tree_leaves(outputs), own


def in_a_child(path: Path, calls: Sequence[Inputs]) -> Iterator[Outcome]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCCHECK")}
    environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    command = [sys.executable, "-m", __name__, str(path)]
    temporary = tempfile.TemporaryDirectory(prefix="acccheck_")
    with temporary as folder, Worker(command, environment, Path(folder, "log")) as worker:
        file = str(Path(folder, "call.pth"))
        try:
            error = worker.ask({"precision": devices.changed_flags()}, _SECONDS_PER_CALL)
        except WorkerDied as died:
            error = str(died)
        if error:
            raise Skip(Reason.WRAPPER, f"the package cannot be loaded here: {error}")
        try:
            for inputs in calls:
                torch.save(copy_values(inputs), file)
                worker.ask({"file": file}, _SECONDS_PER_CALL)
                yield torch.load(file, weights_only=True)
        except WorkerDied as died:
            yield f"crashes: {died}"


def _answer(loaded: list[Any], request: dict[str, Any]) -> str | None:
    """The child's side. The first request loads the package, and each later one calls it."""
    if file := request.get("file"):
        torch.save(next(in_this_process(loaded[0], [torch.load(file, weights_only=True)])), file)
        return None
    devices.set_flags(request["precision"])
    try:
        loaded.append(aoti.load(sys.argv[1]))
    except RuntimeError as error:
        return error_text(error)
    return None


if __name__ == "__main__":
    serve(functools.partial(_answer, []))


# The inputs grow by no more than this, so that a limit of a million tokens is not tried.
_GROWTH = 4
_OTHER_SIZES = (lambda n: n + 1, lambda n: n * _GROWTH - 1, lambda n: max(2, n // 2), lambda n: 1)


def examples(program: Any) -> list[Any]:
    """The fake value of each of the user's inputs, with its symbolic sizes."""
    specs = program.graph_signature.input_specs
    nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node.meta.get("val") for node, spec in nodes if spec.kind.name == "USER_INPUT"]


def symbolic_dims(example: Any) -> list[int]:
    shape = example.shape if isinstance(example, Tensor) else ()
    return [dim for dim, size in enumerate(shape) if _symbols(size)]


def other_sizes(program: Any, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Smaller and larger inputs, and last the smallest. Their values are those of `inputs`.

    Repeating the values keeps indices and masks valid.
    """
    fakes = examples(program)
    now = _solved(fakes, inputs)
    limits = {symbol: program.range_constraints.get(symbol) for symbol in now}
    tried = [now]
    for choose in _OTHER_SIZES:
        sizes = {symbol: _within(choose(size), limits[symbol]) for symbol, size in now.items()}
        if sizes not in tried and _elements(fakes, sizes) <= _GROWTH**2 * _elements(fakes, now):
            tried.append(sizes)
            yield [_resized(value, fake, sizes) for value, fake in zip(inputs, fakes, strict=True)]


def _symbols(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def _solved(fakes: Sequence[Any], inputs: Sequence[Any]) -> dict[Any, int]:
    """The value of each symbol. Export allows only sizes of the form `a * symbol + b`."""
    found, in_numbers = {}, set()
    for fake, value in zip(fakes, inputs, strict=True):
        in_numbers |= _symbols(fake)
        for dim in symbolic_dims(fake):
            if len(symbols := _symbols(fake.shape[dim])) == 1:
                at = [_value(fake.shape[dim], dict.fromkeys(symbols, n)) for n in (0, 1)]
                found[symbols.pop()] = (value.shape[dim] - at[0]) // ((at[1] - at[0]) or 1)
    # An int input keeps its value, and so must the sizes that depend on it.
    return {} if in_numbers & found.keys() else found


def _within(size: int, limits: Any) -> int:
    return size if limits is None else int(min(max(size, limits.lower), limits.upper))


def _value(size: Any, sizes: dict[Any, int]) -> int:
    return int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else int(size)


def _elements(fakes: Sequence[Any], sizes: dict[Any, int]) -> int:
    return sum(_value(fake.numel(), sizes) for fake in fakes if symbolic_dims(fake))


def _resized(value: Any, fake: Any, sizes: dict[Any, int]) -> Any:
    if not symbolic_dims(fake):
        return value
    shape, stride = ([_value(n, sizes) for n in numbers] for numbers in (fake.shape, fake.stride()))
    value = repeated(value, shape)
    return value if 0 in stride else value.new_empty_strided(shape, stride).copy_(value)


# At the given inputs. A buffer that is never updated shows at the second call or the third.
_REPEATS = 3
_USED = (
    "it differs from the program at its first call here, but earlier calls may have changed its "
    "buffers; give the package's path"
)


@dataclasses.dataclass
class PackageCheck:
    """One package, given as a path or loaded. `run` tells the session all that it finds."""

    session: Session
    package: Any
    program: Any
    inputs: Inputs
    options: Mapping[str, Any]
    custom_ops: bool = False  # whether they may be run

    def run(self) -> None:
        self.name = self.package.name if isinstance(self.package, Path) else _PACKAGE.value
        try:
            with plain_modes():
                self._run()
        except Exception as error:
            self.session.skip(self.session.graph(self.name), swallowed("checking a package", error))

    def _run(self) -> None:
        session, package = self.session, self.package
        module = self.program.module(check_guards=False)
        self._has_effects = True
        with ignoring(Skip):
            require_no_effects(module, self.inputs, ())
            self._has_effects = False
        if not self.custom_ops:
            require_no_effects(module, self.inputs, session.settings.pure_ops)
        self._graph = GraphCopy.of(module)
        resized = filter(self._is_allowed, other_sizes(self.program, self.inputs))
        calls = [*[self.inputs] * _REPEATS, *resized]
        twins = self._twin_outcomes(module, calls)
        if isinstance(package, Path):
            if gap := CheckedKernels.of(session).gap(aoti.sources(package)):
                session.skip_kernels(self.name, gap)
            if self._has_effects:  # only this process has its custom ops
                package = aoti.load(package)
        call_each: Any = in_a_child if isinstance(package, Path) else in_this_process
        with contextlib.closing(call_each(package, calls)) as outcomes:
            for number, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, str):
                    when = _when(calls[:number])
                    what = f"{when}, which the ExportedProgram accepts, the package {outcome}"
                    report_without_dump(session, _PACKAGE, self.name, what, invocation=number)
                    return
                if number in twins and _is_same(outcome, twins[number]):
                    session.count_pass(session.graph(self.name))
                elif not self._agrees(calls[:number], *outcome):
                    return

    def _is_allowed(self, inputs: Inputs) -> bool:
        """A program may refuse sizes within its ranges, through a guard or by raising."""
        with ignoring(Exception), PrivateDraws():
            aoti.flat_copy(self.program.module())(*copy_values(inputs))
            return True
        return False

    def _twin_outcomes(self, module: Any, calls: Sequence[Inputs]) -> dict[int, Outcome]:
        """By the number of the call. The twin's kernels and graph are checked as it runs."""
        dims = list(map(symbolic_dims, examples(self.program)))
        found: dict[int, Outcome] = {}
        try:
            twin = aoti.twin_of(module, self.options, self.inputs, dims)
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

    def _agrees(self, calls: Sequence[Inputs], outputs: list[Any], inputs: Inputs) -> bool:
        """Compares what the last of these calls returned and left with the program's."""
        session = self.session
        call, eager = self._as_one_call(calls[-1:])
        is_stateful = not eager.trace.written.isdisjoint(self._graph.names[len(self.inputs) :])
        if is_stateful and len(calls) > 1:
            call, eager = self._as_one_call(calls)
        if eager.error:
            raise Skip(Reason.NO_REFERENCE, eager.error)
        labels = [k for k in eager.outcome.values if k.startswith(OUTPUT)]
        values = dict(zip(labels, (x for x in outputs if x is not None), strict=True))
        values |= {INPUT + name: x for name, x in zip(self._graph.names, inputs, strict=False)}
        # A package returns a copy where the program returns an input or a buffer.
        actual = GraphOutputs(GraphOutputs.of(values).values, eager.outcome.aliases)
        shared = [k for k in eager.outcome.values if k in actual.values]
        found = PassComparison(call, eager, scope_of(session.settings, call, shared)).finish(actual)
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        if not found.is_wrong or found.only_zero_signs:
            if found.gap:
                session.expect(f"{self.name} (its results)", found.gap)
            session.count_pass(session.graph(self.name), found.ill_conditioned)
            return True
        if is_stateful and len(calls) == 1 and not isinstance(self.package, Path):
            raise Skip(Reason.UNDECIDED, _USED)
        note = f"It differs {_when(calls)}"
        blame = Blame.unsearched(Stage.CODE, found, eager, kind=_PACKAGE, note=note)
        wrong = WrongCall(len(calls), call, eager, actual, found, blame)
        wrong.publish(session, wrong.finding(self.name, self._graph), self.options)
        return False

    def _as_one_call(self, calls: Sequence[Inputs]) -> tuple[GraphCall, Run]:
        """Records a function that makes all the calls and returns the last one's results.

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

        cap = self.session.settings.memory_cap(devices.main_device(live.values()))
        call = GraphCall.capture(live, cap, whole=graph.reads_beyond_views)
        call = dataclasses.replace(call, custom_ops=self._has_effects)
        return call, call.trace(function)


def _when(calls: Sequence[Inputs]) -> str:
    shapes = ", ".join(str(list(x.shape)) for x in calls[-1] if isinstance(x, Tensor))
    return f"at its call {len(calls)}, with inputs of sizes {shapes or 'none'}"


def _is_same(*outcomes: Outcome) -> bool:
    ours, theirs = ([x for x in tree_leaves(own) if isinstance(x, Tensor)] for own in outcomes)
    forms = [[(tensor.shape, tensor.dtype) for tensor in own] for own in (ours, theirs)]
    return forms[0] == forms[1] and all(map(is_equal, ours, theirs))


def flat_inputs(program: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """In the program's order. Raises ValueError if it takes other arguments."""
    spec = program.call_spec.in_spec
    order = spec.child(1).context
    if set(order) != set(kwargs):
        raise ValueError(f"it takes the keywords {order}")
    leaves = spec.flatten_up_to((tuple(args), {name: kwargs[name] for name in order}))
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
