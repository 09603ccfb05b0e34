"""Reads a dump, and lists the subjects that may show its failure, the smallest first."""

from __future__ import annotations

import importlib.machinery
import math
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

from ...base.dump_files import FIRST_LAUNCH, is_graph_dump
from ...base.errors import InputError
from ...base.formats import decoding
from ...base.log import one_line
from ...base.sources import Extension
from ...dumps import graph_dump
from ...dumps.graph_dump import ONES, RAMP, GraphSpec, Subject
from ...dumps.kernel_dump import LoadedDump
from ...inductor.frontend import extensions, uncompiled
from ...plan import Slice
from ...plan.slicing import ancestors, function_of, standalone, subslice, user_kernels
from ...plan.window import CroppedSlice, slice_window
from ...replay.graph_replay import read_index
from . import search
from .evaluation import evaluate, with_window
from .script import Aspect

# None where it would only repeat another start.
Start = Callable[[], Subject | None]
# The shape of the wrong output, and the position of its worst element.
_Focus = tuple[tuple[int, ...], tuple[int, ...]]
# A failure with larger tensors than this is first looked for on windows of the sizes below. The
# last is just past where a float32 stops counting every whole number.
_MAX_WHOLE = 2**20
_WINDOWS = (2**12, 2**20, 2**25)
# Lines this near the guilty one are taken for its function.
_NEARBY = 10
# Wrong values are always looked for, and these only if the graph's failure had them.
_ASPECTS = {
    "ALIASING": Aspect.ALIASING,
    "IDENTITY": Aspect.ALIASING,
    "HISTORY": Aspect.HISTORY,
    "NOT_FINITE": Aspect.FINITE,
    "ZERO_SIGN": Aspect.ZERO_SIGN,
}


@dataclass(frozen=True)
class UserModule:
    """A module that `--import` has named, and that this process has imported."""

    name: str
    statement: str  # imports it in any process
    extensions: tuple[Extension, ...]  # what importing it has added to the compiler

    @classmethod
    def imported(cls, given: str) -> UserModule:
        """`given` is a file, or a module's name as `python -m` takes it."""
        path = Path(given).absolute()
        name, folder = (path.stem, path.parent) if path.suffix == ".py" else (given, Path.cwd())
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"--import {given}: Python cannot import a module of that name")
        top, statement = name.partition(".")[0], f"import {name}"
        if importlib.machinery.PathFinder.find_spec(top, [str(folder)]):
            statement = f"import sys; sys.path.insert(0, {str(folder)!r})\n{statement}"
        before = set(extensions())
        try:
            # The module sees no arguments, as in the worker and in `repro.py`. If it is a script,
            # it may compile its model as it is imported.
            with mock.patch.object(sys, "argv", sys.argv[:1]), uncompiled():
                exec(statement, {})
        except (Exception, SystemExit) as error:
            raise InputError(f"--import {given} failed: {one_line(error)}") from None
        return cls(name, statement, tuple(own for own in extensions() if own not in before))


class FailureCase:
    """What minimizing and reporting need to know of a failure, whether of a kernel or a graph.

    It reads the dump in `folder`, and imports the user's modules. `given` is the snapshot that the
    user named, if any.
    """

    place: str  # what the run traced it to, for people
    snapshot: Path
    aspects: Sequence[Aspect]
    anchor: str  # the guilty file:line, if it is known
    tolerance: str
    options: dict[str, Any]
    setting = ""  # a statement that may be a workaround
    is_legal = False  # whether the run put it down to a legal rounding
    rejected: Subject | None = None  # the whole graph, if eager raises on it
    _user_kernel = ""  # the failed kernel, if Inductor did not write it

    def __init__(self, folder: Path, given: Path | None, imports: Sequence[str] = ()) -> None:
        dumped = None if is_graph_dump(folder) else LoadedDump.read(folder, given)
        # A snapshot that `acccheck stress` made up has no graph around it.
        whole = None if dumped and not dumped.snapshot.invocation else graph_dump.load(folder)
        if whole and whole.spec.interpreted and (whole.spec.launches_triton or imports):
            from ...inductor import triton_on_cpu

            triton_on_cpu.install()  # the user's kernels run in eager too
        self.modules = tuple(map(UserModule.imported, imports))
        self.extensions = whole.spec.extensions if whole else ()  # what the run had beyond torch
        passes = tuple(
            (own.option, f"{own.owner.import_name}.{own.expression}")
            for own in self.extensions
            if own.expression and own.owner.import_name in (module.name for module in self.modules)
        )
        users = {"imports": tuple(module.statement for module in self.modules), "passes": passes}
        self._whole = whole and whole.with_spec(**users)
        # Each start builds its subject on demand, since the later ones may be very large.
        self.starts = self._of_kernel(dumped, users) if dumped else self._of_graph(folder, given)

    def reasons_for_no_repro(self) -> Iterator[str]:
        """What the scripts lacked that the failing run had."""
        if self._user_kernel:
            yield (
                f"The kernel {self._user_kernel} is yours or a library's, and not torch's. Eager "
                "launches it too, so a fault in the kernel itself shows no difference from eager."
            )
        if not self._whole:
            yield "The dump does not hold the whole graph."
        if not (self.extensions or self.modules):
            yield "If your program extends or patches the compiler, name its module with --import."
        in_force = {own.what for own in extensions()}
        for module, own in {own.owner.module: own for own in self.extensions}.items():
            if own.owner.import_name not in sys.modules:
                advice = f"To include it, add --import {shlex.quote(module)}"
                yield f"The run had {own}, which is not torch's. {advice}"
            elif not (own.is_called or own.expression or own.what in in_force):
                yield f"The run had {own}, which is not torch's, and which no import has set up."

    def _of_graph(self, folder: Path, given: Path | None) -> list[Start]:
        index, whole = read_index(folder), self._whole
        with decoding(folder):
            facts, snapshot = index["facts"], folder / Path(index["snapshot"]).name
            stage, culprit, source = facts["stage"], facts["culprit"], facts["source"]
        if given and given.resolve() != snapshot.resolve():
            raise InputError(f"{given} is not the snapshot of this graph, which is {snapshot.name}")
        self.place = f"the stage `{stage}`" + (f", at `{culprit}`" if culprit else "")
        self.snapshot, self.options = snapshot, whole.spec.options if whole else {}
        kinds = facts.get("kinds", ("ALIASING", "ZERO_SIGN"))  # the oldest dumps do not say
        others = (_ASPECTS[kind] for kind in kinds if kind in _ASPECTS)
        self.aspects = (Aspect.VALUES, *dict.fromkeys(others))
        ops = whole.spec.ops if whole and source else ()
        self.anchor = next((op.source for op in ops if op.source.endswith(source)), "")
        self.tolerance, self.setting = facts.get("tolerance") or "", facts.get("setting") or ""
        self.is_legal = bool(facts.get("is_legal"))
        self.rejected = whole if facts.get("eager_error") else None
        return list(_starts(whole, lambda: None, [self.anchor], ((), ())))

    def _of_kernel(self, dumped: LoadedDump, users: dict[str, Any]) -> list[Start]:
        dump, part, snapshot = dumped.dump, dumped.dump.unit.slice, dumped.snapshot
        suspects = [op for op in part.ops if op.name in dump.suspects]
        culprit = f", at `{suspects[0].target}`" if len(suspects) == 1 else ""
        self.place = f"the kernel `{dump.kernel}`{culprit}"
        self.snapshot, self.tolerance = dumped.path, dump.tolerance
        lines = [op.source for op in suspects or part.ops] or [""]
        self.anchor = lines[0] if len({op.source for op in suspects}) == 1 else ""
        self._user_kernel = next(iter(user_kernels(part.ops)), "")
        # A snapshot without results is from before a launch that strayed, raced or crashed.
        is_failure = snapshot.invocation > 0 and dumped.path.name != FIRST_LAUNCH
        is_stray = is_failure and not (snapshot.actual or snapshot.worst)
        self.aspects = (Aspect.STRAY if is_stray else Aspect.VALUES,)
        device = graph_dump.require_device(dump.unit.device)
        # Inductor itself turns padding off while it compiles for a CPU.
        ignored = "comprehensive_padding" if device == "cpu" else ""
        self.options = {key: value for key, value in dump.options.items() if key != ignored}
        interpreted = device == "cpu" and dumped.is_triton
        if is_stray and self._user_kernel and not interpreted:
            return []  # only the interpreter would see the kernel stray in eager too
        dynamic = any(not size.isdecimal() for v in dump.unit.variables for size in v.size)
        spec = GraphSpec((), (), part.subgraphs, device, interpreted, dynamic=dynamic, **users)
        spec = replace(spec, options=self.options, precision=dump.precision, threads=dump.threads)
        inputs = dumped.inputs(dumped.arguments(device, copy=False))
        window = slice_window(part, inputs, device, snapshot.worst)
        shape = next((form.shape for form in window.layouts.get(window.focus, ())), ())
        in_slice = cache(partial(_of_slice, part, inputs, spec))
        return list(_starts(self._whole, in_slice, lines, (shape, window.position)))


def _starts(
    whole: Subject | None, in_slice: Start, lines: Sequence[str], focus: _Focus
) -> Iterator[Start]:
    """At each size: the ops near the suspected lines, the kernel's slice, and the whole graph.

    The user's own ops come first, since they read better than a slice's.
    """

    def part(sized: Start, reach: float = math.inf, backward: str = "") -> Subject | None:
        if (graph := sized()) is None or (backward and graph.spec.backward != ONES):
            return None
        graph, ops = graph.with_spec(backward=backward or graph.spec.backward), graph.spec.ops
        near = [op.name for op in ops if any(_distance(op.source, s) <= reach for s in lines)]
        return search.only(graph, evaluate(graph), near)

    for elements in (*_WINDOWS, None):
        graph = cache(partial(_window, lambda: whole, elements, focus))
        yield partial(part, graph, _NEARBY)
        yield partial(part, partial(_window, in_slice, elements, focus))
        yield partial(part, graph)
        yield partial(part, graph, backward=RAMP)


def _window(start: Start, elements: int | None, focus: _Focus) -> Subject | None:
    """The subject cut to about so many elements; None if that would save little."""
    if (subject := start()) is None or elements is None:
        return subject
    shape, position = focus

    def narrowed(whole: CroppedSlice) -> Subject | None:
        if whole.largest <= max(_MAX_WHOLE, 2 * elements):
            return None
        # The wrong element is taken to be in the last value of its shape.
        for name, own in whole.layouts.items() if position else ():
            if [form.shape for form in own] == [shape]:
                whole = replace(whole, focus=name, position=position)
        window = whole.narrowed(elements)
        return search.cut_to(subject, window) if 2 * window.largest <= whole.largest else None

    # Windows are found on fake tensors, which a Triton kernel must not be given.
    return None if subject.spec.launches_triton else with_window(subject, narrowed)


def _distance(first: str, second: str) -> float:
    if first == second:
        return 0
    (file, _, line), (other, _, other_line) = first.rpartition(":"), second.rpartition(":")
    return abs(int(line) - int(other_line)) if file and file == other else math.inf


def _of_slice(part: Slice, inputs: Sequence[Any], spec: GraphSpec) -> Subject:
    """The slice in plain torch. What only acccheck can compute, such as a draw, is an input."""
    plain = {op.name: ops for op in part.ops if (ops := standalone(op, part.symbols))}
    kept = subslice(part, [n for n in part.outputs if n in plain], lambda n: n not in plain)
    names = (*kept.inputs, *part.symbols)
    given = replace(part, ops=ancestors(part.ops, *names), outputs=names)
    values = dict(zip(names, function_of(given, spec.device)(*inputs), strict=True))
    lines = tuple(op for own in kept.ops for op in plain[own.name])
    return Subject(spec, values).with_spec(ops=lines, outputs=kept.outputs)
