"""Writes graphs into a dump, in two forms.

A wrong graph's folder gets scripts of ATen ops that people read, edit and run. Beside any dump,
`surroundings.json` has Dynamo's whole graph as a `GraphSpec`, for `acccheck minimize`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..base.dump_files import DYNAMO_GRAPH, with_checksum
from ..base.errors import InputError
from ..base.formats import FileFormat, decoding, from_data, to_json, write_text
from ..base.log import printable
from ..base.sources import Extension
from ..plan import Op
from ..replay.graph_replay import OP_MODULES, GraphDump
from ..snapshot import Snapshot
from ..trace import printer
from ..trace.graph_trace import NameRef, Trace, TraceStep
from . import PREAMBLE, copy_support

_TITLES = {
    "eager": "Dynamo's graph, as eager runs it",
    "before": "The last graph that is right",
    "after": "The first graph that is wrong",
}
_SCRIPT = f'''\
"""Runs the graphs in this folder on the saved inputs, and compares each with eager.py.

    python replay.py [data_fail_N.pth]

The graphs are plain Python: edit one and run this again.
Exit status: 0 if they agree, 1 on a mismatch, 2 if they cannot be run or judged.
"""

{PREAMBLE}\
    from replay_support.replay.graph_replay import main

    sys.exit(main(Path(__file__).resolve().parent, sys.argv[1:]))
'''


def write_dump(dump: GraphDump, folder: Path) -> None:
    dump.save(folder)
    for name, title in _TITLES.items():
        if name in dump.traces:
            write_text(folder / f"{name}.py", trace_source(dump.traces[name], title))
    copy_support(folder)
    write_text(folder / "replay.py", _SCRIPT)


def trace_source(trace: Trace, title: str) -> str:
    """A module whose `graph` takes the inputs and constants by name, and gives values by label."""
    namespaces = sorted({"aten", *(step.op.namespace for step in trace.steps)})
    lines = [f'"""{title}: the ATen ops of one call, in order."""', ""]
    lines += ["from math import inf, nan", "", "import torch"]
    lines += [f"import {OP_MODULES[name]}" for name in namespaces if name in OP_MODULES]
    lines += ["", *(f"{name} = torch.ops.{name}" for name in namespaces), "", ""]
    parameters = [*trace.inputs, *trace.constants, "device"]
    lines.append(printer.definition("graph", parameters, _body(trace)))
    return "\n".join(lines) + "\n"


def _body(trace: Trace) -> Iterator[str]:
    place = None
    for step in trace.steps:
        if step.origin.source and place != (step.origin.source, step.origin.backward):
            place = step.origin.source, step.origin.backward
            yield printable(f"# {'backward of ' if step.origin.backward else ''}{place[0]}")
        yield _statement(step) + (printable(f"  # node {step.node}") if step.node else "")
    yield "return {"
    yield from (f"    {label!r}: {name}," for label, name in trace.outputs.items())
    yield "}"


def _statement(step: TraceStep) -> str:
    call = printer.call(str(step.op), step.args, step.kwargs, _special)
    if not any(step.results):
        return call
    returns = step.op._schema.returns
    names = ", ".join(name or "_" for name in step.results)
    lists = [isinstance(result.type, torch.ListType) for result in returns]
    if len(returns) > 1 and any(lists):
        return f"[{names}] = torch.utils._pytree.tree_leaves({call})"
    return f"[{names}] = {call}" if any(lists) else f"{names} = {call}"


def _special(value: Any) -> str | None:
    if isinstance(value, torch.device):
        return "'cpu'" if value.type == "cpu" else "device"
    return value.name if isinstance(value, NameRef) else None


FORMAT = FileFormat("a Dynamo graph", 1)
# The gradients that arrive at the outputs: none, all ones, or rising from 1 to 2.
NO_BACKWARD, ONES, RAMP = "", "ones", "ramp"
# The `target` of an op that launches a Triton kernel of the user's.
TRITON_LAUNCH = "triton_kernel_wrapper_mutation"
TRITON_IMPORT = "import triton"


@dataclass(frozen=True)
class GraphSpec:
    """A function as a list of ops, with the way in which it is compiled and called.

    Unlike those of a `Slice`, these ops need not be pure: a call may write to a tensor, or be a
    statement such as `x[0] = y`. The fields are stored in `surroundings.json`.
    """

    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    subgraphs: tuple[str, ...] = ()  # the functions, classes and imports that the ops need
    device: str = "cpu"
    interpreted: bool = False  # Triton kernels on the CPU
    options: dict[str, Any] = field(default_factory=dict)
    dynamic: bool = False
    no_grad: bool = False
    autocast: str = ""  # a dtype
    requires_grad: tuple[str, ...] = ()
    backward: str = NO_BACKWARD
    warm: bool = False  # compiled by an earlier call, whose inputs shared no memory
    precision: dict[str, str] = field(default_factory=dict)  # see `base/devices.py`
    threads: int = field(default_factory=torch.get_num_threads)  # C++ kernels depend on it
    # What the graph called, or the compiler held, that was not torch's.
    extensions: tuple[Extension, ...] = ()
    # Only `acccheck minimize` sets these: statements that import the user's modules, and the
    # user's passes, each as a key of Inductor's config and an expression.
    imports: tuple[str, ...] = ()
    passes: tuple[tuple[str, str], ...] = ()

    @property
    def launches_triton(self) -> bool:
        return TRITON_IMPORT in self.subgraphs


@dataclass(frozen=True)
class Subject:
    """A `GraphSpec` with the inputs of one call: all that it takes to compile and run it."""

    spec: GraphSpec
    values: dict[str, Any]  # the inputs, which nothing writes to

    def with_spec(self, **changes: Any) -> Subject:
        """A copy with these fields of the spec changed, and the same inputs."""
        return Subject(replace(self.spec, **changes), self.values)


@dataclass(frozen=True)
class _Stored:
    recipe: GraphSpec
    snapshot: str  # the file with the inputs
    names: tuple[str, ...]
    format: int = FORMAT.version


def save(recipe: GraphSpec, snapshot: Path, names: tuple[str, ...]) -> None:
    """`snapshot` holds the graph's inputs, which have these `names`."""
    stored = _Stored(recipe, snapshot.name, names)
    write_text(snapshot.with_name(DYNAMO_GRAPH), with_checksum(to_json(stored, indent=1)))


def load(folder: Path) -> Subject | None:
    path = folder / DYNAMO_GRAPH
    if not path.exists():
        return None
    with FORMAT.open(path) as data:
        stored = from_data(_Stored, data)
        device = require_device(stored.recipe.device)
    values = Snapshot.load(folder / Path(stored.snapshot).name).arguments_on(device, copy=False)
    with decoding(path):
        return Subject(stored.recipe, {name: values[name] for name in stored.names})


def require_device(recorded: str) -> str:
    """The kind of device, which is all that a script should name."""
    kind = torch.device(recorded).type
    if not torch.get_device_module(kind).is_available():
        raise InputError(f"the failure was on {recorded}, and there is no {kind} device here")
    return kind
