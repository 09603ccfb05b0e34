"""The `main` that a kernel's `replay.py` runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.copies import takes_nan
from ..base.devices import cap_from_environment
from ..base.dump_files import find_snapshot
from ..base.errors import InputError, OutOfBoundsError
from ..base.launch_watch import LaunchWatch
from ..reference import registry
from ..snapshot import Snapshot
from ..tolerance import Tolerances
from ..verdict import Judge, Verdict
from . import launcher

# A larger snapshot takes some seconds to replay.
_SLOW_BYTES = 64 << 20


def choose_device(recorded: str, *, triton: bool) -> torch.device:
    """The kind of device that the launch was on, or else the CPU."""
    wanted = torch.device(recorded)
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is not None and present.type == wanted.type:
        return wanted if (wanted.index or 0) < torch.accelerator.device_count() else present
    if triton:
        launcher.use_interpreter()
        print("The Triton kernel runs on the CPU, in Triton's interpreter.")
    if wanted.type != "cpu":
        print(f"It was recorded on {wanted}: a fault of that device or its compiler will not show.")
    return torch.device("cpu")


def require_cpu(recorded: str) -> None:
    """A C++ kernel's source has the width of its vectors written into it."""
    if (present := torch.backends.cpu.get_cpu_capability()) != recorded:
        raise InputError(
            f"the kernel was generated for {recorded}, and torch uses {present} here; "
            f"on a processor that has it, set ATEN_CPU_CAPABILITY={recorded.lower()}"
        )


@dataclass(frozen=True)
class KernelReplay:
    """Launches a dumped kernel on a snapshot's arguments, and judges it against its reference.

    The functions are those that `replay.py` defines, so a user's edits there take effect.
    """

    kernel: str
    device: torch.device
    tolerance: str | None
    reference: Callable[..., Sequence[torch.Tensor]]
    launch: Callable[..., Sequence[torch.Tensor]]
    inputs: Callable[..., Sequence[Any]]
    sizes: Callable[..., Mapping[str, int]]
    literals: Sequence[float] | None = None
    scatters: bool = False

    def judge(self, snapshot: Snapshot) -> Verdict:
        """The kernel gets a copy of the arguments. The reference only reads them."""
        tolerances = Tolerances.parse(self.tolerance) if self.tolerance else None
        cap = cap_from_environment(self.device)
        kind = Judge if registry.is_empty() else registry.HandwrittenJudge
        judge = kind(self.reference, tolerances, max_bytes=cap, literals=self.literals)
        with torch.no_grad():
            inputs = self.inputs(**self._arguments(snapshot, copy=False))
            actual = self.launch(**self._arguments(snapshot))
            verdict = judge(inputs, actual)
            if verdict.passed and not all(takes_nan(output) for output in actual):
                del actual
                return judge(inputs, self.launch(**self._arguments(snapshot), filler=0))
            return verdict

    def main(self, script: str, argv: Sequence[str]) -> int:
        """Gives the exit status. The script turns an exception into a message and status 2."""
        if len(argv) > 1 or any(argument.startswith("-") for argument in argv):
            raise InputError("usage: python replay.py [data_fail_N.pth]")
        path = find_snapshot(Path(script).resolve().parent, *argv)
        try:
            faults = self._faults(self._load(path))
        except OutOfBoundsError as error:
            faults = [error]
        for fault in faults:
            print(f"CHECK ACCURACY FAILED! Kernel: {self.kernel}, {fault}")
        if not faults:
            print(f"PASS: {self.kernel} agrees with its reference on {path.name}")
        return 1 if faults else 0

    def _faults(self, snapshot: Snapshot) -> list[object]:
        watch = LaunchWatch(scatters=self.scatters)
        watch.start()
        if not snapshot.actual:  # it is from before its launch, which may corrupt memory
            given, cap = self._arguments(snapshot, copy=False), cap_from_environment(self.device)
            with torch.no_grad():
                overruns = launcher.find_overruns(lambda own: self.launch(**own), given, given, cap)
            if found := next(iter(overruns), watch.race):
                return [found]
        verdict = self.judge(snapshot)
        if verdict.undecided or not (verdict.passed or verdict.mismatches):
            raise InputError(verdict.undecided)
        faults = [f"{wrong.describe()}\n  {wrong.accuracy()}" for wrong in verdict.mismatches]
        return [*faults, watch.race] if watch.race else [*faults]

    def _load(self, path: Path) -> Snapshot:
        if path.is_file() and (size := path.stat().st_size) > _SLOW_BYTES:
            print(f"Loading, launching and comparing {size / 2**20:,.0f} MB...", flush=True)
        snapshot = Snapshot.load(path)
        if snapshot.name != self.kernel:
            raise InputError(f"{path} is a snapshot of {snapshot.name!r}, not of {self.kernel}")
        try:
            sizes = self.sizes(**snapshot.arguments)
        except TypeError:
            raise InputError(f"{path} is from another launch site of {self.kernel}") from None
        for symbol, size in sizes.items():
            recorded = snapshot.arguments.get(symbol, size)
            note = "" if recorded == size else f" (the launch had {recorded})"
            print(f"{symbol} = {size}{note}")
        return snapshot

    def _arguments(self, snapshot: Snapshot, *, copy: bool = True) -> dict[str, Any]:
        arguments = snapshot.arguments_on(self.device, copy=copy)
        return {**arguments, **self.sizes(**arguments)}
