"""Runs a dumped kernel on other values and other shapes, to map where it is wrong.

The values and sizes come from `trials/`. At another shape a kernel may take its process down, so
it runs in a child, `python -m acccheck.workflows.stress SNAPSHOT SEED`. That runs the folder's own
replay.py, edits included.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from ..base.copies import description, has_memory, overlap, raw_bytes, span, storage_key, tensor_on
from ..base.dump_files import SCRIPT
from ..base.errors import InputError
from ..base.log import one_line
from ..base.worker import Worker, WorkerDied, serve
from ..dumps.kernel_dump import LoadedDump
from ..kernel_check.patterns import describe_mismatch
from ..plan import Variable, code
from ..plan.slicing import function_of, names_in
from ..snapshot import MARGIN, Snapshot
from ..tolerance import Tolerances
from ..trace.record import record
from ..trace.tape import Tape
from ..trials import DISTRIBUTIONS, draw, edges, repeated
from ..trials.example import integer_uses, restricts_integers
from ..verdict import Judge

PASSED, FAILED, SKIPPED, CRASHED = "ok", "FAIL", "-", "CRASH"
RECORDED = "recorded"
COLUMNS = (RECORDED, *DISTRIBUTIONS)

# The lanes of AVX2 and of AVX-512 in float32, for kernels that name no block size.
_VECTORS = (8, 16)
# An edge beyond this would take more time than it is likely to repay.
_MAX_BLOCK = 1024
# A larger shape may have this many elements in a tensor, or four times the recorded largest.
_MAX_ELEMENTS = 2**22
# Seconds for one cell, a compilation included. A wrong loop may never end.
_PATIENCE = 600
# Each crash costs a new process. By then the table has made its point.
_MAX_CRASHES = 5


class StressCell(NamedTuple):
    """One launch to try, and one cell of the table: a distribution of values at one shape."""

    distribution: str
    symbol: str = ""  # the size that differs from the recorded one
    size: int = 0

    @property
    def shape(self) -> str:
        return f"{self.symbol} = {self.size}" if self.symbol else RECORDED

    @property
    def file_name(self) -> str:
        shape = f"_{self.symbol}_{self.size}" if self.symbol else ""
        return f"data_stress_{self.distribution}{shape}.pth"


class StressResult(NamedTuple):
    status: str
    detail: str = ""


class _Unsuitable(Exception):
    """No valid launch is known for the cell. The text says why."""


@dataclasses.dataclass
class Stress:
    """The launches that one dump is tried on. The same seed always gives the same arguments."""

    dumped: LoadedDump
    seed: int = 0

    def cells(self) -> list[StressCell]:
        """The cells of the table, row by row. Only one symbolic size changes at a time."""
        configs = (source.config for source in self.dumped.dump.sources)
        blocks = {n for config in configs for name, n in config.items() if "BLOCK" in name}
        sizes = edges([n for n in blocks if 2 < n <= _MAX_BLOCK] or _VECTORS)
        recorded = {} if self.why_one_shape() else self.dumped.sizes
        shapes = [("", 0), *((s, n) for s in recorded for n in sizes if n != recorded[s])]
        return [StressCell(name, *shape) for shape in shapes for name in COLUMNS]

    def why_one_shape(self) -> str:
        """Why the kernel can run only at its recorded shape; empty if it can run at others."""
        variables = self.dumped.dump.unit.variables
        if not self.dumped.sizes:
            return "it was compiled for fixed shapes; with dynamic=True it would take others"
        if any(variable.dtype == "workspace" or variable.whole_storage for variable in variables):
            return "it uses memory whose size the dump has no recipe for"
        if self._counts():
            return "some of its arguments hold counts that follow from the shape"
        pairs = itertools.combinations(self._tensors.values(), 2)
        if any(storage_key(a) == storage_key(b) and overlap(a, b) for a, b in pairs):
            return "its arguments overlap, in a way that the dump has no recipe for"
        return ""

    def results(self) -> Iterator[tuple[StressCell, StressResult]]:
        """Runs each cell in the child process, which starts again after a crash."""
        dump, crashes = self.dumped.dump, 0
        read = names_in(*dump.unit.inputs)
        buffers = (v for v in dump.unit.variables if v.dtype and v.dtype != "workspace")
        has_unread = any(not v.fresh and v.name not in read for v in buffers)
        if has_unread and any(v.early for v in dump.unit.variables):
            # New values for a buffer, and for what it was made from, would not belong together.
            raise InputError(
                f"{dump.kernel} cannot be given other values: its reference starts further back in "
                "the graph than the kernel does. Try acccheck minimize"
            )
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCCHECK")}
        command = [sys.executable, "-m", __name__, str(self.dumped.path.absolute()), str(self.seed)]
        with Worker(command, environment) as worker:
            if (ready := _ask(worker, None)).status != PASSED:
                raise InputError(f"the folder's replay.py cannot run: {ready.detail}")
            for cell in self.cells():
                if crashes == _MAX_CRASHES:
                    yield cell, StressResult(SKIPPED, f"not tried, after {crashes} crashes")
                elif (result := _ask(worker, cell)).status != CRASHED:
                    yield cell, result
                else:
                    worker.close()  # on a GPU, nothing can be launched after a failed assert
                    crashes, trouble = crashes + 1, " (NOT SAVED: the reference needs the device)"
                    with contextlib.suppress(_Unsuitable):
                        trouble = self._save(cell, self.snapshot(cell, "cpu"))
                    yield cell, StressResult(CRASHED, result.detail + trouble)

    def answer(self, cell: list[Any] | None) -> StressResult:
        """The child's reply. None only asks whether replay.py can be loaded."""
        try:
            script = self._script
            with torch.no_grad():
                return self._launch(script, StressCell(*cell)) if cell else StressResult(PASSED)
        except _Unsuitable as why:
            return StressResult(SKIPPED, str(why))
        except Exception as error:
            return StressResult(CRASHED, one_line(error))

    @functools.cached_property
    def _script(self) -> dict[str, Any]:
        return runpy.run_path(str(self.dumped.path.with_name(SCRIPT)))

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.dumped.snapshot.arguments.items() if has_memory(x)}

    def _launch(self, script: dict[str, Any], cell: StressCell) -> StressResult:
        """Saves the inputs on which the kernel is wrong."""
        device = str(script["DEVICE"])
        snapshot = self.snapshot(cell, device)
        tolerances = Tolerances.parse(script["TOLERANCE"]) if script["TOLERANCE"] else None
        inputs = script["inputs"](**snapshot.arguments_on(device))
        actual = script["launch"](**snapshot.arguments_on(device))
        judge = Judge(script["reference"], tolerances, literals=script.get("LITERALS"))
        if (verdict := judge(inputs, actual)).passed:
            return StressResult(PASSED)
        if verdict.undecided:
            return StressResult(SKIPPED, verdict.undecided)
        output = verdict.mismatches[0].output
        pattern = describe_mismatch(verdict, 0, actual[output])
        trouble = self._save(cell, snapshot.with_results(actual, verdict))
        return StressResult(FAILED, f"output {output}: {pattern}{trouble}")

    def _save(self, cell: StressCell, snapshot: Snapshot) -> str:
        """Gives the end of a sentence, if it was not possible."""
        try:
            snapshot.save(self.dumped.path.with_name(cell.file_name))
        except OSError as error:
            return f" (NOT SAVED: {error.strerror})"
        return ""

    def snapshot(self, cell: StressCell, device: str) -> Snapshot:
        """Arguments that the reference has run on, so that no bad index reaches the kernel."""
        old, unit = self.dumped.snapshot, self.dumped.dump.unit
        uses = integer_uses(self._recorded(self.dumped.arguments(device), device))
        indices = names_in(*(unit.inputs[at] for at, step in uses if restricts_integers(step)))
        integers = {name for name, x in self._tensors.items() if not x.is_floating_point()}
        kept = integers.intersection(indices) | self._counts()
        arguments = self._arguments(cell, kept)
        snapshot = Snapshot(old.name, 0, arguments, (), (), old.whole_storage, old.on_cpu)
        # Indices like the recorded ones come first, and then smaller ones.
        for limit in (cell.size, 1) if cell.symbol and kept else ():
            with contextlib.suppress(_Unsuitable):
                self._recorded(snapshot.arguments_on(device), device)
                return snapshot
            for flat in (_flat(arguments[name]) for name in kept):
                flat.copy_(flat.long() % limit)
        self._recorded(snapshot.arguments_on(device), device)
        return snapshot

    def _recorded(self, arguments: dict[str, Any], device: str) -> Tape:
        reference = function_of(self.dumped.dump.unit.slice, device)
        try:
            return record(reference, self.dumped.inputs(arguments))[1]
        except (IndexError, RuntimeError, ZeroDivisionError, ValueError) as error:
            reason = " ".join(str(error).split())[:100]
            raise _Unsuitable(f"eager rejects these inputs: {reason}") from None

    def _arguments(self, cell: StressCell, kept: set[str]) -> dict[str, Any]:
        generator, recorded = Generator().manual_seed(self.seed), self.dumped.arguments("cpu")
        variables, arguments = self.dumped.dump.unit.variables, recorded
        if cell.symbol:
            numbers = {k: v for k, v in recorded.items() if not isinstance(v, Tensor)}
            numbers[cell.symbol] = cell.size
            largest = max(v.numel() for v in recorded.values() if isinstance(v, Tensor))
            limit, arguments = max(_MAX_ELEMENTS, 4 * largest), dict(numbers)
            for own in (own for own in variables if own.name not in numbers):
                arguments[own.name] = _allocated(own, recorded[own.name], numbers, limit)
        for variable in variables:
            tensor = arguments[variable.name]
            if not has_memory(tensor) or variable.dtype == "workspace" or variable.fresh:
                continue
            flat, old = _flat(tensor), recorded[variable.name].flatten()
            if cell.distribution != RECORDED and variable.name not in kept:
                flat.copy_(draw(cell.distribution, len(flat), tensor.dtype, generator))
            elif cell.symbol and len(old):
                flat.copy_(repeated(old, flat.shape))
                # Distinct indices stay distinct: two writes to one place may land in either order.
                is_distinct = variable.name in kept and len(old.unique()) == len(old)
                if is_distinct and (len(flat) > len(old) > 2 or int(old.max()) == len(old) - 1):
                    flat.copy_(torch.randperm(len(flat), generator=generator))
        return arguments

    def _counts(self) -> set[str]:
        """The weights of Welford's partial sums, which must add up to the length of a row."""
        if not any("welford" in source.definition.source for source in self.dumped.dump.sources):
            return set()
        wide = {k: x for k, x in self._tensors.items() if x.is_floating_point() and x.itemsize >= 4}
        return {name for name, x in wide.items() if ((x > 0) & (x == x.round())).all()}


def _ask(worker: Worker, cell: StressCell | None) -> StressResult:
    try:
        return StressResult(*worker.ask(cell, _PATIENCE))
    except WorkerDied as how:
        return StressResult(CRASHED, str(how))


def _allocated(variable: Variable, old: Tensor, numbers: dict[str, Any], limit: int) -> Tensor:
    """A tensor with a margin on both sides, so that a stray access is wrong but not fatal."""
    names = code.namespace("cpu") | numbers
    size = [int(eval(text, names)) for text in variable.size]
    stride = [int(eval(text, names)) for text in variable.stride]
    if min([*size, *stride], default=0) < 0:
        raise _Unsuitable("a size would be negative")
    reach = 1 + sum(max(0, n - 1) * step for n, step in zip(size, stride, strict=True))
    if max(reach, math.prod(size)) > limit:
        raise _Unsuitable("a tensor would be too large")
    memory = torch.zeros(2 * MARGIN + reach * old.element_size(), dtype=torch.uint8)
    form: dict[str, Any] = description(old) | {"size": size, "stride": stride}
    return tensor_on(memory, offset=MARGIN // old.element_size(), **form)


def _flat(tensor: Tensor) -> Tensor:
    """A flat view of the memory that the tensor spans, which is writable whatever its strides."""
    return raw_bytes(tensor, *span(tensor)).view(tensor.dtype)


if __name__ == "__main__":
    _path = Path(sys.argv[1])
    sys.path.insert(0, str(_path.parent))
    serve(Stress(LoadedDump.read(_path.parent, _path), int(sys.argv[2])).answer)
