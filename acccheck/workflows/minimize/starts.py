"""Reads a dump, and lists the subjects that may show its failure, the smallest first.

Candidates for a call that eager rejects, and that the compiled code answers with numbers.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.dump_files import is_graph_dump
from ...base.errors import InputError
from ...dumps import graph_dump
from ...dumps.graph_dump import NO_BACKWARD, ONES, RAMP, GraphSpec, Subject
from ...dumps.kernel_dump import LoadedDump
from ...plan.slicing import ancestors, function_of, standalone, subslice
from ...plan.window import CroppedSlice, slice_window
from ...replay.graph_replay import read_index
from ...verdict.graph_comparison import DifferenceKind
from . import script, search
from .evaluation import InvalidCandidate, blocks_of, evaluate, with_window
from .script import Aspect, Observation
from .search import FailingCandidate
from .trials import Candidate
from .worker import WrongOutput

# None where it would only repeat another start.
Start = Callable[[], Subject | None]
# A failure with larger tensors than this is first looked for on windows of the sizes below. The
# last is just past where a float32 stops counting every whole number.
_MAX_WHOLE = 2**20
_WINDOWS = (2**12, 2**20, 2**25)
# Lines this near the guilty one are taken for its function.
_NEARBY = 10
# Wrong values are always looked for, and these only if the graph's failure had them.
_ASPECTS = {
    DifferenceKind.ALIASING: Aspect.ALIASING,
    DifferenceKind.ZERO_SIGN: Aspect.ZERO_SIGN,
    DifferenceKind.NOT_FINITE: Aspect.FINITE,
}


@dataclass(frozen=True)
class FailureCase:
    """What minimizing and reporting need to know of a failure, whether of a kernel or a graph.

    Each of its `starts` builds a subject on demand, since the later ones may be very large.
    """

    title: str  # where it went wrong, for people
    snapshot: Path
    starts: Sequence[Start]
    device: str
    aspects: tuple[Aspect, ...] = (Aspect.VALUES,)
    anchor: str = ""  # the guilty file:line
    tolerance: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    failed: bool = True  # False for the snapshot of a launch that was only dumped
    findings: tuple[str, ...] = ()  # sentences for the issue
    is_backward: bool = False
    rejected: Subject | None = None  # the whole graph, if eager raises on it


def read_case(folder: Path, given: Path | None) -> FailureCase:
    """Reads the dump in `folder`. `given` is the snapshot that the user named, if any."""
    return _graph_case(folder, given) if is_graph_dump(folder) else _kernel_case(folder, given)


def _graph_case(folder: Path, given: Path | None) -> FailureCase:
    index = read_index(folder)
    try:
        facts, snapshot = index["facts"], folder / Path(index["snapshot"]).name
        kinds = facts["kinds"] if "kinds" in facts else _kinds_of_old_dump(facts["differences"])
        stage, culprit, source = facts["stage"], facts["culprit"], facts["source"] or ""
    except (LookupError, TypeError):
        raise InputError(f"{folder} is damaged") from None
    if given and given.resolve() != snapshot.resolve():
        raise InputError(f"{given} is not the snapshot of this graph, which is {snapshot.name}")
    whole = graph_dump.load(folder)
    anchor = (
        next((o.source for o in whole.spec.ops if source and o.source.endswith(source)), "")
        if whole
        else ""
    )
    graphs = _of_graph(whole, (), ()) if whole else []
    return FailureCase(
        title=f"the {stage} stage" + (f" ({culprit})" if culprit else ""),
        snapshot=snapshot,
        starts=[s for graph in graphs if whole for s in _in_graph(whole, graph, [anchor], [])],
        device=whole.spec.device if whole else ", ".join(facts.get("devices", ())),
        aspects=(
            Aspect.VALUES,
            *(aspect for kind, aspect in _ASPECTS.items() if kind.name in kinds),
        ),
        anchor=anchor,
        tolerance=facts.get("tolerance") or "",
        options=whole.spec.options if whole else {},
        findings=tuple(_graph_findings(facts)),
        is_backward=bool(facts.get("backward")),
        rejected=whole if facts.get("eager_error") else None,
    )


def _graph_findings(facts: dict[str, Any]) -> Iterator[str]:
    if facts.get("cause"):
        yield facts["cause"]
        return
    yield f"The first stage of the compiler that differs from eager is `{facts['stage']}`."
    if facts["culprit"]:
        yield f"Within that stage it was narrowed down to `{facts['culprit']}`."
    if facts.get("setting"):
        yield f"`{facts['setting']}` works round it."
    if facts.get("eager_error"):
        yield f"Eager raises `{facts['eager_error']}`."


def _kinds_of_old_dump(differences: Sequence[str]) -> list[str]:
    """A dump from before `kinds` was stored has only sentences: a label, then a fixed ending."""
    endings = {
        DifferenceKind.ALIASING: (", which it does in eager", ", which it does not in eager"),
        DifferenceKind.ZERO_SIGN: ("has zeros of another sign than in eager",),
    }
    return [k.name for k, ends in endings.items() if any(d.endswith(ends) for d in differences)]


def _kernel_case(folder: Path, given: Path | None) -> FailureCase:
    dumped = LoadedDump.read(folder, given)
    dump, part = dumped.dump, dumped.dump.unit.slice
    suspects = [op for op in part.ops if op.name in dump.suspects]
    anchor = suspects[0].source if len({op.source for op in suspects}) == 1 else ""
    device = graph_dump.require_device(dump.unit.device)
    # A snapshot that `acccheck stress` made up has no graph around it.
    whole = graph_dump.load(folder) if dumped.snapshot.invocation else None
    lines = [op.source for op in suspects], [op.source for op in part.ops]
    inputs = dumped.inputs(dumped.arguments(device, copy=False))
    window = slice_window(part, inputs, device, dumped.snapshot.worst)
    shape = next((form.shape for form in window.layouts.get(window.focus, ())), ())
    graphs = _of_graph(whole, shape, window.position) if whole else []
    starts: list[Start] = []
    for size, graph in itertools.zip_longest(_by_size(window), graphs):
        in_graph = list(_in_graph(whole, graph, *lines)) if whole else []
        in_slice = functools.partial(_from_slice, dumped, device, size)
        # The user's own ops read better than a slice's, and have fewer sizes written into them.
        starts += [*in_graph[:1], in_slice, *in_graph[1:]]
    findings = [f"A generated kernel, `{dump.kernel}`, disagrees with its part of the FX graph."]
    if len(suspects) == 1:
        findings.append(f"It first goes wrong at `{suspects[0].target}`.")
    return FailureCase(
        title=suspects[0].target if len(suspects) == 1 else f"the kernel {dump.kernel}",
        snapshot=dumped.path,
        starts=starts,
        device=device,
        anchor=anchor,
        tolerance=dump.tolerance,
        options=_chosen_options(dump.options, device),
        failed=bool(dumped.snapshot.expected or dumped.snapshot.worst),
        findings=tuple(findings),
        is_backward=dump.graph.startswith("backward"),
    )


def _by_size(whole: CroppedSlice) -> list[Callable[[], CroppedSlice | None]]:
    """Functions that give ever larger windows, then the whole; None if one saves little."""

    def narrowed(elements: int) -> CroppedSlice | None:
        if whole.largest <= max(_MAX_WHOLE, 2 * elements):
            return None
        window = whole.narrowed(elements)
        return window if 2 * window.largest <= whole.largest else None

    return [*(functools.partial(narrowed, elements) for elements in _WINDOWS), lambda: whole]


def _of_graph(whole: Subject, shape: tuple[int, ...], position: tuple[int, ...]) -> list[Start]:
    """The graph at each size. The wrong element is taken to be in its last value of that shape."""

    def at(index: int, window: CroppedSlice) -> Subject | None:
        alike = [name for name, own in window.layouts.items() if [f.shape for f in own] == [shape]]
        if alike and position:
            window = dataclasses.replace(window, focus=alike[-1], position=position)
        if (found := _by_size(window)[index]()) is None:
            return None
        return Subject(dataclasses.replace(whole.spec, ops=found.ops), {**found.values})

    sized = (functools.partial(at, index) for index in range(len(_WINDOWS)))
    return [
        *(functools.cache(functools.partial(with_window, whole, f)) for f in sized),
        lambda: whole,
    ]


def _in_graph(
    whole: Subject, sized: Start, suspected: Sequence[str], lines: Sequence[str]
) -> Iterator[Start]:
    """Ever larger parts of the graph around the suspected lines. `sized` gives it at one size."""

    def part(names: Sequence[str], backward: str = whole.spec.backward) -> Subject | None:
        graph = sized()
        return graph and search.only(graph.with_spec(backward=backward), evaluate(graph), names)

    ops = whole.spec.ops
    near = [op.name for op in ops if any(_distance(op.source, s) <= _NEARBY for s in suspected)]
    fused = [op.name for op in ops if op.source in lines or op.name in near]
    every = [op.name for op in ops]
    for names in filter(None, dict.fromkeys(map(tuple, (near, fused, every)))):
        yield functools.partial(part, names)
    if whole.spec.backward == ONES:
        yield functools.partial(part, every, RAMP)


def _distance(first: str, second: str) -> float:
    (file, _, line), (other, _, other_line) = first.rpartition(":"), second.rpartition(":")
    return abs(int(line) - int(other_line)) if file and file == other else float("inf")


def _from_slice(
    dumped: LoadedDump, device: str, sized: Callable[[], CroppedSlice | None]
) -> Subject | None:
    if (window := sized()) is None:
        return None
    dump, part = dumped.dump, dataclasses.replace(dumped.dump.unit.slice, ops=window.ops)
    plain = {op.name: ops for op in part.ops if (ops := standalone(op, part.symbols))}
    kept = subslice(
        part, [name for name in part.outputs if name in plain], lambda n: n not in plain
    )
    ops = [op for own in kept.ops for op in plain[own.name]]
    spec = GraphSpec(
        tuple(ops),
        kept.outputs,
        part.subgraphs,
        device,
        interpreted=device == "cpu" and dumped.is_triton,
        options=_chosen_options(dump.options, device),
        precision=dump.precision,
        dynamic=any(not size.isdecimal() for v in dump.unit.variables for size in v.size),
    )
    names = (*kept.inputs, *part.symbols)
    given = dataclasses.replace(part, ops=ancestors(part.ops, *names), outputs=names)
    values = function_of(given, device)(*window.values.values())
    subject = Subject(spec, dict(zip(names, values, strict=True)))
    return search.only(subject, evaluate(subject), [op.name for op in ops])


def _chosen_options(options: dict[str, Any], device: str) -> dict[str, Any]:
    """Inductor itself turns padding off while it compiles for a CPU."""
    return {k: v for k, v in options.items() if (k, device) != ("comprehensive_padding", "cpu")}


_SUMMARY = "eager raises, and the compiled function returns numbers"


def candidates(whole: Subject) -> Iterator[FailingCandidate]:
    """The op at which eager raises, alone; and then with all the ops before it."""
    ops = whole.spec.ops

    def raises(count: int) -> bool:
        try:
            evaluate(whole.with_spec(ops=ops[:count]))
        except InvalidCandidate:
            return True
        return False

    if (count := bisect.bisect_left(range(len(ops) + 1), True, key=raises)) > len(ops):
        return
    *before, last = ops[:count]
    silent = dataclasses.replace(last, call="None")
    for kept in dict.fromkeys([(last,), (*before, last)]):
        facts = evaluate(whole.with_spec(ops=(*before, silent)), {op.name for op in kept})
        if not (facts.tensors | facts.numbers).issuperset(facts.taken):
            continue
        spec = dataclasses.replace(
            whole.spec, ops=kept, outputs=(last.name,), requires_grad=(), backward=NO_BACKWARD
        )
        facts.effects.discard(last.name)
        # Other values may be valid ones, so the script keeps these: in its text, if they are few.
        blocks = tuple(
            dataclasses.replace(block, text=next(script.literal_texts(block.data), ""))
            for block in blocks_of(facts.taken, whole=False)
        )
        candidate = Candidate(Subject(spec, facts.taken), facts, blocks)
        yield FailingCandidate(
            candidate, Observation(Aspect.RAISES, "out"), WrongOutput(0, _SUMMARY)
        )
