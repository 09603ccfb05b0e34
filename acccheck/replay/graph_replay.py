"""A wrong graph's dump as data, and the `main` that its `replay.py` runs.

The data is `graphs.json` and one snapshot. Loading it runs no code.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base import devices
from ..base.dump_files import GRAPHS, failure_name, with_checksum
from ..base.errors import InputError
from ..base.formats import FileFormat, write_text
from ..snapshot import Snapshot
from ..tolerance import Tolerances
from ..trace.graph_recorder import Run, record
from ..trace.graph_trace import GraphOutputs, NameRef, Origin, Trace, TraceStep
from ..trace.ops import map_leaves
from ..verdict.decide import Criteria
from ..verdict.graph_comparison import Comparison, compare
from .kernel_replay import choose_device

FORMAT = FileFormat("a graph dump", 1)
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
# Modules that register ops when they are imported, by namespace.
OP_MODULES = {
    "prims": "torch._inductor.inductor_prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
}


@dataclass(frozen=True)
class GraphDump:
    """One call of a wrong graph: its inputs, the ATen ops of each stage, and what was found."""

    # The arguments of every trace; the real call's wrong values and eager's, by facts["labels"].
    snapshot: Snapshot
    # By stage; also "before" and "after" the guilty rewrite.
    traces: dict[str, Trace]
    facts: dict[str, Any]

    @property
    def actual(self) -> GraphOutputs:
        """What the compiled graph gave, of the values that were wrong."""
        values = dict(zip(self.facts["labels"], self.snapshot.actual, strict=True))
        return GraphOutputs(values, frozenset(map(tuple, self.facts["aliases"])))

    def stored(self) -> Snapshot:
        """The snapshot as it is saved, with the constants of the traces."""
        arguments = dict(self.snapshot.arguments)
        for stage, trace in self.traces.items():
            arguments |= {f"{stage}.{name}": value for name, value in trace.constants.items()}
        return dataclasses.replace(self.snapshot, arguments=arguments)

    def save(self, folder: Path) -> None:
        name = failure_name(self.snapshot.invocation)
        self.stored().save(folder / name)
        traces = {stage: _encode_trace(trace) for stage, trace in self.traces.items()}
        data = {"format": FORMAT.version, "torch": str(torch.__version__), "snapshot": name}
        text = json.dumps(data | {"facts": self.facts, "traces": traces})
        write_text(folder / GRAPHS, with_checksum(text))

    @classmethod
    def load(cls, path: Path, device: torch.device | str = "cpu") -> GraphDump:
        """`path` is the folder or its snapshot. What was on an accelerator goes to `device`."""
        folder = path if path.is_dir() else path.parent
        with FORMAT.open(folder / GRAPHS) as data:
            path = folder / Path(data["snapshot"]).name if path.is_dir() else path
            snapshot, device = Snapshot.load(path), torch.device(device)
            values = snapshot.arguments_on(device)
            traces = {k: _decode_trace(k, v, values, device) for k, v in data["traces"].items()}
            arguments = {name: value for name, value in values.items() if "." not in name}
            return cls(dataclasses.replace(snapshot, arguments=arguments), traces, data["facts"])


def read_index(folder: Path) -> dict[str, Any]:
    """Returns `graphs.json` as it is stored, without loading a tensor or looking up an op."""
    with FORMAT.open(folder / GRAPHS) as data:
        return data


def _encode_trace(trace: Trace) -> dict[str, Any]:
    """The names of a `TraceStep`'s fields are part of the stored format."""
    names = [field.name for field in dataclasses.fields(TraceStep)]
    steps = [{name: getattr(step, name) for name in names} for step in trace.steps]
    data = {name: getattr(trace, name) for name in ("inputs", "outputs", "memory")}
    return data | {"constants": list(trace.constants), "steps": map_leaves(steps, _encode)}


def _decode_trace(stage: str, data: Any, values: dict[str, Any], device: torch.device) -> Trace:
    steps = tuple(
        TraceStep(
            _op(step["op"]),
            tuple(_decode(step["args"], device)),
            {key: _decode(value, device) for key, value in step["kwargs"].items()},
            tuple(step["results"]),
            tuple(step["writes"]),
            step["node"],
            Origin(*step["origin"]),
            step["random"],
        )
        for step in data["steps"]
    )
    constants = {name: values[f"{stage}.{name}"] for name in data["constants"]}
    return Trace(tuple(data["inputs"]), steps, data["outputs"], data["memory"], constants)


def _encode(value: Any) -> Any:
    if isinstance(value, torch._ops.OpOverload):
        return str(value)
    if isinstance(value, Origin):
        return dataclasses.astuple(value)
    if isinstance(value, NameRef):
        return {"ref": value.name}
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, (complex, float)):  # as text, since JSON has no infinity
        return {type(value).__name__: repr(value)}
    return value


def _decode(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decode(item, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    if kind == "device":
        return torch.device("cpu") if text == "cpu" else device
    if kind == "torch" and isinstance(named := getattr(torch, text), _NAMED):
        return named
    return {"ref": NameRef, "float": float, "complex": complex}[kind](text)


def _op(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    if namespace in OP_MODULES:
        importlib.import_module(OP_MODULES[namespace])
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    # from_file is the one ATen op that touches the disk.
    if not isinstance(op, torch._ops.OpOverload) or packet == "from_file":
        raise InputError(f"the dump uses {name}, which torch {torch.__version__} cannot run here")
    return op


_AGREES, _MISMATCH, _NO_VERDICT = 0, 1, 2


def main(folder: Path, arguments: Sequence[str]) -> int:
    """Gives the exit status. The script turns an exception into a message and status 2."""
    if len(arguments) > 1:
        raise InputError("usage: python replay.py [data_fail_N.pth]")
    recorded = (name for name in read_index(folder)["facts"]["devices"] if name != "cpu")
    device = choose_device(next(recorded, "cpu"), triton=False).type
    dump = GraphDump.load(folder / Path(arguments[0]).name if arguments else folder, device)
    facts = dump.facts
    devices.set_flags(facts.get("precision", {}))
    print(f"Stage: {facts['stage']}, culprit: {facts['culprit']}, source: {facts['source']}")
    if facts["comparator"]:
        print("The run had a comparator of its own, which this replay lacks.")

    def run_script(name: str) -> Run:
        graph, trace = runpy.run_path(str(folder / f"{name}.py"))["graph"], dump.traces[name]

        def call(values: dict[str, Any]) -> dict[str, Any]:
            return graph(**{k: values[k] for k in trace.inputs}, **trace.constants, device=device)

        return record(call, dump.snapshot.arguments, max_bytes=sys.maxsize)

    eager = run_script("eager")
    if facts.get("eager_error"):
        return _rejected(eager, run_script("after") if "after" in dump.traces else None)
    if eager.error:
        raise InputError(f"eager.py raises {eager.error}")
    for name in filter(dump.traces.__contains__, ("before", "after")):
        run = run_script(name)
        if run.error and not (name == "after" and facts["error"]):
            raise InputError(f"{name}.py raises {run.error}")
        if run.error:
            print(f"{name}.py: MISMATCH: it raises {run.error}")
        # That of the last graph is the script's.
        status = _MISMATCH if run.error else _judge(f"{name}.py", eager, run.outcome, dump)
    if "after" not in dump.traces:
        print("Generated code is not run again: its results are the saved ones.")
        saved, expected = dump.actual, eager.outcome.values
        values = expected | {k: v.to(expected[k].device) for k, v in saved.values.items()}
        status = _judge("generated code", eager, GraphOutputs(values, saved.aliases), dump)
    # These traces have neither autograd nor the effects in them, so the finding stands as it was.
    is_beyond_traces = {"HISTORY", "IDENTITY"} & {*facts.get("kinds", ())} or not facts["labels"]
    for text in facts["differences"] if status == _AGREES and is_beyond_traces else ():
        print(f"the compiled call: MISMATCH: {text}")
        status = _MISMATCH
    return status


def _rejected(eager: Run, after: Run | None) -> int:
    """For a call that eager refused, and the compiled graph did not."""
    if not eager.error:
        print("eager.py does not raise here.")
        return _AGREES
    print(f"eager.py raises {eager.error}")
    if after and after.error:
        print(f"after.py: agrees with eager.py: it raises {after.error}")
        return _AGREES
    print(f"{'after.py' if after else 'generated code'}: MISMATCH: it returns")
    return _MISMATCH


def _judge(name: str, eager: Run, outcome: GraphOutputs, dump: GraphDump) -> int:
    """Prints how an outcome compares with eager's, and gives the exit status for it."""
    tolerance = dump.facts["tolerance"]
    criteria = Criteria(tolerance and Tolerances.parse(tolerance), max_bytes=sys.maxsize)
    found = compare(eager, dump.snapshot.arguments, outcome, criteria, dump.facts["labels"])
    if "NOT_FINITE" in dump.facts.get("kinds", ()):
        found = Comparison(found.not_finite)
    for difference in found.differences:
        print(f"{name}: MISMATCH: {difference.describe()}\n  {difference.mismatch.describe()}")
    if found.differences:
        return _MISMATCH
    if found.undecided:
        print(f"{name}: UNDECIDED: {found.undecided}")
        return _NO_VERDICT
    print(f"{name}: agrees with eager.py")
    return _AGREES
