"""The sweep's child process, which compiles a batch of ops as one graph and checks it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ... import autoload
from ...api import block_settings
from ...base.skips import Reason
from ...base.worker import serve
from ...inductor.frontend import wrapper_sources
from ...report.records import Failure
from ...report.results import Report
from ...session import activation
from ...settings import Fallback, Globs, Settings
from . import catalogue, contract
from .catalogue import OPS
from .results import BatchResult, Cell, CellResult, Status

# Of an exception's text. Inductor's can quote a whole kernel.
_MESSAGE_LENGTH = 600
# Wrong elements that fit a line of the table.
_SAMPLES = 3


def settings(folder: Path) -> Settings:
    """The user's settings, less those that would skip a launch or change its outputs."""
    chosen = block_settings(dir=folder, on_fail="log", library=True)
    return dataclasses.replace(chosen, kernels=Globs(), budget=None, fallback=Fallback())


def run(batch: Sequence[Cell], device: str, seed: int, folder: Path) -> BatchResult:
    """Checks the ops of the batch that eager supports, and lists the others with eager's error.

    The report and any dumps are written to `folder`.
    """
    autoload.install_now()
    refusals = {cell: text for cell in batch if (text := _eager_refusal(cell, device, seed))}
    cells = [cell for cell in batch if cell not in refusals]
    outcome = _check(cells, device, seed, folder) if cells else CellResult(Status.UNSUPPORTED)
    return BatchResult(outcome, tuple((cell.op, text) for cell, text in refusals.items()))


def _eager_refusal(cell: Cell, device: str, seed: int) -> str:
    tensors = catalogue.arguments(cell, device, seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            catalogue.fused(OPS[cell.op], tensors)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return _message(error)
    return ""


def _check(cells: Sequence[Cell], device: str, seed: int, folder: Path) -> CellResult:
    violations, raised = [], ""
    with activation.block(settings(folder), quiet=True) as session:
        try:
            violations = _compile_and_call(cells, device, seed, session.report)
        except Exception as error:
            raised = _message(error)
    return _outcome(session.report, violations, raised)


def _compile_and_call(cells: Sequence[Cell], device: str, seed: int, report: Report) -> list[str]:
    """Returns the violations of the contract between wrappers and plans."""
    dynamic = cells[0].layout == "dynamic"
    compiled = torch.compile(catalogue.program(cells), dynamic=dynamic, fullgraph=True)
    torch.manual_seed(seed)
    sources = wrapper_sources(compiled, [catalogue.arguments(c, device, seed) for c in cells])
    violations = contract.violations(sources, report)
    if dynamic and report.ok:
        compiled([catalogue.arguments(cell, device, seed, second_call=True) for cell in cells])
    return violations


def _outcome(report: Report, violations: Sequence[str], raised: str) -> CellResult:
    if report.failures:
        return CellResult(Status.FAIL, _describe(report.failures[0]))
    if raised:
        return CellResult(Status.ERROR, raised)
    if violations:
        return CellResult(Status.UNPLANNED, "; ".join(violations))
    if skips := _skips(report):
        return CellResult(Status.SKIP, "; ".join(skips))
    if not any(record.passed for record in (*report.kernels, *report.graphs)):
        return CellResult(Status.SKIP, "nothing was checked")
    return CellResult(Status.PASS)


def _describe(failure: Failure) -> str:
    """In one line; the evidence has the rest."""
    culprit = f" ({failure.culprit})" if failure.culprit else ""
    what = failure.details.get("error") or failure.message.partition("\n")[0]
    if differences := failure.details.get("differences"):
        what = differences[0]
    elif failure.mismatches:
        wrong = failure.mismatches[0]
        what = f"{wrong['mismatched']} of {wrong['total']} elements wrong" + "".join(
            f"; at {list(position)} {actual:.9g} for {expected:.9g}"
            for position, actual, expected in wrong["samples"][:_SAMPLES]
        )
    return f"{failure.level} {failure.name}{culprit}: {what}"


def _skips(report: Report) -> list[str]:
    """Unchecked launches, other than library calls such as the seeds'; and faults of ours."""
    internal = Reason.INTERNAL
    kernels = (
        reason
        for kernel in report.kernels
        for reason in kernel.skips()
        if kernel.backend != "extern" or reason.kind is internal
    )
    graphs = (r for graph in report.graphs for r in graph.skips() if r.kind is internal)
    return sorted({reason.text for reason in (*kernels, *graphs)})


def _message(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MESSAGE_LENGTH]


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    batch = [Cell(*cell) for cell in request["batch"]]
    print("sweep:", batch[0].dtype, batch[0].layout, *(cell.op for cell in batch), flush=True)
    result = run(batch, request["device"], request["seed"], Path(request["folder"]))
    if torch.cuda.is_initialized():
        # After a device assert this raises: the process ends, and no later op takes the blame.
        torch.cuda.synchronize(request["device"])
    return dataclasses.asdict(result)


if __name__ == "__main__":
    serve(_answer)
