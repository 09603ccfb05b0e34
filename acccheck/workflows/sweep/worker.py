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
from ...base.log import one_line
from ...base.skips import Reason
from ...base.worker import serve
from ...inductor.frontend import wrapper_sources
from ...report.records import Failure
from ...report.results import Report
from ...session import activation
from ...settings import Fallback, Globs
from . import Cell, CellResult, Status, catalogue, contract

# Of an exception's text. Inductor's can quote a whole kernel.
_MESSAGE_LENGTH = 600
# Wrong elements that fit a line of the table.
_SAMPLES = 3


def run(batch: Sequence[Cell], device: str, seed: int, folder: Path) -> list[CellResult]:
    """An outcome for each cell. Those that eager supports are one graph, and share its outcome.

    The report and any dumps are written to `folder`.
    """
    autoload.install_now()
    refusals = {cell: _eager_refusal(cell, device, seed) for cell in batch}
    if cells := [cell for cell in batch if not refusals[cell]]:
        outcome = _check(cells, device, seed, folder)
    return [CellResult(Status.UNSUPPORTED, why) if why else outcome for why in refusals.values()]


def _eager_refusal(cell: Cell, device: str, seed: int) -> str:
    tensors = catalogue.arguments(cell, device, seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            catalogue.fused(catalogue.OPS[cell.op], tensors)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return one_line(error, _MESSAGE_LENGTH)
    return ""


def _check(cells: Sequence[Cell], device: str, seed: int, folder: Path) -> CellResult:
    # The user's settings, less those that would skip a launch or change its outputs.
    settings = block_settings(dir=folder, on_fail="log", library=True)
    settings = dataclasses.replace(settings, kernels=Globs(), budget=None, fallback=Fallback())
    violations, raised = [], ""
    with activation.block(settings, quiet=True) as session:
        try:
            violations = _compile_and_call(cells, device, seed, session.report)
        except Exception as error:
            raised = one_line(error, _MESSAGE_LENGTH)
    report = session.report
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


def _compile_and_call(cells: Sequence[Cell], device: str, seed: int, report: Report) -> list[str]:
    """Runs the ops as one function. They share no input, so each gets a loop of its own.

    Returns the violations of the contract between wrappers and plans.
    """
    ops, dynamic = [catalogue.OPS[cell.op] for cell in cells], cells[0].layout == "dynamic"

    @torch.compile(dynamic=dynamic, fullgraph=True)
    def batch(inputs: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        return [catalogue.fused(op, tensors) for op, tensors in zip(ops, inputs, strict=True)]

    torch.manual_seed(seed)
    sources = wrapper_sources(batch, [catalogue.arguments(cell, device, seed) for cell in cells])
    violations = contract.violations(sources, report)
    if dynamic and report.ok:
        batch([catalogue.arguments(cell, device, seed, second_call=True) for cell in cells])
    return violations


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
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    anywhere = (reason for own in (*report.kernels, *report.graphs) for reason in own.skips())
    faults = {reason.text for reason in anywhere if reason.kind is Reason.INTERNAL}
    return sorted(faults | {reason.text for kernel in generated for reason in kernel.skips()})


def _answer(request: dict[str, Any]) -> list[CellResult]:
    batch = [Cell(*cell) for cell in request["batch"]]
    print("sweep:", batch[0].dtype, batch[0].layout, *(cell.op for cell in batch), flush=True)
    result = run(batch, request["device"], request["seed"], Path(request["folder"]))
    if torch.cuda.is_initialized():
        # After a device assert this raises: the process ends, and no later op takes the blame.
        torch.cuda.synchronize(request["device"])
    return result


if __name__ == "__main__":
    serve(_answer)
