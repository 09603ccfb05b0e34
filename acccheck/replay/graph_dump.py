"""The folder of a wrong graph, as data: `graphs.json` and one snapshot. Loading runs no code."""

from __future__ import annotations

import dataclasses
import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.dump_files import GRAPHS, failure_name
from ..base.errors import InputError
from ..base.files import write_text
from ..base.formats import FileFormat
from ..base.integrity import with_checksum
from ..snapshot import Snapshot
from ..trace.graph_outputs import GraphOutputs
from ..trace.graph_trace import NameRef, Origin, Trace, TraceStep
from ..trace.ops import map_leaves

FORMAT = FileFormat("a graph dump", 1)
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
# Modules that register ops when they are imported, by namespace.
OP_MODULES = {
    "prims": "torch._inductor.inductor_prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
}


@dataclass(frozen=True)
class GraphDump:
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
        constants = {
            f"{stage}.{name}": value
            for stage, trace in self.traces.items()
            for name, value in trace.constants.items()
        }
        return dataclasses.replace(self.snapshot, arguments=self.snapshot.arguments | constants)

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
            snapshot = Snapshot.load(
                folder / Path(data["snapshot"]).name if path.is_dir() else path
            )
            values = snapshot.arguments_on(device)
            traces = {
                stage: _decode_trace(stage, trace, values, torch.device(device))
                for stage, trace in data["traces"].items()
            }
            arguments = {name: value for name, value in values.items() if "." not in name}
            return cls(dataclasses.replace(snapshot, arguments=arguments), traces, data["facts"])


def read_index(folder: Path) -> dict[str, Any]:
    """Returns `graphs.json` as it is stored, without loading a tensor or looking up an op."""
    with FORMAT.open(folder / GRAPHS) as data:
        return data


def _encode_trace(trace: Trace) -> dict[str, Any]:
    steps = [
        {
            "op": str(step.op),
            "args": map_leaves(step.args, _encode),
            "kwargs": map_leaves(step.kwargs, _encode),
            "results": step.results,
            "writes": step.writes,
            "node": step.node,
            "origin": dataclasses.astuple(step.origin),
            "random": step.random,
        }
        for step in trace.steps
    ]
    return {
        "inputs": trace.inputs,
        "constants": list(trace.constants),
        "steps": steps,
        "outputs": trace.outputs,
        "memory": trace.memory,
    }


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
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        op = None
    # from_file is the one ATen op that touches the disk.
    if not isinstance(op, torch._ops.OpOverload) or packet == "from_file":
        raise InputError(f"the dump uses {name}, which torch {torch.__version__} cannot run here")
    return op
